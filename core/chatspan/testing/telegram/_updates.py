"""The queue of updates, and its two ways out: long polls and a webhook."""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

import aiohttp
from yarl import URL

from .._server import Json
from ._state import ApiError, bad_request

_OFF_BY_DEFAULT = {"chat_member", "message_reaction", "message_reaction_count"}


class Updates:
    def __init__(self, changed: Callable[[], None]) -> None:
        self.pending: deque[Json] = deque()
        self.next_id = 1000
        self.webhook = ""
        self._changed = changed
        self._allowed: list[str] = []
        self._poll: asyncio.Future[str | None] | None = None
        self._arrived = asyncio.Event()
        self._pusher: asyncio.Task[None] | None = None

    def add(self, kind: str, body: object) -> None:
        if kind in self._allowed if self._allowed else kind not in _OFF_BY_DEFAULT:
            self.pending.append({"update_id": self.next_id, kind: body})
            self.next_id += 1
            self._arrived.set()
            self._end_poll()

    async def poll(self, params: Json) -> list[Json]:
        if self.webhook:
            raise ApiError(409, "Conflict: can't use getUpdates method while webhook is active")
        self._end_poll("terminated by other getUpdates request")
        self._allowed = params.get("allowed_updates", self._allowed)
        offset = int(params.get("offset", 0))
        if offset < 0:
            offset += self.next_id
        while self.pending and self.pending[0]["update_id"] < offset <= self.next_id + 10:
            self.pending.popleft()
        self._changed()
        if not self.pending and (timeout := min(float(params.get("timeout", 0)), 50)):
            self._poll = asyncio.get_running_loop().create_future()
            with suppress(TimeoutError):
                if conflict := await asyncio.wait_for(self._poll, timeout):
                    raise ApiError(409, f"Conflict: {conflict}")
        return list(islice(self.pending, min(int(params.get("limit", 100)), 100)))

    def set_webhook(self, params: Json) -> None:
        url, secret = params.get("url", ""), params.get("secret_token")
        local = URL(url).host in ("127.0.0.1", "localhost")
        if url and not local and not url.startswith("https://"):
            raise bad_request("bad webhook: An HTTPS URL must be provided for webhook")
        if secret is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,256}", secret):
            raise bad_request("secret token contains unallowed characters")
        if params.get("drop_pending_updates"):
            self.pending.clear()
        self._allowed = params.get("allowed_updates", self._allowed)
        if url or self.webhook:
            self.stop("terminated by setWebhook request")
        self.webhook = url
        if local:  # any other address is remembered, and never dialled
            self._pusher = asyncio.create_task(self._push(url, secret))

    def stop(self, conflict: str | None = None) -> None:
        self._end_poll(conflict)
        if self._pusher:
            self._pusher.cancel()

    def _end_poll(self, conflict: str | None = None) -> None:
        if self._poll and not self._poll.done():
            self._poll.set_result(conflict)

    async def _push(self, url: str, secret: str | None) -> None:
        headers = {"X-Telegram-Bot-Api-Secret-Token": secret} if secret else {}
        async with aiohttp.ClientSession(headers=headers) as session:
            while True:
                while not self.pending:
                    self._arrived.clear()
                    await self._arrived.wait()
                with suppress(aiohttp.ClientError):
                    async with session.post(url, json=self.pending[0], raise_for_status=True):
                        self.pending.popleft()
                    self._changed()
                    continue
                await asyncio.sleep(0.1)

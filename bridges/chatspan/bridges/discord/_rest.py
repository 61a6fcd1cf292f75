"""One REST request, and what its failure means.

discord.py's own client would retry and sleep inside a send, beneath the gateway's one retry layer, and it
holds its address per process. So requests go through the SDK's aiohttp session.
"""

import asyncio
import json
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import aiohttp
import msgspec
from cachetools import LRUCache

from chatspan.sdk import File, NotSent, Rejected, net

from ._settings import DiscordSettings

Json = dict[str, Any]

NETWORK_ERRORS = (aiohttp.ClientError, OSError)
ME = "/users/@me"
REQUESTS_PER_SECOND = 50
_CLOCK_TOLERANCE_SECONDS = 5
_SLOT_SECONDS = 1.01  # a timer can be a tick early
_NOT_IMPLEMENTED = 501  # from a server that lacks an optional route
_READ_ATTEMPTS = 8
_LONGEST_READ_WAIT_SECONDS = 30
_BAD_TOKEN_SECONDS = 60

# The codes in the body of a refusal.
UNKNOWN_CHANNEL = 10003
UNKNOWN_MEMBER = 10007
UNKNOWN_MESSAGE = 10008
UNKNOWN_USER = 10013
INVALID_BODY = 50035  # also the answer to quoting one of Discord's own notices
CANNOT_REPLY = 160002
THREAD_EXISTS = 160004
_ADVICE = {
    40005: "lower max_upload_mb",
    50001: "give the bot the View Channel permission there",
    50007: "the user has blocked the bot, or takes no DMs from it",
    50013: "give the bot the permission there: Send Messages, Send Messages in Threads, Attach Files, "
    "Add Reactions, Pin Messages or Create Public Threads",
    50278: "the user shares no server with the bot",
}


class Refused(Rejected):
    """`code` is Discord's number for the reason, or 0."""

    def __init__(self, status: int, answer: Json) -> None:
        self.code: int = answer.get("code", 0)
        detail = _ADVICE.get(self.code) or answer.get("errors")
        reason = f"Discord refused with {status}, {answer.get('message', 'no reason')} (code {self.code})"
        super().__init__(f"{reason}: {detail}" if detail else reason)


class BadToken(NotSent):
    """Replies are kept, since they can go out once the token is replaced."""

    def __init__(self) -> None:
        super().__init__("Discord rejected the token", retry_after=_BAD_TOKEN_SECONDS)


class Rest:
    """Keeps within the rate limits and notices outages. It never repeats a send: that is the outbox's job."""

    def __init__(self, settings: DiscordSettings) -> None:
        self._url = settings.api_url
        self._headers = {"Authorization": f"Bot {settings.token.get_secret_value()}"}
        self._slots = asyncio.Semaphore(REQUESTS_PER_SECOND) if settings.rate_limit else None
        # These three are on the monotonic clock. A request before its time is turned down without asking Discord.
        self._all_limited_until = 0.0
        self._bucket_limited_until: LRUCache[str, float] = LRUCache(10_000)
        self._token_bad_until = 0.0
        self._may_be_down = False  # a request failed, and no check has been answered since
        self._clock_offset: float | None = None  # Discord's time, less the monotonic clock
        self.outage: str | None = None
        """Why the API is taken to be down, until it next answers."""
        self.on_outage_change: Callable[[], None] | None = None
        self.session = net.session(
            settings.proxy,
            connections=0 if self._slots else 256,  # the slots are a limit already
            headers={"User-Agent": "DiscordBot (chatspan, 0.1)"},
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=30),
        )

    @property
    def busy(self) -> bool:
        """Whether a request would have to wait for a slot."""
        return bool(self._slots and self._slots.locked())

    def now(self) -> float:
        """This machine's time, or Discord's if the two disagree. Ids hold Discord's, and a wrong bound skips messages.

        Discord's time is known only to the second, so a machine's clock that is about right is preferred.
        """
        local = time.time()
        if self._clock_offset is None:
            return local
        remote = time.monotonic() + self._clock_offset
        return local if abs(local - remote) < _CLOCK_TOLERANCE_SECONDS else remote

    async def call(self, method: str, path: str, body: object = None, files: Sequence[File] = ()) -> Any:
        """Ask once. Raises `NotSent` or `Refused`; after anything else the request may have had effect."""
        if self._may_be_down and path != ME:
            await self._rule_out_outage()
        # The core paces replies, but catching up and look-ups draw on the same allowance. A slot comes back
        # a second after the answer, so that no delay on the way can bunch requests past the limit.
        if self._slots:
            await self._slots.acquire()
        try:
            return await self._request(method, path, body, files)
        except NETWORK_ERRORS:
            self._may_be_down = True
            raise
        finally:
            if self._slots:
                asyncio.get_running_loop().call_later(_SLOT_SECONDS, self._slots.release)

    async def read(self, path: str) -> Any:
        """A GET for the receiving side, which has no outbox to repeat it. `None` if Discord refuses it."""
        for attempt in range(1, _READ_ATTEMPTS + 1):
            try:
                return await self.call("GET", path)
            except Refused:
                return None
            except (NotSent, *NETWORK_ERRORS) as error:
                wait = getattr(error, "retry_after", None) or net.back_off(attempt, first=0.1)
                if attempt == _READ_ATTEMPTS or wait > _LONGEST_READ_WAIT_SECONDS:
                    raise
                await asyncio.sleep(wait)

    async def acknowledge(self, interaction: Json, answer: Json) -> None:
        """This route has its own token, and is outside the rate limits."""
        url = f"{self._url}/interactions/{interaction['id']}/{interaction['token']}/callback"
        async with asyncio.timeout(3), self.session.post(url, json=answer):
            pass

    async def _rule_out_outage(self) -> None:
        """After a failure, ask for the bot's own user, a request that cannot itself be the cause.

        If that fails too, Discord is down, and `NotSent` has the outbox wait. If it is answered, the real request
        goes out, so that a reply which alone makes Discord fail uses up its attempts.
        """
        try:
            with suppress(NotSent, Refused):
                await self.call("GET", ME)
        except NETWORK_ERRORS as error:
            self._set_outage(f"Discord's API is down: {str(error) or type(error).__name__}")
            raise NotSent(f"Discord's API is down: {error}") from None
        self._may_be_down = False

    async def probe(self) -> None:
        """Notice the end of an outage, though no reply is waiting."""
        with suppress(NotSent, Refused, ValueError, *NETWORK_ERRORS):
            await self.call("GET", ME)

    def _set_outage(self, problem: str | None) -> None:
        self.outage = problem
        if self.on_outage_change:
            self.on_outage_change()

    async def _request(self, method: str, path: str, body: object, files: Sequence[File]) -> Any:
        if time.monotonic() < self._token_bad_until:  # Discord bans an address that draws many 401s
            raise BadToken
        bucket = _bucket(method, path)
        limited_until = self._all_limited_until
        if self._bucket_limited_until:
            limited_until = max(limited_until, self._bucket_limited_until.get(bucket, 0))
        if (wait := limited_until - time.monotonic()) > 0:
            raise NotSent("Discord's rate limit is used up", retry_after=wait)

        data: aiohttp.FormData | aiohttp.BytesPayload | None = None
        if files:
            data = _form(body, files)
        elif body is not None:
            data = aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
        try:
            async with self.session.request(method, self._url + path, data=data, headers=self._headers) as response:
                raw = await response.read()
        except net.Unreachable as error:
            self._set_outage(f"Discord's API cannot be reached: {error.reason}")
            raise NotSent(f"cannot reach Discord: {error.reason}") from None

        server_failed = response.status == 408 or (response.status >= 500 and response.status != _NOT_IMPLEMENTED)
        if self.outage and not server_failed:
            self._set_outage(None)
        if response.headers.get("X-RateLimit-Remaining") == "0":
            reset_after = float(response.headers.get("X-RateLimit-Reset-After", 1))
            self._bucket_limited_until[bucket] = time.monotonic() + reset_after
        if response.status < 300:
            if path == ME and (date := parsedate_tz(response.headers.get("Date", ""))):  # asked at every start
                self._clock_offset = mktime_tz(date) - time.monotonic()
            try:
                return msgspec.json.decode(raw) if raw else None
            except msgspec.DecodeError:  # unlike the slower parser, it refuses half of a surrogate pair
                return json.loads(raw)

        answer = json.loads(raw) if response.content_type == "application/json" else {}
        if response.status == 429:
            wait = float(answer.get("retry_after") or response.headers.get("Retry-After", 60))
            if answer.get("global", not answer):  # with no JSON it is Cloudflare, which bans the address
                self._all_limited_until = time.monotonic() + wait
            raise NotSent("Discord's rate limit was hit", retry_after=wait)
        if response.status == 401:
            self._token_bad_until = time.monotonic() + _BAD_TOKEN_SECONDS - 1  # ends before the next attempt
            raise BadToken
        if server_failed:
            raise ConnectionError(f"Discord answered {response.status}")
        raise Refused(response.status, answer)


def _bucket(method: str, path: str) -> str:
    """Discord counts by the kind of request within a channel or server, whatever message it is about.

    So `/channels/1/messages/2/reactions/x` is cut down to `/channels/1/messages` and `reactions`.
    """
    segments = path.partition("?")[0].split("/")
    return " ".join([method, *segments[:4], *segments[5:6]])


def _form(body: object, files: Sequence[File]) -> aiohttp.FormData:
    form = aiohttp.FormData(quote_fields=False)  # Discord does not read escaped brackets
    form.add_field("payload_json", msgspec.json.encode(body).decode(), content_type="application/json")
    for number, file in enumerate(files):
        name = re.sub(r"[^\w. -]", "_", file.filename)  # it goes into a header
        form.add_field(f"files[{number}]", file.data, filename=name, content_type=file.mime_type)
    return form

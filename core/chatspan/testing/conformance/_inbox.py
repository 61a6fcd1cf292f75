"""An `Inbox` that records, and whose commit a check can hold back."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web

from chatspan.sdk import HttpRequest, InboundEvent, InvalidEvent, RouteHandler


class RecordingInbox:
    """Unlike the gateway's, it keeps repeats, so that a check can compare them."""

    def __init__(self) -> None:
        self.events: list[InboundEvent] = []
        self.held: list[InboundEvent] = []
        self.holding = False
        self.stored: dict[str, str] = {}
        self.notes: list[str] = []
        self.finished = False
        self._faults: list[str] = []
        self._cursor: str | None = None
        self._bot_id: str | None = None
        self._crash = asyncio.Event()
        self._routes: dict[str, tuple[RouteHandler, int]] = {}

    async def put(
        self, *events: InboundEvent, cursor: str | None = None, marks: Mapping[str, str] | None = None
    ) -> Sequence[InvalidEvent]:
        checked = []
        malformed = []
        for event in events:
            try:
                checked.append(self._checked(event))
            except InvalidEvent as error:
                malformed.append(error)
        if self.holding:
            self.held += checked
            await self._crash.wait()
            raise asyncio.CancelledError
        self.events += (event for event in checked if event.sender.id != self._bot_id)
        places = {place for event in checked for place in (event.chat.id, event.thread_id)}
        self.stored |= {f"mark:{key}": value for key, value in (marks or {}).items() if key in places}
        if cursor is not None:
            self._cursor = cursor
            self.notes.append(cursor)
        return malformed

    def crash(self) -> None:
        """End each held `put` without its commit."""
        self.holding = False
        self._crash.set()

    def raise_faults(self) -> None:
        if self._faults:
            raise AssertionError(f"The adapter put a malformed event: {self._faults[0]}")

    async def cursor(self) -> str | None:
        return self._cursor

    async def remember(self, key: str, value: str | None) -> None:
        self.stored.pop(key, None)
        if value is not None:
            self.stored[key] = value

    async def recall(self) -> dict[str, str]:
        return dict(self.stored)

    async def chat_moved(self, old_id: str, new_id: str) -> None:
        self.notes += old_id, new_id

    def set_aside(self, reason: str, *, chat_id: str | None = None, message_id: str | None = None) -> None:
        self.notes.append(reason)

    def alive(self, *, bot_id: str | None = None, link: str | None = None, within: float | None = None) -> None:
        self._bot_id = bot_id or self._bot_id

    def trouble(self, problem: str) -> None:
        self.notes.append(problem)

    @asynccontextmanager
    async def route(self, path: str, handler: RouteHandler, *, max_bytes: int = 1 << 20) -> AsyncIterator[None]:
        self._routes[path] = handler, max_bytes
        try:
            yield
        finally:
            del self._routes[path]

    async def settled(self) -> None:
        await asyncio.sleep(0)

    def finish(self) -> None:
        self.finished = True

    async def serve(self, request: web.BaseRequest) -> web.Response:
        if request.path not in self._routes:
            return web.Response(status=404)
        handler, max_bytes = self._routes[request.path]
        body = await request.clone(client_max_size=max_bytes).read()
        answer = await handler(HttpRequest({k.lower(): v for k, v in request.headers.items()}, body))
        return web.Response(status=answer.status, text=answer.body)

    def _checked(self, event: InboundEvent) -> InboundEvent:
        try:
            stored = msgspec.json.decode(msgspec.json.encode(event), type=InboundEvent)
            if stored.kind != "message" and stored.event_id is None:
                raise ValueError(f'an event of the kind "{stored.kind}" needs an `event_id`')
        except (TypeError, ValueError, msgspec.MsgspecError) as error:
            self._faults.append(str(error))
            raise InvalidEvent(str(error)) from None
        return stored

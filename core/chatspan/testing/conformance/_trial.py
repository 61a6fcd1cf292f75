"""One check's world: an adapter under a small supervisor, between a driver and a recording inbox."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Self
from uuid import uuid4

from aiohttp.test_utils import RawTestServer

from chatspan.sdk import Address, ChannelFatal, Connects, InboundEvent, Part, markdown

from ._driver import Driver
from ._inbox import RecordingInbox

QUIET_SECONDS = 0.1  # how long a check watches for something that must not happen


def require(condition: object, advice: str) -> None:
    if not condition:
        raise AssertionError(advice)


def part(text: str, **fields: Any) -> Part:
    return Part(text=text, tree=markdown.literal(text), nonce=uuid4().hex[:25], **fields)


class Trial:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.inbox = RecordingInbox()
        self._receiving: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self._opened = AsyncExitStack()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        async with AsyncExitStack() as self.driver.cleanup, RawTestServer(self.inbox.serve) as server:
            self.driver.gateway_url = str(server.make_url("")).rstrip("/")
            await self.driver.start()
            self.channel = self.driver.channel()
            try:
                yield self
            finally:
                await self.stop()

    async def open(self) -> None:
        """Make a new adapter, as a new process would."""
        self.channel = self.driver.channel()
        if isinstance(self.channel, Connects):
            await self.channel.open()
            self._opened.push_async_callback(self.channel.close)

    async def start(self) -> None:
        await self.open()
        self._receiving = asyncio.create_task(self._supervise())
        await self.ready()

    async def ready(self) -> None:
        try:
            await asyncio.wait_for(self.driver.ready(), self.driver.patience)
        except TimeoutError:
            raise self._gave_up("The adapter did not connect: `receive` must connect each time it is called.") from None

    async def stop(self) -> None:
        receiving, self._receiving = self._receiving, None
        late = False
        if receiving:
            receiving.cancel()
            await asyncio.wait([receiving], timeout=min(self.driver.patience, 5))
            late = not receiving.done()
            receiving.cancel()
        if self.inbox.holding:
            self.inbox.crash()
        await self._opened.aclose()
        require(not late, "`receive` went on after it was cancelled. Let CancelledError pass through it.")

    async def begin(self) -> Address:
        """Start the adapter, have the user write, and return the address for answers."""
        await self.start()
        return self.address(await self.hear("hello"))

    def address(self, event: InboundEvent) -> Address:
        return Address(self.channel.account_id, event.chat.id, event.thread_id)

    async def hear(self, text: str, say: Callable[[str], Awaitable[None]] | None = None) -> InboundEvent:
        await (say or self.driver.say)(text)
        return await self.event(
            lambda event: event.content == text,
            f"The user wrote {text!r}, and no event with exactly that `content` was put.",
        )

    async def event(self, matches: Callable[[InboundEvent], object], advice: str) -> InboundEvent:
        await self.until(lambda: any(map(matches, self.inbox.events)), advice)
        return next(filter(matches, self.inbox.events))

    async def sees(self, text: str, advice: str) -> None:
        """Wait until the bot's messages hold the text, however it was broken into lines."""

        async def found() -> bool:
            return "".join(text.split()) in "".join("".join(await self.driver.shown()).split())

        await self.until(found, advice)

    async def until(self, condition: Callable[[], object], advice: str) -> None:
        # A driver is asked rather than awaited, which spares its author any signalling.
        deadline = time.monotonic() + self.driver.patience
        while True:
            holds = condition()
            if await holds if inspect.isawaitable(holds) else holds:
                return
            self.inbox.raise_faults()
            if time.monotonic() > deadline or isinstance(self._failure, ChannelFatal):
                raise self._gave_up(advice)
            await asyncio.sleep(0.005)

    def _gave_up(self, advice: str) -> AssertionError:
        heard = [event.content[:80] for event in self.inbox.events[-5:]]
        failure = f"\n`receive` last raised: {self._failure!r}" if self._failure else ""
        return AssertionError(f"{advice}\nThe last events held: {heard}{failure}")

    async def _supervise(self) -> None:
        while not self.inbox.finished and not isinstance(self._failure, ChannelFatal):
            try:
                await self.channel.receive(self.inbox)
            except Exception as error:
                self._failure = error
            await asyncio.sleep(0.02)

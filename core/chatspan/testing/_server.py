"""What every fake server shares: a loopback listener, and waiting for its state to change."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self, TypeVar

from aiohttp import web

T = TypeVar("T")


class Watched:
    """State that a test can wait on without sleeping."""

    def __init__(self) -> None:
        self._change = asyncio.Event()

    def changed(self) -> None:
        """Wake whoever waits in `until`."""
        self._change.set()
        self._change.clear()

    async def until(self, condition: Callable[[], T], timeout: float = 20) -> T:
        """Wait until `condition()` is true, and return its value."""
        async with asyncio.timeout(timeout):
            while not (value := condition()):
                await self._change.wait()
        return value


class FakeServer(Watched, ABC):
    """Listens on a free loopback port inside `async with`."""

    url: str

    @abstractmethod
    def add_routes(self, router: web.UrlDispatcher) -> None: ...

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=64 << 20)
        self.add_routes(app.router)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=8192).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._runner.cleanup()

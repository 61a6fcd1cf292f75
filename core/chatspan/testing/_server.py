"""What every fake server shares: a loopback listener, waiting for its state to change, and injected faults."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

from aiohttp import web

T = TypeVar("T")
Json = dict[str, Any]
Id = int | str
Fault = int | Literal["drop", "hang", "stall"]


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


class Refusal(Exception):
    """An error as the platform answers it."""

    def __init__(self, status: int, body: Json) -> None:
        self.status, self.body = status, body


@dataclass
class Injected:
    """A fault for the next `times` calls of one name, or only for those that `when` accepts."""

    name: str
    fault: Fault
    times: int
    refusal: Refusal
    when: Callable[[Any], bool] | None


class FakePlatform(FakeServer):
    """A server that spoils the calls that a test has asked it to."""

    def __init__(self) -> None:
        super().__init__()
        self._faults: list[Injected] = []

    def _inject(self, injected: Injected, known: Collection[str]) -> None:
        if injected.name not in known:
            raise ValueError(f"No call is named {injected.name!r}. Use one of: {', '.join(sorted(known))}.")
        self._faults.append(injected)

    def _take_fault(self, name: str, asked: object) -> Fault | Refusal | None:
        """The first fault that applies to this call, which uses it up once."""
        for injected in self._faults:
            if injected.name == name and (injected.when is None or injected.when(asked)):
                injected.times -= 1
                if not injected.times:
                    self._faults.remove(injected)
                return injected.refusal.with_traceback(None) if isinstance(injected.fault, int) else injected.fault
        return None

    async def _withhold(self, http: web.Request, fault: object) -> None:
        """Leave the call without an answer."""
        self.changed()
        if fault != "drop":
            await asyncio.Event().wait()
        elif http.transport:
            http.transport.abort()

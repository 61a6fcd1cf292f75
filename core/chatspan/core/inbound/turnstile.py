"""The bound on concurrent turns. A session goes to the back of the line after each turn, which is fair."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Turnstile:
    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._line: deque[tuple[asyncio.Future[None], bool]] = deque()
        self.inside = 0
        self.closed = False
        """One turn is inside alone."""
        self.paused = False

    @property
    def waiting(self) -> int:
        return len(self._line)

    async def enter(self, *, alone: bool = False) -> None:
        if not self._line and self._admits(alone):
            self.inside, self.closed = self.inside + 1, alone
            return
        ticket = asyncio.get_running_loop().create_future()
        self._line.append((ticket, alone))
        try:
            await ticket
        except asyncio.CancelledError:
            if not ticket.cancelled():
                self.leave()
            raise

    def leave(self) -> None:
        self.inside, self.closed = self.inside - 1, False
        self._let_in()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Start no turn and take in no event meanwhile. What is running goes on."""
        self.paused = True
        try:
            yield
        finally:
            self.paused = False
            self._let_in()

    def _let_in(self) -> None:
        while self._line and self._admits(self._line[0][1]):
            ticket, alone = self._line.popleft()
            if not ticket.done():
                self.inside, self.closed = self.inside + 1, alone
                ticket.set_result(None)

    def _admits(self, alone: bool) -> bool:
        return not (self.closed or self.paused) and self.inside < (1 if alone else self._limit())

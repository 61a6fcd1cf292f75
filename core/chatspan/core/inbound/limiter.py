"""The bound on concurrent turns. A session goes to the back of the line after each turn, which is fair."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class TurnLimiter:
    def __init__(self, limit: Callable[[], int], parked: Callable[[], int]) -> None:
        self._limit, self._parked = limit, parked
        self._line: deque[tuple[asyncio.Future[None], object]] = deque()
        self.inside = 0
        self.closed: object = None
        """The session that is inside alone, but for those that wait for an approver."""
        self.paused = False

    async def enter(self, session: object, *, alone: bool = False) -> None:
        closer = session if alone else None
        if not self._line and self._admits(closer):
            self.inside, self.closed = self.inside + 1, closer
            return
        ticket = asyncio.get_running_loop().create_future()
        self._line.append((ticket, closer))
        try:
            await ticket
        except asyncio.CancelledError:
            if not ticket.cancelled():
                self.leave(session)
            raise

    def leave(self, session: object) -> None:
        self.inside -= 1
        self.make_way(session)

    def make_way(self, session: object) -> None:
        """Its turn has ended, or has begun to wait for an approver."""
        if self.closed is session:
            self.closed = None
        while self._line and self._admits(self._line[0][1]):
            ticket, closer = self._line.popleft()
            if not ticket.done():
                self.inside, self.closed = self.inside + 1, closer
                ticket.set_result(None)

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Start no turn and take in no event meanwhile. What is running goes on."""
        self.paused = True
        try:
            yield
        finally:
            self.paused = False
            self.make_way(None)

    def _admits(self, closer: object) -> bool:
        return not (self.closed or self.paused) and self.inside < (1 + self._parked() if closer else self._limit())

"""The bound on concurrent turns."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class TurnLimiter:
    """A semaphore with a first-come queue. A session goes to the back of it after each turn, which is fair.

    A session may ask to run alone. It then waits until all other turns have ended or wait for approval, and nothing
    else starts until it is through. That is for a message's last attempt; see `SessionLoops`.
    """

    def __init__(self, limit: Callable[[], int], parked: Callable[[], int]) -> None:
        """`parked` says how many of the running turns are waiting for approval."""
        self._limit = limit
        self._parked = parked
        self._waiters: deque[tuple[asyncio.Future[None], object]] = deque()
        """Each with its session if that is to run alone, and else with `None`."""
        self.running = 0
        self.exclusive: object = None
        """The session that is running alone."""
        self.paused = False

    def is_open(self) -> bool:
        """Events may be taken in, and turns may start if there is room."""
        return not (self.exclusive or self.paused)

    async def acquire(self, session: object, *, alone: bool = False) -> None:
        exclusive = session if alone else None
        if not self._waiters and self._admits(exclusive):
            self.running += 1
            self.exclusive = exclusive
            return
        admitted = asyncio.get_running_loop().create_future()
        self._waiters.append((admitted, exclusive))
        try:
            await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():  # it was given a slot just before the cancellation
                self.release(session)
            raise

    def release(self, session: object) -> None:
        self.running -= 1
        self.wake_waiters(session)

    def wake_waiters(self, session: object) -> None:
        """The session's turn has ended, or has begun to wait for approval. Either way it stops running alone."""
        if self.exclusive is session:
            self.exclusive = None
        while self._waiters and self._admits(self._waiters[0][1]):
            admitted, exclusive = self._waiters.popleft()
            if not admitted.done():
                self.running += 1
                self.exclusive = exclusive
                admitted.set_result(None)

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Start no turn and take in no event meanwhile. What is running goes on."""
        self.paused = True
        try:
            yield
        finally:
            self.paused = False
            self.wake_waiters(None)

    def _admits(self, exclusive: object) -> bool:
        if self.exclusive or self.paused:
            return False
        if exclusive:
            return self.running <= self._parked()
        return self.running < self._limit()

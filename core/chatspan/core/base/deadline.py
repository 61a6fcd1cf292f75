"""Time limits that cost next to nothing until the work first waits: for our own code, and for other people's."""

import asyncio
import sys
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeVar

from .isolation import start

T = TypeVar("T")

_CLEANUP_SECONDS = 0.25
_TIMER_SLACK = 0.002


class Overdue(TimeoutError):
    """Raised by `within` or `isolated` itself, as against a timeout inside the work."""


class Stalled(Overdue):
    """There was time left, but one wait lasted too long."""


@types.coroutine
def within(
    seconds: float, work: Coroutine[Any, Any, T], longest_wait: float = 0, silence: Callable[[], float] | None = None
) -> Generator[Any, Any, T]:
    """Await `work` in this task, or raise `Overdue`. `longest_wait` also bounds each single wait in it.

    InboxItem that reports its own signs of life passes `silence`, which gives the seconds since the last one. Then
    `longest_wait` bounds that instead.

    `asyncio.timeout` sets a timer even for work that never waits, and it hangs with a library that swallows
    its cancellation. Here such work is cancelled once more, then closed. Other people's code needs `isolated`.
    """
    try:
        awaited = work.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    alarm = _Alarm(seconds, longest_wait, silence)
    try:
        while alarm.strikes < 2:
            try:
                yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(None)
            if longest_wait and not silence:
                alarm.waiting_since = alarm.now()
        with suppress(RuntimeError):
            work.close()
    except StopIteration as finished:
        if not alarm.strikes:
            return finished.value  # type: ignore[no-any-return]
    except FAILURES:
        if not alarm.strikes:
            raise
    finally:
        alarm.timer.cancel()
    raise alarm.verdict()


async def isolated(seconds: float | None, work: Coroutine[Any, Any, T], cleanup_seconds: float = _CLEANUP_SECONDS) -> T:
    """Await other people's code in a task and a context of its own, or raise `Overdue`. `None` sets no limit.

    When the time is up, or the caller is cancelled, the work is cancelled and has `cleanup_seconds` to end.
    Then it is abandoned. `CancelledError` comes out only if the caller was cancelled: whatever else the work
    raises that is not an `Exception` becomes `Aborted`.
    """
    result: T
    task, result = start(work)
    if task is None:
        return result
    task.origin = sys._getframe().f_back
    if seconds is not None:
        task.stop_after(seconds, cleanup_seconds)
    try:
        await task.ended
    except asyncio.CancelledError:
        task.stop(cleanup_seconds)
        if task.is_awaitable():
            task.ended = task.get_loop().create_future()
            await task.ended
        raise
    if task.stopping:
        raise Overdue(f"not finished within {seconds:g} s")
    result = task.outcome()
    return result


class _Alarm:
    """Cancels the current task when the time is up, and again and again after that."""

    strikes = 0
    _stalled = False

    def __init__(self, seconds: float, longest_wait: float, silence: Callable[[], float] | None) -> None:
        self._silence = silence
        task = asyncio.current_task()
        assert task is not None
        self._task, self._cancelled_before, self._seconds = task, task.cancelling(), seconds
        loop = task.get_loop()
        if longest_wait:
            self.now, self._longest_wait = loop.time, longest_wait
            self.waiting_since = self._began = loop.time()
            self.timer = loop.call_later(min(seconds, longest_wait), self._check)
        else:
            self.timer = loop.call_later(seconds, self._strike)

    def verdict(self) -> BaseException:
        """Take back its own cancellations, and say what to raise."""
        for _ in range(self.strikes):
            self._task.uncancel()
        if self._task.cancelling() > self._cancelled_before:
            return asyncio.CancelledError()
        if self._stalled:
            return Stalled(f"nothing happened for {self._longest_wait:g} s")
        return Overdue(f"not finished within {self._seconds:g} s")

    def _check(self) -> None:
        """One timer serves all the waits: it is moved only when it comes due."""
        if self._silence:
            self.waiting_since = self.now() - self._silence()
        overdue_at, stalled_at = self._began + self._seconds, self.waiting_since + self._longest_wait
        if (left := min(overdue_at, stalled_at) - self.now()) > _TIMER_SLACK:
            self.timer = self._task.get_loop().call_later(left, self._check)
        else:
            self._stalled = stalled_at < overdue_at
            self._strike()

    def _strike(self) -> None:
        self.strikes += 1
        self.timer = self._task.get_loop().call_later(_CLEANUP_SECONDS, self._strike)
        self._task.cancel()


FAILURES = (Exception, asyncio.CancelledError, SystemExit)
"""What to catch around other people's code. Pass what was caught to `raise_if_cancelled` first."""


def raise_if_cancelled(error: BaseException) -> None:
    """Let this task's own cancellation through. One that leaked from another task is a plain failure."""
    if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
        raise error

"""Time limits that cost next to nothing until the work first waits: for our own code, and for other people's.

`within` runs the gateway's own code in the caller's task. `isolated` runs a plugin's, a tool's or an adapter's
code in a task of its own, which can be left behind if it will not end.

Both take the first step of the work before they set any timer, since most work ends without waiting. The time
therefore counts from the first wait, and neither can interrupt code that blocks the event loop.
"""

import asyncio
import sys
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeVar

from .isolation import start

T = TypeVar("T")

_CLEANUP_SECONDS = 0.25
"""How long cancelled work has for its `finally` blocks."""
_TIMER_SLACK = 0.002
"""A timer may fire a little early. With less than this left, the time counts as up."""
_MAX_CANCELLATIONS = 2


class Overdue(TimeoutError):
    """Raised by `within` or `isolated` itself, as against a timeout inside the work."""


class Stalled(Overdue):
    """There was time left, but one wait lasted too long."""


@types.coroutine
def within(
    seconds: float, work: Coroutine[Any, Any, T], longest_wait: float = 0, silence: Callable[[], float] | None = None
) -> Generator[Any, Any, T]:
    """Await `work` in this task, or raise `Overdue`. `longest_wait` also bounds each single wait in it.

    Work that reports its own signs of life passes `silence`, which gives the seconds since the last one. Then
    `longest_wait` bounds that instead.

    `asyncio.timeout` sets a timer even for work that never waits, and it hangs with a library that swallows
    its cancellation. Here such work is cancelled once more, then closed. Other people's code needs `isolated`.
    """
    # This is `await work` written out, so that it can act between the steps. Each step yields the future that the
    # work waits for, which is passed up to the task. What the task throws in, such as a cancellation, is passed down.
    try:
        awaited = work.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    alarm = _Alarm(seconds, longest_wait, silence)
    try:
        while alarm.cancellations < _MAX_CANCELLATIONS:
            try:
                yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(None)
            if longest_wait and not silence:
                alarm.waiting_since = alarm.now()
        with suppress(RuntimeError):  # `close` raises this if the work waits yet again.
            work.close()
    except StopIteration as finished:
        # Work that was cancelled is overdue, even if it caught that and returned or raised something else.
        if not alarm.cancellations:
            return finished.value  # type: ignore[no-any-return]
    except FAILURES:
        if not alarm.cancellations:
            raise
    finally:
        alarm.timer.cancel()
    raise alarm.error()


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
            # Wait for its clean-up, so that it does not overlap what the caller does next. Cancelling the caller
            # has cancelled the future that it awaited, so a new one is needed.
            task.ended = task.get_loop().create_future()
            await task.ended
        raise
    if task.stopping:
        raise Overdue(f"not finished within {seconds:g} s")
    result = task.outcome()
    return result


class _Alarm:
    """Cancels the current task when the time is up, and again and again after that."""

    cancellations = 0
    """How often it has cancelled the task."""
    _stalled = False

    def __init__(self, seconds: float, longest_wait: float, silence: Callable[[], float] | None) -> None:
        self._silence = silence
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._cancelled_before = task.cancelling()
        self._seconds = seconds
        loop = task.get_loop()
        if longest_wait:
            self.now = loop.time
            self._longest_wait = longest_wait
            self._began = loop.time()
            self.waiting_since = self._began
            self.timer = loop.call_later(min(seconds, longest_wait), self._check)
        else:
            self.timer = loop.call_later(seconds, self._cancel)

    def error(self) -> BaseException:
        """Take back its own cancellations, and say what to raise.

        A task counts the requests to cancel it. If one is left over, someone else has cancelled the task meanwhile,
        as a shutdown does. That must not be turned into a timeout, which the caller might catch and retry.
        """
        for _ in range(self.cancellations):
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
        overdue_at = self._began + self._seconds
        stalled_at = self.waiting_since + self._longest_wait
        left = min(overdue_at, stalled_at) - self.now()
        if left > _TIMER_SLACK:
            self.timer = self._task.get_loop().call_later(left, self._check)
        else:
            self._stalled = stalled_at < overdue_at
            self._cancel()

    def _cancel(self) -> None:
        self.cancellations += 1
        self.timer = self._task.get_loop().call_later(_CLEANUP_SECONDS, self._cancel)
        self._task.cancel()


FAILURES = (Exception, asyncio.CancelledError, SystemExit)
"""What to catch around other people's code. Pass what was caught to `raise_if_cancelled` first."""


def raise_if_cancelled(error: BaseException) -> None:
    """Let this task's own cancellation through. One that leaked from another task is a plain failure."""
    if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
        raise error

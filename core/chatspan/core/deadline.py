"""A time limit that costs nothing until the work first waits, and that the work cannot ignore."""

import asyncio
import types
from collections.abc import Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_CLEANUP_SECONDS = 0.25


class Overdue(TimeoutError):
    """Raised by `within` itself, as against a timeout inside the work."""


@types.coroutine
def within(seconds: float, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await `work` in this task, or raise `Overdue`.

    `asyncio.timeout` sets a timer even for a handler that never waits, which is most of them, and it
    hangs with one that swallows its cancellation. Here such work is cancelled once more, then abandoned.
    """
    try:
        awaited = work.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]

    alarm = _Alarm(seconds)
    try:
        while alarm.strikes < 2:
            try:
                yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(None)
        with suppress(RuntimeError):
            work.close()
    except StopIteration as finished:
        if not alarm.strikes:
            return finished.value  # type: ignore[no-any-return]
    except (Exception, asyncio.CancelledError):
        if not alarm.strikes:
            raise
    finally:
        cancelled_by_another = alarm.stop()
    if cancelled_by_another:
        raise asyncio.CancelledError
    raise Overdue(f"not finished within {seconds:g} s")


class _Alarm:
    """Cancels the current task when the time is up, and again and again after that."""

    __slots__ = ("_cancelled_before", "_task", "_timer", "strikes")

    def __init__(self, seconds: float) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._cancelled_before, self.strikes = task, task.cancelling(), 0
        self._timer = task.get_loop().call_later(seconds, self._strike)

    def stop(self) -> bool:
        self._timer.cancel()
        for _ in range(self.strikes):
            self._task.uncancel()
        return self._task.cancelling() > self._cancelled_before

    def _strike(self) -> None:
        self.strikes += 1
        self._timer = self._task.get_loop().call_later(_CLEANUP_SECONDS, self._strike)
        self._task.cancel()


FAILURES = (Exception, asyncio.CancelledError, SystemExit)
"""What to catch around other people's code. Pass what was caught to `raise_if_cancelled` first."""


def raise_if_cancelled(error: BaseException) -> None:
    """Let this task's own cancellation through. One that leaked from another task is a plain failure."""
    if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
        raise error

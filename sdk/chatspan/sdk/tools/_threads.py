"""Running blocking work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class ThreadLimiter:
    """A share of anyio's threads. Each tool has its own, so that one that hangs cannot starve the others."""

    def __init__(self, size: int = 32) -> None:
        import anyio  # a gateway whose tools are all async never needs it

        self._limiter = anyio.CapacityLimiter(size)
        self._running: set[asyncio.Task[None]] = set()

    async def run(self, function: Callable[[], T]) -> T:
        """Call the function in a thread. Cancellation returns at once, and a call that has not begun never does."""
        import anyio.to_thread

        outcome: Future[T] = Future()

        def call() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function())
                except BaseException as error:  # raised in the task below, `SystemExit` would end the event loop
                    outcome.set_exception(error)

        # A thread cannot be stopped, so it must count against the limit until it ends. anyio gives a place back
        # when the waiting task is cancelled, so a task that nobody cancels does the waiting.
        task = asyncio.create_task(anyio.to_thread.run_sync(call, limiter=self._limiter))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return await asyncio.wrap_future(outcome)

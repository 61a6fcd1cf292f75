"""Groups of tasks that have an owner: a failure is logged, and a stop cancels them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from .isolation import clean_context

log = logging.getLogger("chatspan")

MAX_BACKGROUND = 10_000


class Tasks:
    """A group of tasks that are stopped together. `on_end` is called each time that one of them ends."""

    def __init__(self, on_end: Callable[[], object] | None = None) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._on_end = on_end
        # Not the spawner's context: that may be a plugin's, whose variables would then reach other events.
        self._context = clean_context()
        self.closed = False

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.get_running_loop().create_task(work, context=self._context.copy())
        self._running.add(task)
        task.add_done_callback(self._ended)
        if self.closed:
            task.cancel()
        return task

    async def close(self, patience: float = 0) -> None:
        """Let them run for `patience` seconds, then cancel the rest. One that will not end is left behind."""
        if self._running and patience:
            await asyncio.wait(self._running, timeout=patience)
        self.closed = True
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running, timeout=0.3)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A task has failed", exc_info=error)
        if self._on_end:
            self._on_end()


class BackgroundTasks(Tasks):
    """Work that nothing waits for, such as `agent_end` handlers. It is bounded, since nothing slows its source."""

    def start(self, work: Coroutine[Any, Any, Any]) -> None:
        if len(self) < MAX_BACKGROUND:
            self.spawn(work)
        else:
            log.error("%d background handlers are unfinished, so %s is skipped.", MAX_BACKGROUND, work)
            work.close()


async def on_each(change: asyncio.Event, react: Callable[[], Awaitable[object]]) -> None:
    """React to every change, for ever. Changes that come meanwhile count as one."""
    while True:
        await change.wait()
        change.clear()
        try:
            await react()
        except Exception:
            log.exception("Could not act on a change in the store")

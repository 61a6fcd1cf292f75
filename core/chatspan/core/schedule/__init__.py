"""Work that no chat message starts: cron, heartbeat, background commands and subagents.

Each run is a task in the inbox, so it is as durable as a message. A job goes this way:

1. `jobs` stores it as an `entry`, with its first due time.
2. `timer` finds it due. In one commit it queues a task and stores the next due time.
3. `cron` handles that task in the job's own session, once `rights` has checked its maker.
4. `reports` waits until what it sent has been delivered, and records how it ended.

Handlers are named by strings and imported at their first use, so that a gateway without jobs starts faster.
"""

import asyncio
import logging
import pkgutil
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final
from weakref import WeakValueDictionary

from chatspan.core.base import clock
from chatspan.core.base.tasks import on_each
from chatspan.core.inbound.item import InboxItem, Task
from chatspan.core.store import Commit
from chatspan.sdk import SubagentOutcome

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

    from .background import Commands
    from .timer import Timer

log = logging.getLogger("chatspan")

_TASK_HANDLERS: Final = {
    "cron": "cron:run_job",
    "heartbeat": "cron:run_heartbeat",
    "exec-event": "background:wake",
    "subagent": "subagents:run_child",
    "cron_changed": "runs:fire_hook",
    "subagent_ended": "runs:fire_hook",
}
_DEAD_LETTER_HANDLERS: Final = {"cron": "cron:on_dead_letter", "subagent": "subagents:on_dead_letter"}
_READ_CLOCK_SECONDS = 30
_IN_USE = "SELECT 1 WHERE EXISTS (SELECT 1 FROM jobs) OR EXISTS (SELECT 1 FROM job_reports)"


def _load_handler(name: str) -> Any:
    return pkgutil.resolve_name(f"{__name__}.{name}")


async def _handle_task(session: object, work: InboxItem, task: Task, journal: object) -> None:
    await _load_handler(_TASK_HANDLERS[task.kind])(session, work, task, journal)


async def _keep_reading_the_clock() -> None:
    """A step of the system's clock is believed once it has been seen to last, so an idle gateway must see it too."""
    while True:
        clock.is_certain()
        await asyncio.sleep(_READ_CLOCK_SECONDS)


class Schedule:
    """What the rest of the gateway calls."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        runtime.task_kinds |= dict.fromkeys(_TASK_HANDLERS, _handle_task)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._no_jobs_at = 0
        """When the store was last seen to hold no job, in milliseconds."""

    def lock(self, name: str) -> asyncio.Lock:
        """Hold it while counting and then adding under a limit, since a model may make many calls at once."""
        return self._locks.setdefault(name, asyncio.Lock())

    @cached_property
    def timer(self) -> "Timer":
        from .timer import Timer

        return Timer(self._runtime, self._no_jobs_at)

    @cached_property
    def commands(self) -> "Commands":
        from .background import Commands

        return Commands(self._runtime)

    async def open(self) -> None:
        """Before `gateway_start`."""
        if await self._in_use():
            await self.timer.open()

    async def start(self) -> None:
        """Once unfinished work has been picked up."""
        self._runtime.receivers.spawn(on_each(self._runtime.store.watch("jobs"), self._poll))
        self._runtime.receivers.spawn(_keep_reading_the_clock())
        await self._poll()

    async def reloaded(self) -> None:
        """Bring the jobs and heartbeats that the settings define in line with `runtime.setup`."""
        if await self._in_use():
            await self.timer.sync_with_settings()

    async def end_children(self, session_key: str, outcome: SubagentOutcome, sender_id: str | None = None) -> int:
        """End the session's subagents and background commands, or one sender's, and say how many there were."""
        from . import subagents

        ended = await subagents.end(self._runtime.store, session_key, outcome, sender_id)
        return ended + await self.commands.end(session_key, sender_id)

    async def bury(self, work: InboxItem, task: Task, commit: Commit, why: str) -> None:
        """The task becomes a dead letter with this commit, so whoever awaits its end must be told."""
        if handler := _DEAD_LETTER_HANDLERS.get(task.kind):
            try:
                await _load_handler(handler)(work, task, commit, why)
            except Exception:
                log.exception("The end of task %s could not be reported", work.id)

    async def _in_use(self) -> bool:
        runtime = self._runtime
        config = self._runtime.setup.config
        if runtime.one_shot:
            return False
        has_timer = "timer" in vars(self)  # it is made at its first use
        return bool(has_timer or config.cron.jobs or config.heartbeat or await runtime.store.query(_IN_USE))

    async def _poll(self) -> None:
        if await self._in_use():
            self.timer.poll()
        else:
            self._no_jobs_at = int(clock.earliest() * 1000)

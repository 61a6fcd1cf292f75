"""Work that no chat message starts: cron, heartbeat, background commands and subagents.

Each is a task in the inbox, so it is as durable as a message. What is not in use is never imported.
"""

import asyncio
import pkgutil
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from chatspan.sdk import Context, Cron, SubagentOutcome

from ..tasks import on_each

if TYPE_CHECKING:
    from ..inbound.work import Task, Work
    from ..runtime import Runtime
    from .background import Commands
    from .clock import Clock
    from .subagents import Subagents

_KINDS = (
    ("cron", "cron:run_job"),
    ("cron_changed", "cron:tell_plugins"),
    ("heartbeat", "cron:run_heartbeat"),
    ("exec-event", "background:wake"),
    ("subagent", "subagents:run_child"),
)
_IN_USE = "SELECT 1 WHERE EXISTS (SELECT 1 FROM jobs) OR EXISTS (SELECT 1 FROM job_reports)"


async def _do_task(session: object, work: "Work", task: "Task", journal: object) -> None:
    await pkgutil.resolve_name(f"{__name__}.{dict(_KINDS)[task.kind]}")(session, work, task, journal)


class Schedule:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        runtime.task_kinds |= {kind: _do_task for kind, _ in _KINDS}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def one_at_a_time(self, name: str) -> asyncio.Lock:
        """To count and then add under a limit, though a model may make many calls at once."""
        return self._locks.setdefault(name, asyncio.Lock())

    @cached_property
    def clock(self) -> "Clock":
        from .clock import Clock

        return Clock(self._runtime)

    @cached_property
    def commands(self) -> "Commands":
        from .background import Commands

        return Commands(self._runtime)

    @cached_property
    def subagents(self) -> "Subagents":
        from .subagents import Subagents

        return Subagents(self._runtime)

    async def open(self) -> None:
        """Before `gateway_start`."""
        if await self._in_use():
            await self.clock.open()

    async def start(self) -> None:
        """Once unfinished work has been picked up."""
        self._runtime.receivers.spawn(on_each(self._runtime.store.watch("jobs"), self._look))
        await self._look()

    async def reloaded(self) -> None:
        """Bring the jobs and heartbeats that the settings define in line with `runtime.setup`."""
        if await self._in_use():
            await self.clock.follow_settings()

    def cron_for(self, ctx: Context) -> Cron:
        from .own_jobs import OwnJobs

        return OwnJobs(self._runtime, ctx)

    async def spawn_subagent(
        self, ctx: Context, task: str, agent_id: str | None, model: str | None, thread: bool
    ) -> str:
        return await self.subagents.spawn(ctx, task, agent_id, model, thread)

    async def end_children(
        self, session_key: str, outcome: SubagentOutcome, sender_id: str | None = None
    ) -> int:
        """End the session's subagents and background commands, or one sender's, and say how many there were."""
        ended = await self.subagents.end(session_key, outcome, sender_id)
        return ended + await self.commands.end(session_key, sender_id)

    async def _in_use(self) -> bool:
        runtime, config = self._runtime, self._runtime.setup.config
        if runtime.one_shot:
            return False
        return bool(
            "clock" in vars(self)
            or config.cron.jobs
            or config.heartbeat
            or await runtime.store.query(_IN_USE)
        )

    async def _look(self) -> None:
        if await self._in_use():
            self.clock.look()

"""The schedule as the rest of the gateway sees it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from chatspan.core.accounts.account import Accounts
from chatspan.core.accounts.session_keys import SessionKeys
from chatspan.core.accounts.token_use import TokenUse
from chatspan.core.agent.agents import Agents
from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.agent.runner import Runner
from chatspan.core.base import clock
from chatspan.core.base.current import Current
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.base.progress import Progress, Shutdown
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import BackgroundTasks, Tasks, on_each
from chatspan.core.config import Config
from chatspan.core.inbound.backlog import Backlog
from chatspan.core.inbound.item import InboxItem
from chatspan.core.inbound.receivers import Receivers
from chatspan.core.inbound.session import Session
from chatspan.core.inbound.sessions import Sessions
from chatspan.core.inbound.task_kinds import Eraser, TaskKinds
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.outbound.history_notes import HistoryNotes
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.plugins.scope import Scopes
from chatspan.core.store import Store
from chatspan.core.store.inbox import Task
from chatspan.core.store.journal import Journal
from chatspan.sdk import Context, Cron, SubagentOutcome, ToolResult, hooks

from . import configured
from .background import Commands
from .cron import CronRuns
from .erasure import ScheduleEraser
from .job_table import TOPIC, JobTable
from .jobs import Jobs
from .locks import Locks
from .own_jobs import OwnJobs
from .reports import Reports
from .rights import Rights
from .roles import MakerRoles
from .runs import Runs
from .subagent_runs import SubagentRuns
from .subagents import Subagents
from .timer import Timer

_READ_CLOCK_SECONDS = 30
_HAS_ROWS = "SELECT 1 WHERE EXISTS (SELECT 1 FROM jobs) OR EXISTS (SELECT 1 FROM job_reports)"


class Schedule:
    """Builds the schedule's parts, registers them with the layers below, and is the plugins' `Scheduler`.

    A gateway calls `open` and then `start`. A command calls neither: it can manage jobs and erase them, but nothing
    runs by itself. Until there is a first job, no timer is set and nothing listens to messages.
    """

    def __init__(
        self,
        *,
        store: Store,
        config: Current[Config],
        secrets: Secrets,
        progress: Progress,
        shutdown: Shutdown,
        receiving: Tasks,
        housekeeping: Tasks,
        background: BackgroundTasks,
        accounts: Accounts,
        session_keys: SessionKeys,
        token_use: TokenUse,
        scopes: Scopes,
        notes: HistoryNotes,
        outbox: Outbox,
        dispatcher: Dispatcher,
        agents: Current[Agents],
        runner: Runner,
        lifecycle: Lifecycle,
        sessions: Sessions,
        task_kinds: TaskKinds,
        receivers: Receivers,
        backlog: Backlog,
        erasers: list[Eraser],
    ) -> None:
        self._store = store
        self._config = config
        self._receiving = receiving
        self._accounts = accounts
        self._plugins = scopes.plugins
        self._outbox = outbox
        self._agents = agents
        self._sessions = sessions
        self._receivers = receivers
        self._is_active = False
        """There are jobs, or there have been since the start."""

        self._locks = Locks()
        self._table = JobTable(store, self._has_listeners)
        self._rights = Rights(accounts, sessions, agents, token_use)
        self._reports = Reports(store, self._table, background)
        self._roles = MakerRoles()
        runs = Runs(store, accounts, runner, token_use, notes)
        self._commands = Commands(
            store=store,
            secrets=secrets,
            table=self._table,
            rights=self._rights,
            runs=runs,
            locks=self._locks,
            shutdown=shutdown,
            housekeeping=housekeeping,
        )
        self._subagents = Subagents(
            store=store,
            accounts=accounts,
            session_keys=session_keys,
            agents=agents,
            rights=self._rights,
            runs=runs,
            locks=self._locks,
        )
        self._timer = Timer(
            store=store,
            table=self._table,
            commands=self._commands,
            reports=self._reports,
            roles=self._roles,
            backlog=backlog,
            progress=progress,
            shutdown=shutdown,
            background=background,
        )
        cron_runs = CronRuns(
            store=store,
            table=self._table,
            rights=self._rights,
            runs=runs,
            reports=self._reports,
            dispatcher=dispatcher,
            notes=notes,
        )
        subagent_runs = SubagentRuns(
            store=store,
            plugins=scopes.plugins,
            rights=self._rights,
            runs=runs,
            dispatcher=dispatcher,
            end_children=self.end_children,
        )

        task_kinds.register("cron", cron_runs.run_job, cron_runs.on_dead_letter)
        task_kinds.register("heartbeat", cron_runs.run_heartbeat)
        task_kinds.register("exec-event", self._commands.wake)
        task_kinds.register("subagent", subagent_runs.run, subagent_runs.on_dead_letter)
        task_kinds.register("cron_changed", self._fire_hook)
        task_kinds.register("subagent_ended", self._fire_hook)
        scopes.scheduler = self
        lifecycle.on_children_ended.append(self.end_children)
        erasers.append(ScheduleEraser(store, self._table))

    async def open(self) -> None:
        """Call it before `gateway_start`, whose handlers may list the jobs and add to them."""
        self._rights.has_gateway = True
        if await self._activate_if_needed():
            await configured.sync(self._store, self._table, self._config.value)
            if not self._store.shared:
                await self._commands.mark_all_lost()

    async def start(self) -> None:
        """Call it once unfinished work has been picked up."""
        self._receiving.spawn(on_each(self._store.watch(TOPIC), self._poll))
        self._receiving.spawn(_keep_reading_the_clock())
        await self._poll()

    async def reloaded(self) -> None:
        """Bring the jobs and heartbeats that the settings define in line with the new settings."""
        if await self._activate_if_needed():
            await configured.sync(self._store, self._table, self._config.value)

    def jobs(self) -> Jobs:
        """All jobs, with an operator's rights. Names are checked against the accounts and agents in force."""
        return Jobs(self._store, self._accounts, self._agents.value.by_id, self._has_listeners)

    async def end_children(self, session_key: str, outcome: SubagentOutcome, sender_id: str | None = None) -> int:
        """End the session's subagents and background commands, or one sender's, and say how many there were."""
        subagents = await self._subagents.end(session_key, outcome, sender_id)
        commands = await self._commands.end(session_key, sender_id)
        return subagents + commands

    def cron(self, ctx: Context) -> Cron:
        return OwnJobs(
            ctx,
            store=self._store,
            accounts=self._accounts,
            agents=self._agents.value.by_id,
            has_listeners=self._has_listeners,
            rights=self._rights,
            locks=self._locks,
            jobs_per_sender=self._config.value.cron.jobs_per_sender,
        )

    async def spawn_subagent(
        self, ctx: Context, task: str, agent_id: str | None, model: str | None, thread: bool
    ) -> str:
        return await self._subagents.spawn(ctx, task, agent_id, model, thread)

    async def run_in_background(
        self, ctx: Context, command: Callable[[], Awaitable[ToolResult]], seconds: float
    ) -> str:
        return await self._commands.start(ctx, command, seconds)

    def _has_listeners(self) -> bool:
        return hooks.cron_changed in self._plugins.value.handlers

    async def _activate_if_needed(self) -> bool:
        """Start listening if there is any job, and say whether the schedule is active."""
        if not self._rights.has_gateway:
            return False
        config = self._config.value
        is_needed = self._is_active or config.cron.jobs or config.heartbeat or await self._store.query(_HAS_ROWS)
        # Another call may have done it during the query.
        if is_needed and not self._is_active:
            self._is_active = True
            self._receivers.on_seen.append(self._roles.on_seen)
            self._sessions.on_finished.append(self._timer.on_finished)
            self._outbox.on_delivered.append(self._reports.on_delivered)
        return self._is_active

    async def _poll(self) -> None:
        if await self._activate_if_needed():
            self._timer.poll()
        else:
            self._timer.found_no_jobs()

    async def _fire_hook(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """Fire the hook that the task is named for. It is stored with the change it tells of, so no crash loses it."""
        hook: Any = hooks.find(task.kind)
        for event in task.data["events"]:
            await item.scope.observe(hook, msgspec.convert(event, hook.event), item.scope.context(task.ctx))
        await item.finish(self._store.commit(), Outcome(Code.TASK, detail=task.kind)).apply()


async def _keep_reading_the_clock() -> None:
    """A step of the system's clock is believed once it has been seen to last, so an idle gateway must see it too."""
    while True:
        clock.is_certain()
        await asyncio.sleep(_READ_CLOCK_SECONDS)

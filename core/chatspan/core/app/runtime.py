"""The parts of a running gateway, and the order in which they start and stop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

from chatspan.core.accounts.access import ALL_GRANTS
from chatspan.core.accounts.account import Account
from chatspan.core.admin.health import Health
from chatspan.core.agent.approvals import Approvals
from chatspan.core.agent.history import corrections, lifecycle
from chatspan.core.agent.models.traits import ModelTraits
from chatspan.core.base.checks import as_payload
from chatspan.core.base.deadline import Overdue, isolated, within
from chatspan.core.base.isolation import close_abandoned
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import Tasks, on_each
from chatspan.core.base.trace import Trace
from chatspan.core.inbound.item import InboxItem, Task
from chatspan.core.inbound.limits import SenderLimits
from chatspan.core.inbound.pairing import Pairing
from chatspan.core.inbound.session import Session
from chatspan.core.inbound.sessions import Sessions
from chatspan.core.nodes.placement import placement_for
from chatspan.core.outbound.dispatch import dispatch
from chatspan.core.outbound.item import OutboxItem
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.plugins.scope import Scope
from chatspan.core.plugins.services import Services, take_attendance
from chatspan.core.plugins.state import Injections, clean_up
from chatspan.core.schedule import Schedule
from chatspan.core.store import Commit, Store
from chatspan.core.store.journal import Journal
from chatspan.core.telemetry import exporters
from chatspan.core.telemetry.watchdog import Watchdog
from chatspan.sdk import Connects, Context, Dispatch, GatewayEvent, InboundEvent, Reply, hooks

from .reload import Reloader
from .retention import keep_sweeping
from .setup import Setup, echo

if TYPE_CHECKING:
    from chatspan.core.admin.server import AdminServer
    from chatspan.core.agent.models.raw_stream import RawStream
    from chatspan.core.config.file import ConfigFile
    from chatspan.core.inbound.server import Server
    from chatspan.core.telemetry.metrics import Metrics

log = logging.getLogger("chatspan")

MAX_BACKGROUND = 10_000
FAREWELL_SECONDS = 5
"""For `session_end`, `gateway_stop`, cleanups and background handlers together, after turns have stopped."""

TaskKind = Callable[[Session, InboxItem, Task, Journal], Awaitable[None]]
"""Does a task in its session's turn, and finishes its row."""


class Runtime:
    def __init__(self, setup: Setup, store: Store, secrets: Secrets, raw_stream: "RawStream | None" = None) -> None:
        self.setup, self.store, self.secrets, self.raw_stream = setup, store, secrets, raw_stream
        self.resumed_at = time.time()
        """When it started or last reloaded."""
        self.closing = self.halted = False
        """Closing, it starts no more turns; halted, no more sends."""
        self.one_shot = False
        """It serves one command: nothing scheduled runs, nothing listens, and nobody can be asked."""
        self.source: ConfigFile | None = None
        """The settings file, if there is one."""
        self.account_ended = asyncio.Event()
        self._progress = asyncio.Event()
        self._watched = 0
        store.on_idle = self.progressed

        self.receivers = Tasks()
        """What brings in new work. It is the first to stop."""
        self.chores = Tasks()
        self.background = Tasks(self.progressed)
        self.placement = placement_for(self)
        self.sessions = Sessions(self)
        self.outbox = Outbox(self)
        self.pairing = Pairing(self)
        self.approvals = Approvals(self)
        self.injections = Injections(store)
        self.services = Services(self)
        self.reloader = Reloader(self)
        self.sender_limits = SenderLimits(store)
        self.accounts = {id: Account(self, channel) for id, channel in setup.channels.items()}
        self.learnt_windows: dict[tuple[str, str], int] = {}
        self.model_traits = ModelTraits(store)
        self.task_kinds: dict[str, TaskKind] = dict.fromkeys(lifecycle.TASK_KINDS, lifecycle.do_task)
        self.task_kinds["correction"] = corrections.correct
        self.outbox.corrections.append(partial(corrections.ask_for_correction, self))
        self.on_seen: list[Callable[[str, InboundEvent, Commit], object]] = []
        """Told of each event of an account, admitted or not, before the commit that stores it."""
        self.on_finished: list[Callable[[InboxItem, str], object]] = []
        """Told of each inbox row and its outcome, once that is committed."""
        self.on_delivered: list[Callable[[int, OutboxItem, Trace, str | None], object]] = []
        """Told of each outbox row that has ended, with its error."""
        self.on_handled: list[Callable[[Context, str, str, float], object]] = []
        """Told of each call of a plugin's function: its context, hook, verdict and start by `perf_counter`."""
        self.metrics: Metrics | None = None
        self.schedule = Schedule(self)
        self.health = Health(self)
        self.watchdog = Watchdog()

    @cached_property
    def server(self) -> "Server":
        from chatspan.core.inbound.server import Server

        return Server(self.setup.config.http)

    @cached_property
    def admin(self) -> "AdminServer":
        from chatspan.core.admin.server import AdminServer

        assert self.setup.config.admin
        return AdminServer(self, self.setup.config.admin)

    def scope(self, trace: Trace | None = None, cause: str | None = None) -> Scope:
        return Scope(self, trace or Trace(self.store.ids.next()), cause)

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        if len(self.background) < MAX_BACKGROUND:
            self.background.spawn(work)
        else:
            log.error("%d background handlers are unfinished, so %s is skipped.", MAX_BACKGROUND, work)
            work.close()

    async def notify(self, ctx: Context, notice: Reply, commit: Commit | None = None) -> None:
        """Say something of the gateway's own in the context's chat, through the hooks like any reply."""
        assert ctx.address
        own = commit or self.store.commit()
        await dispatch(Scope.of(ctx), ctx, Dispatch(ctx.address, (as_payload(notice),), "notice"), own)
        if commit is None:
            await own.apply()

    def delivered(self, id: int, parcel: OutboxItem, trace: Trace, error: str | None) -> None:
        for listener in self.on_delivered:
            listener(id, parcel, trace, error)

    def progressed(self) -> None:
        """Something has ended that `until` may be waiting for."""
        if self._watched:
            self._progress.set()
            self._progress.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        self._watched += 1
        try:
            while not condition():
                await self._progress.wait()
        finally:
            self._watched -= 1

    def has_room(self) -> bool:
        """For the gateway's own tasks. Each account has room of its own."""
        return self.placement.has_room("")

    async def settled(self) -> None:
        """Wait until nothing is left to do but wait for approvers."""
        while True:
            await self.until(self._is_settled)
            await asyncio.sleep(0)  # a commit may just have woken a watcher
            if self._is_settled() and await self.placement.others_have_settled() and self._is_settled():
                return

    def _is_settled(self) -> bool:
        if self.store.busy or self.outbox.open or self.background:
            return False
        # A session's tasks outlive its last row for a moment, in which `agent_end` is still to come.
        busy = self.sessions.busy.values()
        return all(session.is_parked for session in busy) and (bool(busy) or not self.sessions.tasks)

    async def load_grants(self) -> None:
        rows = await self.store.query(ALL_GRANTS)
        for account in self.accounts.values():
            account.access.load(rows)

    async def announce_start(self, reason: Literal["start", "restart"] = "start") -> None:
        if self.setup.agents["default"].function is echo:
            # The variable is read only where there is no settings file.
            fix = "Add a `model` to [agents.default]" if self.source else "Set CHATSPAN_MODEL, or run `chatspan init`"
            log.warning("No model is configured, so the echo agent answers. %s.", fix)
        for handler in self.setup.registry.stream_holders:
            log.info(
                'Replies are not streamed: plugin "%s" handles %s without streaming=True.',
                handler.plugin_id,
                handler.name,
            )
        scope = self.scope()
        await scope.observe(hooks.gateway_start, GatewayEvent(reason), scope.context())
        self.services.start()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(exporters.reporting(self))
            await stack.enter_async_context(self.store)
            stack.push_async_callback(self.placement.close)
            stack.push_async_callback(self._release)
            self.placement.open()
            if not self.one_shot:
                await stack.enter_async_context(self.health.reporting())
                if self.setup.config.admin:
                    await stack.enter_async_context(self.admin.listening())
            for account in self.accounts.values():
                if isinstance(account.channel, Connects):
                    await isolated(None, account.channel.open())
            await self.setup.open()
            self.chores.spawn(on_each(self.store.watch("grants"), self.load_grants))
            self.chores.spawn(on_each(self.store.watch("approvals"), self._wake_approvals))
            await asyncio.gather(self.load_grants(), self.injections.load())
            await self.schedule.open()
            stack.push_async_callback(self._wind_down)
            await take_attendance(self)
            await self.announce_start()
            await lifecycle.follow_links(self, self.setup)
            await self.placement.start()
            await self.schedule.start()
            if not self.one_shot:
                self.receivers.spawn(keep_sweeping(self))
                stack.enter_context(self.watchdog.watching())
            self.health.started()
            yield

    async def _wake_approvals(self) -> None:
        self.approvals.wake()

    async def _wind_down(self) -> None:
        """Whatever does not end in time stays in the store, for the next start."""
        self.closing, began = True, time.monotonic()
        await self.receivers.close()
        with suppress(Overdue):
            await within(self.setup.config.limits.shutdown_seconds, self.until(self._is_quiet))
        await self.sessions.tasks.close()
        # Slow turns take up to a second of the farewell, so that the default stop stays well under ten.
        patience = FAREWELL_SECONDS - min(1, time.monotonic() - began)
        await asyncio.wait([self.chores.spawn(self._say_farewell())], timeout=patience)
        self.halted = True
        await self.outbox.tasks.close(patience=0.5)
        await self.placement.stop()

    def _is_quiet(self) -> bool:
        running = (session for session in self.sessions.busy.values() if session.is_working)
        return bool(self.store.problem) or not (self.store.busy or self.outbox.open or any(running))

    async def _say_farewell(self) -> None:
        await asyncio.gather(lifecycle.end_active_sessions(self, "shutdown"), self.services.stop())
        scope = self.scope()
        await scope.observe(hooks.gateway_stop, GatewayEvent("shutdown"), scope.context())
        await clean_up(scope, scope.context(), self.store.commit(), "restart")
        await self.until(lambda: not self.background)
        with suppress(Overdue):  # what plugins said in parting
            await within(1, self.until(lambda: not self.outbox.open))

    async def _release(self) -> None:
        self.closing = self.halted = True
        groups = (self.receivers, self.sessions.tasks, self.outbox.tasks, self.background, self.chores)
        await asyncio.gather(*(tasks.close() for tasks in groups))
        closers = [each.channel.close() for each in self.accounts.values() if isinstance(each.channel, Connects)]
        closing = Tasks()
        for closer in (*closers, self.setup.close(), *(each.close() for each in self.reloader.unclosed)):
            closing.spawn(isolated(None, closer))
        await closing.close(patience=1)
        close_abandoned()

"""Building the kernel's parts from the bottom up, and the order in which they start and stop.

This is the only object that holds them all, and nothing below this layer is given it. A command uses it as it is.
`serving.py` adds what only a serving gateway has.
"""

import asyncio
import logging
import secrets as randomness
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Literal

from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.accounts.lease import Lease
from chatspan.core.accounts.session_keys import SessionKeys
from chatspan.core.accounts.token_use import TokenUse
from chatspan.core.admin.chat_commands import BuiltinCommands
from chatspan.core.agent.approvals import Approvals
from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.agent.models.calls import RawStream
from chatspan.core.agent.runner import Runner
from chatspan.core.base.current import Current
from chatspan.core.base.deadline import Overdue, isolated, within
from chatspan.core.base.isolation import close_abandoned
from chatspan.core.base.progress import Progress, Shutdown
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import BackgroundTasks, Tasks, on_each
from chatspan.core.inbound.assembly import assemble
from chatspan.core.install.records import PluginRecords
from chatspan.core.nodes.placement import Placement
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.outbound.history_notes import HistoryNotes
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.outbound.preview import Previews
from chatspan.core.plugins.cleanup import clean_up
from chatspan.core.plugins.scope import Scopes
from chatspan.core.plugins.state import Injections
from chatspan.core.store import Store
from chatspan.sdk import Channel, Connects, GatewayEvent, SettingsError, hooks

from .setup import Setup, echo

if TYPE_CHECKING:
    from .cluster import SharedState

log = logging.getLogger("chatspan")

PLUGINS_STOP_SECONDS = 5
"""For `session_end`, `gateway_stop`, cleanups and background handlers together, after turns have stopped."""


class Runtime:
    """With `sends=False`, what plugins say is left in the outbox for the next gateway."""

    def __init__(
        self, setup: Setup, store: Store, secrets: Secrets, *, sends: bool = True, raw_stream: RawStream | None = None
    ) -> None:
        self.setup = setup
        self.store = store
        self.secrets = secrets
        self.config = Current(setup.config)
        self.plugins = Current(setup.registry)
        self.agents = Current(setup.agents)
        self.unclosed: list[Setup | Connects] = []
        """What a reload has opened or retired, and is not in force. A stop closes it too."""

        self.progress = Progress()
        self.shutdown = Shutdown()
        store.on_idle = self.progress.notify
        self.receiving = Tasks()
        """What brings in new work. It is the first to stop."""
        self.housekeeping = Tasks()
        self.turn_tasks = Tasks(self.progress.notify)
        self.background = BackgroundTasks(self.progress.notify)

        self._shared = self._shared_state()
        self._holder = self._shared.store.node if self._shared else randomness.token_hex(4)
        self._build_accounts_and_plugins()
        self._build_outbound(holder=self._holder if sends and not store.shared else "")
        self._build_agent(raw_stream)
        self._build_inbound()
        self.placement = self._placement()

    def _shared_state(self) -> "SharedState | None":
        if not (self.store.shared and self.store.serving):
            return None
        from .cluster import SharedState  # it loads asyncpg

        return SharedState(self.store, self.config, self.progress)

    def _build_accounts_and_plugins(self) -> None:
        self._lease = self._shared.lease if self._shared else Lease()
        self.accounts = Accounts()
        for channel in self.setup.channels.values():
            self.accounts[channel.account_id] = self.new_account(channel)
        self.session_keys = SessionKeys(self.accounts, self.config)
        self.token_use = TokenUse(self.store)
        self.injections = Injections(self.store)
        self.scopes = Scopes(self.plugins, self.store, self.secrets, self.background, self.injections)
        self.plugin_records = PluginRecords(self.store, self.scopes, self.secrets)

    def _build_outbound(self, holder: str) -> None:
        self.notes = HistoryNotes(self.store, self.session_keys, self.accounts)
        self.outbox = Outbox(
            self.store, self.accounts, self.config, self.scopes, self.secrets, self.notes, self.progress, holder
        )
        self.previews = Previews(self.outbox, self.turn_tasks)
        self.dispatcher = Dispatcher(self.store, self.accounts, self.outbox, self.previews, self.notes, self._speak)
        self.scopes.sender = self.dispatcher

    def _build_agent(self, raw_stream: RawStream | None) -> None:
        self.lifecycle = Lifecycle(self.store, self.scopes, self.housekeeping)
        self.approvals = Approvals(self.store, self.config, self.shutdown, self.background)
        self.runner = Runner(
            store=self.store,
            agents=self.agents,
            accounts=self.accounts,
            token_use=self.token_use,
            injections=self.injections,
            dispatcher=self.dispatcher,
            previews=self.previews,
            lifecycle=self.lifecycle,
            approvals=self.approvals,
            turn_tasks=self.turn_tasks,
            raw_stream=raw_stream,
        )

    def _build_inbound(self) -> None:
        self.inbound = assemble(
            store=self.store,
            config=self.config,
            secrets=self.secrets,
            progress=self.progress,
            shutdown=self.shutdown,
            receiving=self.receiving,
            housekeeping=self.housekeeping,
            turn_tasks=self.turn_tasks,
            background=self.background,
            accounts=self.accounts,
            session_keys=self.session_keys,
            token_use=self.token_use,
            scopes=self.scopes,
            outbox=self.outbox,
            dispatcher=self.dispatcher,
            previews=self.previews,
            runner=self.runner,
            lifecycle=self.lifecycle,
            approvals=self.approvals,
            builtin_commands=BuiltinCommands(self.store, self.accounts, self.agents, self.lifecycle, self.reload).all,
            holder=self._holder,
            backlog=self._shared.backlog if self._shared else None,
            counter=self._shared.counter if self._shared else None,
        )
        self.sessions = self.inbound.sessions
        self.receivers = self.inbound.receivers

    def _placement(self) -> Placement:
        common = (self.accounts, self.sessions, self.outbox, self.receivers, self.receiving)
        if self._shared is None:
            return Placement(self.store, *common, self._holder)
        from chatspan.core.nodes.cluster import Cluster

        return Cluster(
            self._shared.store,
            *common,
            config=self.config,
            scopes=self.scopes,
            shutdown=self.shutdown,
            housekeeping=self.housekeeping,
            lease=self._shared.lease,
            backlog=self._shared.backlog,
        )

    def new_account(self, channel: Channel) -> Account:
        return Account(channel, self._lease, self.shutdown, self.secrets)

    def put_in_force(self, setup: Setup) -> None:
        """There is no wait in it, so no event meets a mixture of old and new."""
        self.setup = setup
        self.config.value = setup.config
        self.plugins.value = setup.registry
        self.agents.value = setup.agents
        self.lifecycle.resumed_at = time.time()

    async def reload(self) -> None:
        raise SettingsError("Only a gateway that is serving can be reloaded.")

    async def until(self, condition: Callable[[], object]) -> None:
        await self.progress.until(condition)

    async def settled(self) -> None:
        """Wait until nothing is left to do but wait for approvers."""
        await self.inbound.settling.wait()

    async def load_grants(self) -> None:
        await self.accounts.load_grants(self.store)

    async def _speak(self, words: str) -> bytes | None:
        return await self.agents.value.speak(words)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Whatever has been started is stopped again, in the opposite order, also if a later step fails."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.store)
            stack.push_async_callback(self.placement.close)
            stack.push_async_callback(self._close_all)
            self.placement.open()
            await self._after_store_opened(stack)
            with self.secrets.kept_from_errors():
                for account in self.accounts.values():
                    if isinstance(account.channel, Connects):
                        await isolated(None, account.channel.open())
                await self.setup.open()
            self.housekeeping.spawn(on_each(self.store.watch("grants"), self.load_grants))
            self.housekeeping.spawn(on_each(self.store.watch("approvals"), self._wake_approvals))
            await asyncio.gather(self.load_grants(), self.injections.load())
            await self._before_plugins_start()

            stack.push_async_callback(self._wind_down)
            await self.plugin_records.sync()
            await self.start_plugins("start")
            await self._before_receiving()
            await self.placement.start()
            await self._after_receiving_began(stack)
            yield

    async def _after_store_opened(self, stack: AsyncExitStack) -> None:
        """This and the next three are the points at which a serving gateway starts its further parts."""

    async def _before_plugins_start(self) -> None:
        pass

    async def _before_receiving(self) -> None:
        pass

    async def _after_receiving_began(self, stack: AsyncExitStack) -> None:
        pass

    async def start_plugins(self, reason: Literal["start", "restart"]) -> None:
        self._log_surprises()
        scope = self.scopes.new()
        await scope.observe(hooks.gateway_start, GatewayEvent(reason), scope.context())

    async def stop_plugins(self, reason: Literal["shutdown", "restart"]) -> None:
        await asyncio.gather(self.lifecycle.end_active(self.sessions, reason), self._stop_services())
        scope = self.scopes.new()
        await scope.observe(hooks.gateway_stop, GatewayEvent(reason), scope.context())

    async def _stop_services(self) -> None:
        pass

    def _log_surprises(self) -> None:
        if self.setup.agents.get("default").function is echo:
            # The variable is read only where there is no settings file.
            has_file = self.setup.source is not None
            fix = "Add a `model` to [agents.default]" if has_file else "Set CHATSPAN_MODEL, or run `chatspan init`"
            log.warning("No model is configured, so the echo agent answers. %s.", fix)
        for handler in self.setup.registry.stream_holders:
            log.info(
                'Replies are not streamed: plugin "%s" handles %s without streaming=True.',
                handler.plugin_id,
                handler.name,
            )

    async def _wake_approvals(self) -> None:
        self.approvals.wake()

    async def _wind_down(self) -> None:
        """Give turns, then plugins, then sends a little time each. What does not end stays in the store."""
        self.shutdown.closing = True
        began = time.monotonic()
        await self.receiving.close()
        with suppress(Overdue):
            await within(self.config.value.limits.shutdown_seconds, self.until(self._is_quiet))
        await self.turn_tasks.close()
        # Slow turns take up to a second of the plugins' time, so that the default stop stays well under ten.
        seconds = PLUGINS_STOP_SECONDS - min(1, time.monotonic() - began)
        await asyncio.wait([self.housekeeping.spawn(self._let_plugins_finish())], timeout=seconds)
        self.shutdown.halted = True
        await self.outbox.tasks.close(0.5)
        await self.placement.stop()

    def _is_quiet(self) -> bool:
        if self.store.problem:
            return True  # nothing can finish anyway
        is_working = any(session.is_working for session in self.sessions.busy.values())
        return not (self.store.busy or self.outbox.open or is_working)

    async def _let_plugins_finish(self) -> None:
        await self.stop_plugins("shutdown")
        scope = self.scopes.new()
        await clean_up(scope, scope.context(), self.store.commit(), "restart")
        await self.until(lambda: not self.background)
        with suppress(Overdue):  # what the plugins have sent in these last hooks
            await within(1, self.until(lambda: not self.outbox.open))

    async def _close_all(self) -> None:
        """It follows `_wind_down`, and also a start that failed before that was due."""
        self.shutdown.closing = True
        self.shutdown.halted = True
        groups = (self.receiving, self.turn_tasks, self.outbox.tasks, self.background, self.housekeeping)
        await asyncio.gather(*(tasks.close() for tasks in groups))
        channels = [account.channel for account in self.accounts.values() if isinstance(account.channel, Connects)]
        resources: list[Setup | Connects] = [*channels, self.setup, *self.unclosed]
        closing = Tasks()
        for resource in resources:
            closing.spawn(isolated(None, resource.close()))
        await closing.close(1)
        close_abandoned()

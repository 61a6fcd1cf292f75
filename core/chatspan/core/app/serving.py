"""What a serving gateway has beyond the kernel: the schedule, services, approvers, telemetry, health and reloads."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from chatspan.core.admin.health import Health
from chatspan.core.agent.approvals import Approvers
from chatspan.core.agent.models.calls import RawStream
from chatspan.core.base.redaction import Secrets
from chatspan.core.plugins.services import Services
from chatspan.core.store import Store
from chatspan.core.telemetry.exporters import Exporters
from chatspan.core.telemetry.watchdog import Watchdog

from .reload import Reloader
from .runtime import Runtime
from .scheduling import add_schedule, add_session_tasks
from .setup import Setup

if TYPE_CHECKING:
    from chatspan.core.admin.server import AdminServer


class ServingRuntime(Runtime):
    """`load` reads the settings afresh, for a reload."""

    def __init__(
        self, setup: Setup, store: Store, secrets: Secrets, load: Callable[[], Setup], raw_stream: RawStream | None
    ) -> None:
        super().__init__(setup, store, secrets, raw_stream=raw_stream)
        self.approvals.approvers = Approvers(self.accounts, self.config, self.dispatcher)
        self.services = Services(self.scopes, self.housekeeping)
        self.schedule = add_schedule(self)
        self._links = add_session_tasks(self).links
        self.watchdog = Watchdog()
        self.exporters = Exporters(
            store=store,
            config=self.config,
            accounts=self.accounts,
            scopes=self.scopes,
            outbox=self.outbox,
            sessions=self.sessions,
            watchdog=self.watchdog,
        )
        self.health = Health(
            store=store,
            secrets=secrets,
            shutdown=self.shutdown,
            housekeeping=self.housekeeping,
            accounts=self.accounts,
            plugins=self.plugins,
            sessions=self.sessions,
            outbox=self.outbox,
            tool_sources=lambda: self.setup.tool_sources,
            watchdog=self.watchdog,
            holder=self.placement.holder,
        )
        self._reloader = Reloader(self, load, self.schedule, self._links)

    @cached_property
    def admin(self) -> "AdminServer":
        from chatspan.core.admin.server import AdminServer  # it loads aiohttp's server and Jinja

        settings = self.setup.config.admin
        assert settings
        return AdminServer(
            settings=settings,
            store=self.store,
            health=self.health,
            config=self.config,
            plugins=self.plugins,
            jobs=self.schedule.jobs,
            reload=self.reload,
            source=self.setup.source,
            metrics=self.exporters.metrics,
        )

    async def reload(self) -> None:
        """Raises `SettingsError`, and then nothing has changed."""
        if self.shutdown.closing:
            await super().reload()
        await self._reloader.reload()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.exporters.running(), super().running():
            yield

    async def _after_store_opened(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(self.health.reporting())
        if self.setup.config.admin:
            await stack.enter_async_context(self.admin.listening())

    async def _before_plugins_start(self) -> None:
        await self.schedule.open()

    async def _before_receiving(self) -> None:
        await self._links.follow_settings(self.setup.config)

    async def _after_receiving_began(self, stack: AsyncExitStack) -> None:
        await self.schedule.start()
        stack.enter_context(self.watchdog.watching())
        self.health.started()

    async def start_plugins(self, reason: Literal["start", "restart"]) -> None:
        await super().start_plugins(reason)
        self.services.start()

    async def _stop_services(self) -> None:
        await self.services.stop()

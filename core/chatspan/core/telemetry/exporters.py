"""Turning metrics and spans on. Each listens to the layers below, and its library is imported only if it is on."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

from chatspan.core.accounts.account import Accounts
from chatspan.core.base.current import Current
from chatspan.core.config import Config
from chatspan.core.config.models import TelemetrySettings
from chatspan.core.inbound.sessions import Sessions
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.plugins.scope import Scopes
from chatspan.core.store import Store
from chatspan.sdk import SettingsError

from .watchdog import Watchdog

if TYPE_CHECKING:
    from .metrics import Metrics
    from .spans import Spans


class Exporters:
    """It reads the settings once, since a reload does not change `[telemetry]`."""

    def __init__(
        self,
        *,
        store: Store,
        config: Current[Config],
        accounts: Accounts,
        scopes: Scopes,
        outbox: Outbox,
        sessions: Sessions,
        watchdog: Watchdog,
    ) -> None:
        self._settings = config.value.telemetry
        self._scopes = scopes
        self._outbox = outbox
        self._sessions = sessions
        self.metrics: Metrics | None = None
        """For the admin server to serve."""
        if self._settings.metrics:
            self.metrics = _metrics_class()(store, accounts, watchdog)
            self._subscribe(self.metrics)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enter it first and leave it last, so that the spans of the start and of the stop are exported too."""
        if not self._settings.otlp_url:
            yield
            return
        spans = _spans_class()(self._settings.otlp_url, self._settings.otlp_headers)
        self._subscribe(spans)
        try:
            yield
        finally:
            await spans.close()

    def _subscribe(self, exporter: "Metrics | Spans") -> None:
        self._sessions.on_finished.append(exporter.on_finished)
        self._outbox.on_delivered.append(exporter.on_delivered)
        self._scopes.on_handled.append(exporter.on_handled)


def check_installed(settings: TelemetrySettings) -> None:
    """Raise `SettingsError` if something is turned on whose library is missing."""
    if settings.metrics:
        _metrics_class()
    if settings.otlp_url:
        _spans_class()


def _metrics_class() -> "type[Metrics]":
    with _needing_the_extra():
        from .metrics import Metrics
    return Metrics


def _spans_class() -> "type[Spans]":
    with _needing_the_extra():
        from .spans import Spans
    return Spans


@contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise SettingsError('telemetry: needs an extra; run: pip install "chatspan[telemetry]"') from None

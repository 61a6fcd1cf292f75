"""Metrics and spans. Each listens to the runtime, and its library is imported only if it is turned on."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from chatspan.core.base.trace import Step, Trace
from chatspan.sdk import SettingsError

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime


def load(name: str) -> ModuleType:
    """The module "metrics" or "spans"."""
    try:
        return import_module(f"{__package__}.{name}")
    except ImportError:
        raise SettingsError('telemetry: needs an extra; run: pip install "chatspan[telemetry]"') from None


def own_steps(trace: Trace) -> Iterator[Step]:
    """The gateway's steps. A plugin's are reported as they end, since they may outlast their event."""
    return (step for step in trace.steps if step[5] is None)


@asynccontextmanager
async def reporting(runtime: "Runtime") -> AsyncIterator[None]:
    settings = runtime.setup.config.telemetry
    if settings.metrics:
        runtime.metrics = load("metrics").Metrics(runtime)
    spans = load("spans").Spans(runtime) if settings.otlp_url else None
    try:
        yield
    finally:
        if spans:
            await spans.close()

"""OpenTelemetry spans. They are built after the fact, which lets them carry the very ids that `ctx` showed."""

import asyncio
import os
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags
from pydantic import SecretStr

from chatspan.core.base.outcomes import Outcome
from chatspan.core.base.trace import Trace
from chatspan.core.inbound.item import InboxItem
from chatspan.core.outbound.outbox import Delivered
from chatspan.sdk import Context

from .causes import Tone, meaning, tone_of_step
from .collector_session import collector_session
from .steps import own_steps

FLUSH_SECONDS = 2
_MAX_ATTRIBUTE_CHARS = 300


class _Ids(NamedTuple):
    """In hexadecimal, as `ctx` has them."""

    trace: str | None
    span: str | None
    parent: str | None


class Spans:
    """A thread exports them. Its queue is bounded, so a collector that is down costs only spans."""

    def __init__(self, url: str, headers: Mapping[str, SecretStr]) -> None:
        exporter = OTLPSpanExporter(
            f"{url.removesuffix('/v1/traces')}/v1/traces",
            headers={name: value.get_secret_value() for name, value in headers.items()},
            session=collector_session(),
        )
        self._processor = BatchSpanProcessor(exporter)
        self._resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "chatspan")})
        self._scope = InstrumentationScope("chatspan")

    async def close(self) -> None:
        """Export what is left. A daemon thread does it, so that a collector that hangs cannot hold up the exit."""
        flush = threading.Thread(target=self._processor.shutdown, daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, FLUSH_SECONDS)

    def on_finished(self, item: InboxItem, outcome: Outcome) -> None:
        attributes = {"id": str(item.id), "account": item.account_id, "kind": item.body.kind, "verdict": str(outcome)}
        self._export_trace("event", item.scope.trace, None, meaning(outcome.code).tone, attributes)

    def on_delivered(self, delivered: Delivered) -> None:
        item = delivered.item
        attributes = {"id": str(delivered.id), "account": item.to.account_id, "origin": item.origin}
        tone: Tone
        if delivered.result == "dead":
            tone = "bad"
            attributes["verdict"] = f"failed: {delivered.error}"
        else:
            # A reply that was dropped, as by /stop, is no fault.
            tone = "good"
            attributes["verdict"] = delivered.error or delivered.result
        self._export_trace("delivery", delivered.trace, item.ctx.span_id, tone, attributes)

    def on_handled(self, ctx: Context, hook: str, verdict: str, began: float) -> None:
        ids = _Ids(ctx.trace_id, ctx.span_id, ctx.parent_span_id)
        self._export_step(hook, ctx.plugin_id or "", verdict, ids, began, time.perf_counter())

    def _export_trace(
        self, title: str, trace: Trace, parent: str | None, tone: Tone, attributes: dict[str, str]
    ) -> None:
        for step in own_steps(trace):
            ids = _Ids(trace.trace_id, trace.new_span_id(), trace.root_span_id)
            self._export_step(step.kind, step.name, step.verdict, ids, step.began, step.began + step.seconds)
        root = _Ids(trace.trace_id, trace.root_span_id, parent)
        self._export(title, root, trace.began, time.perf_counter(), tone, attributes)

    def _export_step(self, kind: str, name: str, verdict: str, ids: _Ids, began: float, ended: float) -> None:
        self._export(kind, ids, began, ended, tone_of_step(kind, name, verdict), {"name": name, "verdict": verdict})

    def _export(
        self, title: str, ids: _Ids, began: float, ended: float, tone: Tone, attributes: dict[str, str]
    ) -> None:
        """`began` and `ended` are by `perf_counter`."""
        epoch = time.time() - time.perf_counter()
        span = ReadableSpan(
            title,
            _span_context(ids.trace, ids.span),
            _span_context(ids.trace, ids.parent) if ids.parent else None,
            self._resource,
            {f"chatspan.{key}": value[:_MAX_ATTRIBUTE_CHARS] for key, value in attributes.items() if value},
            status=Status(StatusCode.ERROR if tone == "bad" else StatusCode.UNSET),
            start_time=int((epoch + began) * 1e9),
            end_time=int((epoch + ended) * 1e9),
            instrumentation_scope=self._scope,
        )
        self._processor.on_end(span)


def _span_context(trace_id: str | None, span_id: str | None) -> SpanContext:
    sampled = TraceFlags(TraceFlags.SAMPLED)
    return SpanContext(int(trace_id or "0", 16), int(span_id or "0", 16), is_remote=False, trace_flags=sampled)

"""OpenTelemetry spans. They are built after the fact, which lets them carry the very ids that `ctx` showed."""

import asyncio
import os
import threading
import time
from typing import TYPE_CHECKING

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from chatspan.core.admin.causes import meaning, tone_of_step
from chatspan.core.base.trace import Trace
from chatspan.core.inbound.item import InboxItem
from chatspan.core.outbound.item import OutboxItem
from chatspan.sdk import Context

from .exporters import own_steps

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

FLUSH_SECONDS = 2
_Ids = tuple[str | None, str | None, str | None]
"""Of the trace, the span and its parent."""


class Spans:
    """A thread exports them. Its queue is bounded, so a collector that is down costs only spans."""

    def __init__(self, runtime: "Runtime") -> None:
        settings = runtime.setup.config.telemetry
        url = f"{(settings.otlp_url or '').removesuffix('/v1/traces')}/v1/traces"
        headers = {name: value.get_secret_value() for name, value in settings.otlp_headers.items()}
        self._processor = BatchSpanProcessor(OTLPSpanExporter(url, headers=headers))
        self._resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "chatspan")})
        self._scope = InstrumentationScope("chatspan")
        runtime.on_finished.append(self._finished)
        runtime.on_delivered.append(self._delivered)
        runtime.on_handled.append(self._handled)

    async def close(self) -> None:
        flush = threading.Thread(target=self._processor.shutdown, daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, FLUSH_SECONDS)

    def _finished(self, work: InboxItem, outcome: str) -> None:
        facts = {"id": str(work.id), "account": work.account_id, "kind": work.body.kind}
        self._export_trace("event", work.scope.trace, None, outcome, facts)

    def _delivered(self, id: int, parcel: OutboxItem, trace: Trace, error: str | None) -> None:
        facts = {"id": str(id), "account": parcel.to.account_id, "origin": parcel.origin}
        self._export_trace("delivery", trace, parcel.ctx.span_id, f"failed: {error}" if error else "sent", facts)

    def _handled(self, ctx: Context, hook: str, verdict: str, began: float) -> None:
        ids, facts = (ctx.trace_id, ctx.span_id, ctx.parent_span_id), {"name": ctx.plugin_id or ""}
        self._export(hook, ids, began, time.perf_counter(), verdict, facts)

    def _export_trace(self, title: str, trace: Trace, parent: str | None, outcome: str, facts: dict[str, str]) -> None:
        for start, duration, kind, name, verdict, _ in own_steps(trace):
            ids, began = (trace.trace_id, trace.new_span_id(), trace.root_span_id), trace.began + start / 1e6
            self._export(kind, ids, began, began + duration / 1e6, verdict, {"name": name})
        root = (trace.trace_id, trace.root_span_id, parent)
        self._export(title, root, trace.began, time.perf_counter(), outcome, facts)

    def _export(self, title: str, ids: _Ids, began: float, ended: float, verdict: str, facts: dict[str, str]) -> None:
        """Times are by `perf_counter`. A step has a name among its facts; an event or a delivery has none."""
        trace_id, span_id, parent_id = (int(id or "0", 16) for id in ids)
        epoch, sampled = time.time() - time.perf_counter(), TraceFlags(TraceFlags.SAMPLED)
        tone = tone_of_step(title, facts["name"], verdict) if "name" in facts else meaning(verdict, "good")[0]
        span = ReadableSpan(
            title,
            SpanContext(trace_id, span_id, False, sampled),
            SpanContext(trace_id, parent_id, False, sampled) if parent_id else None,
            self._resource,
            {f"chatspan.{key}": value[:300] for key, value in (facts | {"verdict": verdict}).items() if value},
            status=Status(StatusCode.ERROR if tone == "bad" else StatusCode.UNSET),
            start_time=int((epoch + began) * 1e9),
            end_time=int((epoch + ended) * 1e9),
            instrumentation_scope=self._scope,
        )
        self._processor.on_end(span)

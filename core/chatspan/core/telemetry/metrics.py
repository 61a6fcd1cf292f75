"""Prometheus metrics. No label holds a sender, a chat or a text, and each has a bounded number of values."""

import re
import time
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from chatspan.core.admin.causes import tone_of_step
from chatspan.core.admin.status import status
from chatspan.core.base.trace import Trace
from chatspan.core.inbound.item import InboxItem
from chatspan.core.outbound import dropping
from chatspan.core.outbound.item import OutboxItem
from chatspan.sdk import Context

from .exporters import own_steps

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

MAX_LABEL_VALUES = 200
_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_DETAIL = re.compile(r":| by |(?<=^command) |(?<=^action) ")


class Metrics:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._registry = runtime, CollectorRegistry()
        self._seen: dict[str, set[str]] = {"outcome": set(), "name": set()}
        ProcessCollector(registry=self._registry)

        counter = partial(Counter, namespace="chatspan", registry=self._registry)
        gauge = partial(Gauge, namespace="chatspan", registry=self._registry)
        seconds = partial(Histogram, namespace="chatspan", registry=self._registry, buckets=_BUCKETS)
        account, ending, step, queue = ["account"], ["account", "outcome"], ["kind", "name"], ["queue"]
        self._events = counter("events", "Admitted events and tasks that have ended.", ending)
        self._event_time = seconds("event_seconds", "From an event's arrival to its end.", account)
        self._deliveries = counter("deliveries", "Replies that have ended.", ending)
        self._delivery_time = seconds("delivery_seconds", "From storing a reply to its end.", account)
        self._step_time = seconds("step_seconds", "Handlers, model and tool calls, and sends.", step)
        self._failures = counter("step_failures", "Handlers, model and tool calls, and sends that failed.", step)
        self._waiting = gauge("queue_waiting", "Unfinished rows in the store.", queue)
        self._oldest = gauge("queue_oldest_seconds", "The age of the oldest of them.", queue)
        self._dead = gauge("dead_letters", "Dead letters in the store.", queue)
        self._account_up = gauge("account_up", "Whether an account that this node holds receives.", account)
        self._store_up = gauge("store_up", "Whether the store can be written.")
        lag = gauge("loop_worst_lag_seconds", "The longest that the event loop has been held.")
        lag.set_function(lambda: runtime.watchdog.worst_lag)
        runtime.on_finished.append(self._finished)
        runtime.on_delivered.append(self._delivered)
        runtime.on_handled.append(self._handled)

    async def serve(self, request: web.Request) -> web.Response:
        runtime = self._runtime
        queues = {} if runtime.store.problem else (await status(runtime.store)).queues
        for name, queue in queues.items():
            self._waiting.labels(name).set(queue.waiting)
            self._oldest.labels(name).set(max(0, time.time() - queue.oldest_at) if queue.oldest_at else 0)
            self._dead.labels(name).set(queue.dead)
        self._store_up.set(not runtime.store.problem)
        self._account_up.clear()
        for account in runtime.accounts.values():
            if account.state != "idle":
                is_up = account.state not in ("failed", "finished") and not account.health()
                self._account_up.labels(account.id).set(is_up)
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": _FORMAT})

    def _finished(self, work: InboxItem, outcome: str) -> None:
        self._events.labels(work.account_id, self._bounded("outcome", _DETAIL.split(outcome)[0])).inc()
        self._event_time.labels(work.account_id).observe(time.monotonic() - work.arrived)
        self._count_steps(work.scope.trace)

    def _delivered(self, id: int, parcel: OutboxItem, trace: Trace, error: str | None) -> None:
        account_id = parcel.to.account_id if parcel.to.account_id in self._runtime.accounts else "other"
        outcome = "dropped" if error in (dropping.STOPPED, dropping.DELETED) else "dead" if error else "sent"
        self._deliveries.labels(account_id, outcome).inc()
        self._delivery_time.labels(account_id).observe(max(0, time.time() - parcel.stored_at))
        self._count_steps(trace)

    def _handled(self, ctx: Context, hook: str, verdict: str, began: float) -> None:
        self._count(hook, ctx.plugin_id or "", verdict, time.perf_counter() - began)

    def _count_steps(self, trace: Trace) -> None:
        for _, microseconds, kind, name, verdict, _ in own_steps(trace):
            if microseconds:  # the others are notes, named by ids
                self._count(kind, name, verdict, microseconds / 1e6)

    def _count(self, kind: str, name: str, verdict: str, seconds: float) -> None:
        label = self._bounded("name", name)
        self._step_time.labels(kind, label).observe(seconds)
        if tone_of_step(kind, name, verdict) == "bad":
            self._failures.labels(kind, label).inc()

    def _bounded(self, label: str, value: str) -> str:
        """A plugin may take a model's name from what a user typed."""
        seen = self._seen[label]
        if len(seen) < MAX_LABEL_VALUES:
            seen.add(value[:100])
        return value[:100] if value[:100] in seen else "other"

"""Prometheus metrics. No label holds a sender, a chat or a text, and each has a bounded number of values."""

import time
from functools import partial

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from chatspan.core.accounts.account import Accounts
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.base.trace import Trace
from chatspan.core.inbound.item import InboxItem
from chatspan.core.outbound.outbox import Delivered
from chatspan.core.store import Store, inbox, injections, outbox
from chatspan.sdk import Context

from .causes import tone_of_step
from .steps import own_steps
from .watchdog import Watchdog

MAX_LABEL_VALUES = 200
_MAX_LABEL_CHARS = 100
_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_QUEUES = {"inbound": inbox.QUEUE, "outbound": outbox.QUEUE, "injection": injections.QUEUE}
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

# Operators' queries and alerts hold these values, so they do not change. A code that is not here is its own label.
_OUTCOME_LABELS = {
    Code.NO_MENTION: "no mention",
    Code.SET_ASIDE: "set aside",
    Code.OVER_LIMIT: "over the sender's limit",
    Code.BOT_LOOP: "over the limit",
    Code.TOO_OLD: "skipped",
    Code.ACCESS_LOST: "refused",
    Code.BACKLOG_FULL: "refused",
    Code.CONTENT_WITHHELD: "refused",
    Code.CLAIM_FAILED: "refused",
    Code.MODEL_FAILED: "failed",
    Code.AGENT_FAILED: "failed",
    Code.UNREADABLE: "failed",
    Code.SESSION_UNREADABLE: "failed",
}
_LABELLED_IN_FULL = (Code.TASK, Code.CANCELLED, Code.GUARD_FAILED, Code.REPLY_REFUSED)
"""Their detail is one of a few names, such as a task's kind or a hook, so it can be part of the label."""


class Metrics:
    """Counters and histograms follow the gateway's work. Gauges are read at each scrape."""

    def __init__(self, store: Store, accounts: Accounts, watchdog: Watchdog) -> None:
        self._store = store
        self._accounts = accounts
        self._seen: dict[str, set[str]] = {"outcome": set(), "name": set()}
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)

        counter = partial(Counter, namespace="chatspan", registry=self._registry)
        gauge = partial(Gauge, namespace="chatspan", registry=self._registry)
        seconds = partial(Histogram, namespace="chatspan", registry=self._registry, buckets=_BUCKETS)
        by_outcome = ["account", "outcome"]
        by_step = ["kind", "name"]
        self._events = counter("events", "Admitted events and tasks that have ended.", by_outcome)
        self._event_time = seconds("event_seconds", "From an event's arrival to its end.", ["account"])
        self._deliveries = counter("deliveries", "Replies that have ended.", by_outcome)
        self._delivery_time = seconds("delivery_seconds", "From storing a reply to its end.", ["account"])
        self._step_time = seconds("step_seconds", "Handlers, model and tool calls, and sends.", by_step)
        self._failures = counter("step_failures", "Handlers, model and tool calls, and sends that failed.", by_step)
        self._waiting = gauge("queue_waiting", "Unfinished rows in the store.", ["queue"])
        self._oldest = gauge("queue_oldest_seconds", "The age of the oldest of them.", ["queue"])
        self._dead = gauge("dead_letters", "Dead letters in the store.", ["queue"])
        self._account_up = gauge("account_up", "Whether an account that this node holds receives.", ["account"])
        self._store_up = gauge("store_up", "Whether the store can be written.")
        lag = gauge("loop_worst_lag_seconds", "The longest that the event loop has been held.")
        lag.set_function(lambda: watchdog.worst_lag)

    async def serve(self, request: web.Request) -> web.Response:
        if not self._store.problem:  # a query could wait for as long as the problem lasts
            await self._read_queues()
        self._store_up.set(not self._store.problem)
        self._account_up.clear()
        for account in self._accounts.values():
            if account.state != "idle":
                is_up = account.state not in ("failed", "finished") and not account.health()
                self._account_up.labels(account.id).set(is_up)
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": _FORMAT})

    def on_finished(self, item: InboxItem, outcome: Outcome) -> None:
        self._events.labels(item.account_id, self._bounded("outcome", _label_of(outcome))).inc()
        self._event_time.labels(item.account_id).observe(time.monotonic() - item.arrived)
        self._count_steps(item.scope.trace)

    def on_delivered(self, delivered: Delivered) -> None:
        account_id = delivered.item.to.account_id
        if account_id not in self._accounts:
            account_id = "other"  # a plugin can address a reply to any name
        self._deliveries.labels(account_id, delivered.result).inc()
        self._delivery_time.labels(account_id).observe(max(0, time.time() - delivered.item.stored_at))
        self._count_steps(delivered.trace)

    def on_handled(self, ctx: Context, hook: str, verdict: str, began: float) -> None:
        self._count(hook, ctx.plugin_id or "", verdict, time.perf_counter() - began)

    async def _read_queues(self) -> None:
        for name, queue in _QUEUES.items():
            depth = await queue.depth(self._store)
            self._waiting.labels(name).set(depth.waiting)
            self._oldest.labels(name).set(max(0, time.time() - depth.oldest_at) if depth.oldest_at else 0)
            self._dead.labels(name).set(depth.dead)

    def _count_steps(self, trace: Trace) -> None:
        for step in own_steps(trace):
            if step.seconds:  # the others are notes, named by ids
                self._count(step.kind, step.name, step.verdict, step.seconds)

    def _count(self, kind: str, name: str, verdict: str, seconds: float) -> None:
        label = self._bounded("name", name)
        self._step_time.labels(kind, label).observe(seconds)
        if tone_of_step(kind, name, verdict) == "bad":
            self._failures.labels(kind, label).inc()

    def _bounded(self, label: str, value: str) -> str:
        """A plugin may take a model's name from what a user typed."""
        value = value[:_MAX_LABEL_CHARS]
        seen = self._seen[label]
        if len(seen) < MAX_LABEL_VALUES:
            seen.add(value)
        return value if value in seen else "other"


def _label_of(outcome: Outcome) -> str:
    if outcome.code in _LABELLED_IN_FULL:
        return str(outcome)
    return _OUTCOME_LABELS.get(outcome.code, outcome.code.value)

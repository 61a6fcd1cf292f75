"""Health, queues and traffic."""

import time
from typing import Literal

import msgspec

from chatspan.core.admin.times import ago
from chatspan.core.store import Store, inbox
from chatspan.sdk import SettingsError

from . import steps_of
from .dead_letters import QUEUES, Kind
from .health import Node, nodes

_SPANS = {"hour": (30, 120), "day": (48, 1800)}
"""How many buckets, of how many seconds."""
_SAMPLE = 100

TRY_TO_WRITE = "UPDATE health SET at = at"
_APPROVALS = "SELECT count(*) FROM approvals WHERE decision IS NULL AND expires_at > ?"
_PAIRING_REQUESTS = "SELECT count(*) FROM pairing WHERE expires_at > ?"


class Queue(msgspec.Struct):
    waiting: int = 0
    oldest_at: float | None = None
    dead: int = 0


class Status(msgspec.Struct):
    running: bool
    problems: list[str]
    nodes: list[Node]
    queues: dict[Kind, Queue]
    pending_approvals: int
    pairing_requests: int


class Bucket(msgspec.Struct):
    """The traffic of one period, which starts `at`."""

    at: float
    events: int
    median_ms: float | None
    """From an event's arrival to its stored reply, among the bucket's newest 100 events."""
    p95_ms: float | None


async def status(store: Store, here: Node | None = None) -> Status:
    """A gateway passes its own health, which is newer than its last report."""
    known = await nodes(store)
    if here:
        known = [here, *(node for node in known if node.id != here.id)]
    queues = {kind: Queue(*await table.depth(store)) for kind, table in QUEUES.items()}
    ((approvals,),) = await store.query(_APPROVALS, time.time())
    ((requests,),) = await store.query(_PAIRING_REQUESTS, time.time())
    running = any(node.is_live for node in known)
    found = problems(known)
    if not running and any(node.state == "stale" for node in known):
        try:  # a gateway also falls silent when it cannot write
            await store.write(TRY_TO_WRITE)
        except SettingsError as error:
            found.insert(0, f"The store cannot be written: {str(error).removeprefix('store: ')}")
    return Status(running, found, known, queues, approvals, requests)


def problems(known: list[Node]) -> list[str]:
    """All that may keep the bot from answering."""
    if any(node.is_live for node in known):
        return [*delays(known), *faults(known)]
    last = max(known, key=lambda node: node.at, default=None)
    if last is None:
        return ["No gateway is running."]
    if last.state == "stopped":
        return [f"No gateway is running: it stopped {ago(last.at)}.", *last.problems()]
    return [f"The last report, from {ago(last.at)}, is stale: the gateway was killed or is frozen."]


def delays(known: list[Node]) -> list[str]:
    """What a gateway goes through at any start or stop."""
    live = [node for node in known if node.is_live]
    if live and not any(node.state == "running" for node in live):
        return [f"The gateway is {live[0].state}."]
    connecting = (each for node in live for each in node.accounts if each.state == "starting" and not each.problem)
    return [f"{each.id}: it has not connected yet" for each in connecting]


def faults(known: list[Node]) -> list[str]:
    """What is wrong with the gateways that are live."""
    live = [node for node in known if node.is_live]
    found = list(dict.fromkeys(problem for node in live for problem in node.problems()))
    wanted = {each.id for node in live if node.state == "running" for each in node.accounts}
    held = {each.id for node in live for each in node.accounts if each.state != "idle"}
    return [*found, *(f"{id}: no running node holds it" for id in sorted(wanted - held))]


async def traffic(store: Store, span: Literal["hour", "day"] = "day") -> list[Bucket]:
    count, seconds = _SPANS[span]
    end = (int(time.time()) // seconds + 1) * seconds
    buckets = []
    for start in range(end - count * seconds, end, seconds):
        bounds = float(start), float(start + seconds)
        events = await inbox.count_between(store, *bounds)
        traces = await inbox.traces_between(store, *bounds, _SAMPLE) if events else []
        waits = sorted(filter(None, map(_ms_to_reply, traces)))
        buckets.append(Bucket(start, events, _quantile(waits, 0.5), _quantile(waits, 0.95)))
    return buckets


def _quantile(ordered: list[float], share: float) -> float | None:
    return ordered[int(len(ordered) * share)] if ordered else None


def _ms_to_reply(trace: bytes | None) -> float | None:
    return next((start / 1000 for start, _, kind, *_ in reversed(steps_of(trace)) if kind == "outbox"), None)

"""A gateway's health: known in its memory, and written to the store for commands and for other nodes."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from chatspan.core.base.tasks import on_each
from chatspan.core.base.trace import Step
from chatspan.core.store import Commit, Store

from . import wait_for_gateway

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

REPORT_SECONDS = 5
STALE_SECONDS = 3 * REPORT_SECONDS
_LOOK_SECONDS = 0.25
_FORGET_SECONDS = 600
_MAX_TURNS = 20
_NOTE_BYTES = 512

_REPORT = """INSERT INTO health VALUES (?, ?, ?)
    ON CONFLICT (node) DO UPDATE SET at = excluded.at, report = excluded.report"""
_FORGET = "DELETE FROM health WHERE node <> ? AND at < ?"
# A count of the operator's changes to the grants, kept under the id that no account has.
_REVISION = "SELECT value FROM account_state WHERE account_id = '' AND name = 'grants'"
_REVISE = """INSERT INTO account_state VALUES ('', 'grants', '1') ON CONFLICT (account_id, name)
    DO UPDATE SET value = CAST(CAST(account_state.value AS BIGINT) + 1 AS TEXT) RETURNING value"""


class AccountHealth(msgspec.Struct):
    id: str
    type: str
    state: str
    """It is "idle" on a node that does not hold the account."""
    problem: str | None
    alive_at: float | None


class HandlerUse(msgspec.Struct):
    plugin_id: str
    hook: str
    calls: int
    failures: int


class Node(msgspec.Struct, kw_only=True):
    id: str
    name: str
    state: str
    """One of "starting", "running", "stopping" and "stopped"; a reader may find it "stale"."""
    at: float
    started_at: float
    store_problem: str | None
    accounts: list[AccountHealth]
    tool_sources: dict[str, str | None] = {}
    """What is wrong with each part of a tool source, such as an MCP server."""
    open_events: int
    open_replies: int
    handlers: list[HandlerUse]
    turns: dict[str, list[Step]]
    """The traces so far of the oldest running turns, by event."""
    stall: str | None = None
    """What the watchdog has seen of a blocked event loop."""
    grants_revision: int = 0
    """The last of the operator's changes to the grants that is in force here."""

    @property
    def is_live(self) -> bool:
        return self.state not in ("stopped", "stale")

    def state_of(self, account: AccountHealth) -> str:
        if not self.is_live:
            return "unknown" if self.state == "stale" else "stopped"
        return "in trouble" if account.problem and account.state == "receiving" else account.state

    def problems(self) -> list[str]:
        """What is wrong, as opposed to not ready yet."""
        found = [f"The store cannot be written: {self.store_problem}"] if self.store_problem else []
        found += [f"{account.id}: {account.problem}" for account in self.accounts if account.problem]
        if self.state == "running":
            found += [f"{name}: {problem}" for name, problem in self.tool_sources.items() if problem]
        return found

    def not_ready(self) -> str | None:
        """Why it should get no traffic, in words that anyone may read."""
        if self.store_problem:
            return "the store cannot be written"
        if self.state != "running":
            return f"the gateway is {self.state}"
        held = {self.state_of(account) for account in self.accounts} - {"idle"}
        return "no account is receiving" if held and "receiving" not in held else None


async def nodes(store: Store) -> list[Node]:
    """What each gateway last said of itself."""
    rows = await store.query("SELECT report FROM health ORDER BY node")
    found = [msgspec.json.decode(report, type=Node) for (report,) in rows]
    noted = _noted_problem(store)
    for node in found:
        if noted:
            node.store_problem = noted
        elif node.is_live and time.time() - node.at > STALE_SECONDS:
            node.state = "stale"
    return found


async def apply_to_grants(store: Store, commit: Commit) -> bool:
    """Commit a change to the grants, and say whether every running gateway has confirmed that it is in force."""
    store.announce(commit, "grants")
    ((revision,),) = await commit.add(_REVISE).apply()

    async def is_in_force() -> bool:
        return all(node.grants_revision >= int(revision) for node in await nodes(store) if node.is_live)

    return await wait_for_gateway(is_in_force)


class Health:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._state, self._started_at = "starting", time.time()
        self._grants_revision = 0

    def now(self) -> Node:
        runtime, setup, scrub = self._runtime, self._runtime.setup, self._runtime.secrets.scrub
        runs = (session.run.work for session in runtime.sessions.busy.values() if session.run)
        parts = [part for source in setup.tool_sources for part in source.health().items()]
        return Node(
            id=runtime.placement.holder,
            name=f"{socket.gethostname()} (pid {os.getpid()})",
            state="stopping" if runtime.closing and self._state == "running" else self._state,
            at=time.time(),
            started_at=self._started_at,
            store_problem=runtime.store.problem and scrub(runtime.store.problem),
            accounts=[
                AccountHealth(each.id, each.channel.name, each.state, each.health(), each.alive_at)
                for each in runtime.accounts.values()
            ],
            tool_sources={name: problem and runtime.secrets.storable(problem) for name, problem in parts},
            open_events=runtime.sessions.open,
            open_replies=runtime.outbox.open,
            handlers=[
                HandlerUse(each.plugin_id, each.name, each.calls, each.failures)
                for each in chain(setup.registry.policies, *setup.registry.handlers.values())
            ],
            turns={str(work.id): work.scope.trace.steps for work in islice(runs, _MAX_TURNS)},
            stall=runtime.watchdog.summary(),
            grants_revision=self._grants_revision,
        )

    def started(self) -> None:
        self._state = "running"

    @asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        self._note(None)
        spawn, grants_changed = self._runtime.chores.spawn, self._runtime.store.watch("grants")
        grants_changed.set()
        tasks = spawn(self._keep_reporting()), spawn(on_each(grants_changed, self._confirm_grants))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            self._state = "stopped"
            self._report(self.now())  # the store commits it as it closes
            if path := _note_path(self._runtime.store):
                with suppress(OSError):
                    path.unlink()

    async def _keep_reporting(self) -> None:
        """Write a report when something vital has changed, and otherwise now and then."""
        reported, due, noted, writing = None, 0.0, None, None
        while True:
            node = self.now()
            if node.store_problem or noted:
                noted = node.store_problem
                self._note(noted)
            vitals = node.state, node.problems(), [account.state for account in node.accounts]
            # While the store is out of use, one report waits for it and no more pile up.
            if (vitals != reported or time.monotonic() >= due) and (writing is None or writing.done()):
                reported, due, writing = vitals, time.monotonic() + REPORT_SECONDS, self._report(node)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _confirm_grants(self) -> None:
        rows = await self._runtime.store.query(_REVISION)
        if rows and (revision := int(rows[0][0])) != self._grants_revision:
            await self._runtime.load_grants()
            self._grants_revision = revision
            await self._report(self.now())

    def _report(self, node: Node) -> asyncio.Future[Any]:
        store = self._runtime.store
        commit = store.commit().add(_REPORT, node.id, node.at, msgspec.json.encode(node))
        if store.shared:  # apart, or two nodes that take each other for stale would deadlock
            return commit.then(store.write, _FORGET, node.id, node.at - _FORGET_SECONDS).apply()
        return commit.add(_FORGET, node.id, 1e18).apply()  # a file has one gateway, so all others are gone

    def _note(self, problem: str | None) -> None:
        """The store cannot hold its own trouble. This file is rewritten in place, which a full disk allows."""
        if path := _note_path(self._runtime.store):
            with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write((problem or "").encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES))


def _note_path(store: Store) -> Path | None:
    return store.path and Path(f"{store.path}.health")


def _noted_problem(store: Store) -> str | None:
    with suppress(OSError):
        if (path := _note_path(store)) and time.time() - path.stat().st_mtime < STALE_SECONDS:
            return path.read_text(errors="replace").strip() or None
    return None

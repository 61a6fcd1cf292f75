"""A gateway's health: known in its memory, and written to the store for commands and for other nodes."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from chatspan.core.base.current import Current
from chatspan.core.base.progress import Shutdown
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import Tasks, on_each
from chatspan.core.base.trace import Step
from chatspan.core.store import Commit, Store

from . import wait_for_gateway

if TYPE_CHECKING:  # commands only read the reports, and start faster without the gateway's modules
    from chatspan.core.accounts.account import Accounts
    from chatspan.core.agent.tools.toolbox import LoadedSource
    from chatspan.core.inbound.sessions import Sessions
    from chatspan.core.outbound.outbox import Outbox
    from chatspan.core.plugins.registry import Registry
    from chatspan.core.telemetry.watchdog import Watchdog

REPORT_SECONDS = 5
STALE_SECONDS = 3 * REPORT_SECONDS
_LOOK_SECONDS = 0.25
_FORGET_SECONDS = 600
_MAX_TURNS = 20
_NOTE_BYTES = 512

_REPORT = """INSERT INTO health (node, at, report) VALUES (?, ?, ?)
    ON CONFLICT (node) DO UPDATE SET at = excluded.at, report = excluded.report"""
_FORGET = "DELETE FROM health WHERE node <> ? AND at < ?"
# A count of the operator's changes to the grants, kept under the id that no account has.
_REVISION = "SELECT value FROM account_state WHERE account_id = '' AND name = 'grants'"
_REVISE = """INSERT INTO account_state (account_id, name, value) VALUES ('', 'grants', '1')
    ON CONFLICT (account_id, name) DO UPDATE SET value = CAST(CAST(account_state.value AS BIGINT) + 1 AS TEXT)
    RETURNING value"""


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
    """One gateway's report of itself."""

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
    """Keeps this gateway's report in the store up to date.

    The report also confirms an operator's change to the grants: `apply_to_grants` raises a revision number, and each
    gateway reports that number once it has loaded the grants again.
    """

    def __init__(
        self,
        *,
        store: Store,
        secrets: Secrets,
        shutdown: Shutdown,
        housekeeping: Tasks,
        accounts: "Accounts",
        plugins: "Current[Registry]",
        sessions: "Sessions",
        outbox: "Outbox",
        tool_sources: "Callable[[], Sequence[LoadedSource]]",
        watchdog: "Watchdog",
        holder: str,
    ) -> None:
        self._store = store
        self._secrets = secrets
        self._shutdown = shutdown
        self._housekeeping = housekeeping
        self._accounts = accounts
        self._plugins = plugins
        self._sessions = sessions
        self._outbox = outbox
        self._tool_sources = tool_sources
        self._watchdog = watchdog
        self._node_id = holder
        self._state = "starting"
        self._started_at = time.time()
        self._grants_revision = 0

    def now(self) -> Node:
        registry = self._plugins.value
        running = (session.run.item for session in self._sessions.busy.values() if session.run)
        parts = [part for source in self._tool_sources() for part in source.health().items()]
        return Node(
            id=self._node_id,
            name=f"{socket.gethostname()} (pid {os.getpid()})",
            state="stopping" if self._shutdown.closing and self._state == "running" else self._state,
            at=time.time(),
            started_at=self._started_at,
            store_problem=self._store.problem and self._secrets.scrub(self._store.problem),
            accounts=[
                AccountHealth(each.id, each.channel.name, each.state, each.health(), each.alive_at)
                for each in self._accounts.values()
            ],
            tool_sources={name: problem and self._secrets.storable(problem) for name, problem in parts},
            open_events=self._sessions.open,
            open_replies=self._outbox.open,
            handlers=[
                HandlerUse(each.plugin_id, each.name, each.calls, each.failures)
                for each in chain(registry.policies, *registry.handlers.values())
            ],
            turns={str(item.id): item.scope.trace.steps for item in islice(running, _MAX_TURNS)},
            stall=self._watchdog.summary(),
            grants_revision=self._grants_revision,
        )

    def started(self) -> None:
        self._state = "running"

    @asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        self._note(None)
        grants_changed = self._store.watch("grants")
        grants_changed.set()
        tasks = [
            self._housekeeping.spawn(self._keep_reporting()),
            self._housekeeping.spawn(on_each(grants_changed, self._confirm_grants)),
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            self._state = "stopped"
            self._report(self.now())  # the store commits it as it closes
            if path := _note_path(self._store):
                with suppress(OSError):
                    path.unlink()

    async def _keep_reporting(self) -> None:
        """Write a report when something vital has changed, and otherwise now and then."""
        reported = None
        due = 0.0
        noted = None
        writing = None
        while True:
            node = self.now()
            if node.store_problem or noted:
                noted = node.store_problem
                self._note(noted)
            vitals = node.state, node.problems(), [account.state for account in node.accounts]
            # While the store is out of use, one report waits for it and no more pile up.
            if (vitals != reported or time.monotonic() >= due) and (writing is None or writing.done()):
                reported = vitals
                due = time.monotonic() + REPORT_SECONDS
                writing = self._report(node)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _confirm_grants(self) -> None:
        rows = await self._store.query(_REVISION)
        if rows and (revision := int(rows[0][0])) != self._grants_revision:
            await self._accounts.load_grants(self._store)
            self._grants_revision = revision
            await self._report(self.now())

    def _report(self, node: Node) -> asyncio.Future[Any]:
        store = self._store
        commit = store.commit().add(_REPORT, node.id, node.at, msgspec.json.encode(node))
        if store.shared:  # apart, or two nodes that take each other for stale would deadlock
            return commit.then(store.write, _FORGET, node.id, node.at - _FORGET_SECONDS).apply()
        return commit.add(_FORGET, node.id, 1e18).apply()  # a file has one gateway, so all others are gone

    def _note(self, problem: str | None) -> None:
        """The store cannot hold its own trouble. This file is rewritten in place, which a full disk allows."""
        if path := _note_path(self._store):
            with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write((problem or "").encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES))


def _note_path(store: Store) -> Path | None:
    return store.path and Path(f"{store.path}.health")


def _noted_problem(store: Store) -> str | None:
    with suppress(OSError):
        if (path := _note_path(store)) and time.time() - path.stat().st_mtime < STALE_SECONDS:
            return path.read_text(errors="replace").strip() or None
    return None

"""Sharing the sessions between nodes. Nobody assigns them: each node leases as many as it has room for."""

import asyncio
import time

from chatspan.core.accounts.account import Accounts
from chatspan.core.base.current import Current
from chatspan.core.base.tasks import on_each
from chatspan.core.config import Config
from chatspan.core.inbound.session import Session
from chatspan.core.inbound.sessions import Sessions
from chatspan.core.store import Commit, Store
from chatspan.core.store import inbox as inbox_table

from . import leases

MAX_BATCH = 256
_SLOW_CLAIM_SECONDS = 0.1
_WHEN_FULL_SECONDS = 0.25
"""A node with no room still leases one session this often. Otherwise, with every node full, sessions that have long
backlogs would starve the rest."""
_RELEASE_DELAY_SECONDS = 0.05
"""Sessions that go idle within this time share one write."""


class SessionLeases:
    """The `Cluster` calls `claim` whenever `claim_due` is set, and runs the two `keep_` loops."""

    def __init__(
        self, store: Store, node: str, accounts: Accounts, sessions: Sessions, config: Current[Config]
    ) -> None:
        self._store = store
        self._node = node
        self._accounts = accounts
        self._sessions = sessions
        self._config = config
        self._batch = 1
        """How many sessions the next claim asks for, if there is room."""
        self._leased_at = 0.0
        self._is_short_of_room = False
        self._more_may_wait = False
        self._idle: dict[str, Session] = {}
        """Sessions that have no unfinished row here, and are still leased."""
        self.claim_due = store.watch(inbox_table.TOPIC)
        self._found_no_room = asyncio.Event()
        self._release_due = asyncio.Event()
        sessions.on_idle.append(self._note_idle)

    async def claim(self) -> None:
        """Lease a batch of the sessions that have waited longest, and claim all new rows of those that are leased."""
        began = time.perf_counter()
        room = self._config.value.limits.concurrent_turns - len(self._sessions.busy)
        self._is_short_of_room = room <= self._batch
        if room > 0:
            wanted = min(self._batch, room)
        elif began - self._leased_at > _WHEN_FULL_SECONDS:
            wanted = 1
        else:
            wanted = 0

        # Both are queued before either is awaited, so they share a transaction and the claim sees the new leases.
        lease = leases.take_sessions(self._store, self._node, list(self._accounts), wanted)
        claim = inbox_table.claim_leased(self._store.commit(), self._node, many_wait=self._more_may_wait)
        leased, _ = await asyncio.gather(lease.apply(), claim.then(self._resume, claim).apply())

        self._resize_batch(len(leased), time.perf_counter() - began)
        if leased:
            self._leased_at = began
        self._more_may_wait = len(leased) == wanted
        if not wanted:
            self._found_no_room.set()
        elif self._more_may_wait:
            self.claim_due.set()

    async def keep_claiming_when_full(self) -> None:
        await on_each(self._found_no_room, self._claim_later)

    async def keep_releasing(self) -> None:
        await on_each(self._release_due, self._release_idle)

    def _resize_batch(self, leased: int, seconds: float) -> None:
        """A slow claim shows a busy event loop. So a node whose turns use up its CPU leaves the rest to others."""
        step = 1 + self._batch // 4
        if seconds > _SLOW_CLAIM_SECONDS:
            self._batch = max(1, self._batch // 2)
        elif leased == self._batch:
            self._batch = min(MAX_BATCH, self._batch + step)
        else:
            self._batch = max(1, self._batch - step)

    async def _claim_later(self) -> None:
        await asyncio.sleep(_WHEN_FULL_SECONDS)
        self.claim_due.set()

    def _resume(self, claim: Commit) -> None:
        rows = []
        for *columns, session_updated_at in claim.rows:
            row = inbox_table.ClaimedRow(*columns)
            # Another node may have had the session since this one cached its history.
            self._sessions.revalidate(row.session_key, session_updated_at or 0)
            rows.append(row)
        self._sessions.resume(rows)

    def _note_idle(self, session: Session) -> None:
        self._idle[session.key] = session
        self._release_due.set()
        if self._is_short_of_room:
            self.claim_due.set()

    async def _release_idle(self) -> None:
        await asyncio.sleep(_RELEASE_DELAY_SECONDS)
        candidates = self._idle
        self._idle = {}
        keys = []
        for key, session in candidates.items():
            if not session.is_working:
                keys.append(key)
            elif key not in self._sessions.busy:
                # Its `agent_end` handlers still run, so its next turn must not begin elsewhere yet.
                self._idle[key] = session
                self._release_due.set()
            # One that is busy again comes back through `_note_idle`.
        if keys:
            await leases.release_sessions(self._store, self._node, keys)

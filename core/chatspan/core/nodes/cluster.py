"""Which node handles what, on PostgreSQL. Each account and each session at work is leased to one node.

A lease lasts as long as its node's row, which every write renews. This SQL is PostgreSQL's own.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from chatspan.core.base.tasks import on_each
from chatspan.core.inbound import item as work
from chatspan.core.outbound import outbox
from chatspan.core.store import Commit, Row
from chatspan.core.store.postgres import DISCONNECT_EXPIRED, PostgresStore
from chatspan.sdk import Address

from .placement import Placement

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.inbound.session import Session

log = logging.getLogger("chatspan")

BEATS_PER_LEASE = 5
MAX_BATCH = 256
_BRISK_SECONDS = 0.1
_TRICKLE_SECONDS = 0.25
_POLL_SECONDS = 0.05

# Statistics say nothing about a queue that is empty one second and long the next, so the planner is left no
# choice: each of these conditions fits the predicate of one index alone, and OFFSET 0 keeps a look-up a look-up.
_OPEN = "state <> 'done' AND state = 'open'"
_OPEN_BY_KEY = "state LIKE 'open'"
_UNHELD = "holder || state = 'open'"
_LEASED = "EXISTS (SELECT 1 FROM leases WHERE kind = '{kind}' AND name = {name} OFFSET 0)"
_ACCOUNT_LEASED = _LEASED.format(kind="account", name="account_id")
_LATEST_ID = "greatest((SELECT max(id) FROM inbox), (SELECT max(id) FROM outbox), 0)"

_LEASE_ACCOUNTS = f"""INSERT INTO leases (kind, name, holder)
    SELECT 'account', account_id, ? FROM unnest(CAST(? AS TEXT[])) account_id
    WHERE NOT {_ACCOUNT_LEASED} ORDER BY account_id ON CONFLICT DO NOTHING RETURNING name, {_LATEST_ID}"""
# Locking a session's first row alone keeps nodes from waiting for each other. A node leaves the events of an
# account that is missing from its settings to those that have it.
_LEASE_SESSIONS = f"""INSERT INTO leases (kind, name, holder) SELECT 'session', session_key, ? FROM (
        SELECT session_key FROM inbox AS first WHERE {_UNHELD}
        AND NOT {_LEASED.format(kind="session", name="session_key")}
        AND NOT EXISTS (SELECT 1 FROM inbox WHERE {_OPEN_BY_KEY}
            AND session_key = first.session_key AND holder = '' AND id + 0 < first.id OFFSET 0)
        AND (account_id = ANY(?) OR NOT {_ACCOUNT_LEASED})
        ORDER BY id LIMIT ? FOR UPDATE SKIP LOCKED
    ) AS free ON CONFLICT DO NOTHING RETURNING name, {_LATEST_ID}"""
_CLAIM_INBOX = f"""UPDATE inbox SET holder = ?, claims = claims + 1 WHERE {{rows}}
    RETURNING {work.CLAIMED_COLUMNS}, (SELECT updated_at FROM sessions WHERE session_key = inbox.session_key)"""
_CLAIM_FROM_FEW = _CLAIM_INBOX.format(
    rows=f"{_UNHELD} AND ? = (SELECT holder FROM leases WHERE kind = 'session' AND name = session_key)"
)
_CLAIM_FROM_MANY = _CLAIM_INBOX.format(
    rows=f"""id = ANY(ARRAY(SELECT id FROM leases, LATERAL (
        SELECT id FROM inbox WHERE {_OPEN_BY_KEY} AND session_key = name AND inbox.holder = '' OFFSET 0
    ) AS unheld WHERE kind || '' = 'session' AND leases.holder = ?)) AND state || '' = 'open'"""
)
_CLAIM_OUTBOX = f"""UPDATE outbox SET holder = ?, claims = claims + 1 WHERE {_UNHELD}
    AND (account_id = ANY(?) OR (account_id <> ALL(?) AND NOT {_ACCOUNT_LEASED})) RETURNING {outbox.CLAIMED_COLUMNS}"""
_RELEASE_ACCOUNTS = "DELETE FROM leases WHERE kind = 'account' AND name = ANY(?) AND holder = ?"
_RELEASE = f"""DELETE FROM leases WHERE kind = 'session' AND name = ANY(?) AND holder || '' = ?
    AND NOT EXISTS (SELECT 1 FROM inbox WHERE {_OPEN_BY_KEY} AND session_key = name OFFSET 0)"""

_NODES = "SELECT id, expires_at < clock_timestamp(), forgets FROM nodes"
_REMOVE_EXPIRED = """DELETE FROM nodes WHERE id IN
    (SELECT id FROM nodes WHERE id = ? AND expires_at < clock_timestamp() FOR UPDATE SKIP LOCKED) RETURNING id"""
_OF_GONE_NODE = "holder = ? AND NOT EXISTS (SELECT 1 FROM nodes WHERE nodes.id = holder)"
_FREE = (
    f"DELETE FROM leases WHERE {_OF_GONE_NODE}",
    f"UPDATE inbox SET holder = '' WHERE {_OPEN} AND {_OF_GONE_NODE}",
    f"UPDATE outbox SET holder = '' WHERE {_OPEN} AND {_OF_GONE_NODE}",
)

_BACKLOGS = f"""SELECT account_id, count(*) FROM (
        SELECT account_id FROM inbox WHERE {_OPEN} UNION ALL SELECT account_id FROM outbox WHERE {_OPEN}
    ) AS unfinished GROUP BY account_id"""
_FULL_CHATS = f"SELECT account_id, chat_id FROM outbox WHERE {_OPEN} GROUP BY 1, 2 HAVING count(*) >= ?"
_ELSEWHERE = f"""SELECT 1 FROM inbox WHERE {_OPEN} AND holder <> ?
    UNION ALL SELECT 1 FROM outbox WHERE {_OPEN} AND holder <> ? LIMIT 1"""
_UNDELIVERED = f"SELECT 1 FROM outbox WHERE {_OPEN_BY_KEY} AND account_id = ? AND chat_id = ? LIMIT 1"
# Each node counts in a row of its own, so that a busy sender makes no node wait for another. `sender_key` ends with
# the minute in which the messages were written. `minute` is that of the counting, and says when the row may go.
_COUNT_MESSAGE = """INSERT INTO message_counts AS own (minute, sender_key, holder, messages) VALUES (?, ?, ?, 1)
    ON CONFLICT (minute, sender_key, holder) DO UPDATE SET messages = own.messages + 1
    RETURNING messages + (SELECT coalesce(sum(messages), 0) FROM message_counts
        WHERE minute IN (own.minute - 1, own.minute) AND sender_key = own.sender_key
        AND (minute, holder) <> (own.minute, own.holder))"""
_DROP_OLD_COUNTS = """DELETE FROM message_counts
    WHERE ctid = ANY(ARRAY(SELECT ctid FROM message_counts WHERE minute < ? FOR UPDATE SKIP LOCKED))"""


class Cluster(Placement):
    takes_all_sessions = False

    def __init__(self, runtime: "Runtime") -> None:
        super().__init__(runtime)
        assert isinstance(runtime.store, PostgresStore)
        self._store, self.holder = runtime.store, runtime.store.node
        self._accounts: list[str] = []
        self._batch, self._leased_at = 1, 0.0
        self._short_of_room = self._left_some = False
        self._resting: dict[str, Session] = {}
        self._backlogs: Counter[str] = Counter()
        self._full_chats: set[Row] = set()
        self._forgets: dict[str, int] = {}
        self._inbox_changed = self._store.watch("inbox")
        self._outbox_changed = self._store.watch("outbox")
        self._count_due, self._release_due, self._trickle_due = (asyncio.Event() for _ in range(3))

    def open(self) -> None:
        self.runtime.chores.spawn(self._keep_lease())

    async def start(self) -> None:
        runtime, nodes_changed = self.runtime, self._store.watch("nodes")
        log.info("This is node %s on %s.", self.holder, self._store.place)
        await self._look_around()
        await self._count()
        self._inbox_changed.set()
        runtime.receivers.spawn(on_each(self._inbox_changed, self.claim_inbox))
        runtime.receivers.spawn(on_each(self._trickle_due, self._trickle))
        runtime.receivers.spawn(on_each(nodes_changed, self._look_around))
        runtime.chores.spawn(on_each(self._outbox_changed, self.claim_outbox))
        runtime.chores.spawn(on_each(self._release_due, self._release_sessions))
        runtime.chores.spawn(on_each(self._count_due, self._keep_counting))

    async def accounts_changed(self, removed: Sequence["Account"], added: Sequence["Account"]) -> None:
        await super().accounts_changed(removed, [each for each in added if each.id in self._accounts])
        gone = [id for id in self._accounts if id not in self.runtime.accounts]
        self._accounts = [id for id in self._accounts if id not in gone]
        commit = self._store.commit().add(_RELEASE_ACCOUNTS, gone, self.holder)
        self._store.announce(commit, "nodes")
        await commit.apply()

    async def _keep_lease(self) -> None:
        """Renew it, and look again at all that a lost notification would have told of."""
        while True:
            await asyncio.gather(self._renew(), asyncio.sleep(self._store.lease_seconds / BEATS_PER_LEASE))
            self._store.wake()
            self._count_due.set()

    async def close(self) -> None:
        """Hand everything over now, rather than when the lease runs out."""
        if not self._store.problem:
            leave = self._store.commit().add("DELETE FROM nodes WHERE id = ?", self.holder)
            await asyncio.wait([self._free(leave, self.holder)], timeout=1)

    def sends_for(self, account_id: str) -> bool:
        return account_id in self._accounts

    async def confirm(self) -> None:
        while self._store.lease_age() > self._store.lease_seconds / 2:
            await self._renew()

    def backlog(self, account_id: str = "") -> int:
        return self._backlogs[account_id]

    def left_in_store(self, account_id: str, rows: int) -> None:
        self._backlogs[account_id] += rows
        if not self.has_room(account_id):
            self._count_due.set()

    def is_full_elsewhere(self, to: Address) -> bool:
        return (to.account_id, to.chat_id) in self._full_chats

    async def has_undelivered(self, to: Address) -> bool:
        return bool(await self._store.query(_UNDELIVERED, to.account_id, to.chat_id))

    async def others_have_settled(self) -> bool:
        if await self._store.query(_ELSEWHERE, self.holder, self.holder):
            await asyncio.sleep(_POLL_SECONDS / 5)
            return False
        return True

    async def count_message(self, sender_key: str, written_at: float) -> int:
        key = f"{sender_key}:{written_at // 60:.0f}"
        return int((await self._store.write(_COUNT_MESSAGE, _minute(), key, self.holder))[0][0])

    def enrichment_forgotten(self) -> None:
        commit = self._store.commit().add("UPDATE nodes SET forgets = forgets + 1 WHERE id = ?", self.holder)
        self._store.announce(commit, "nodes")
        commit.apply()

    def session_rests(self, session: "Session") -> None:
        self._resting[session.key] = session
        self._release_due.set()
        if self._short_of_room:
            self._inbox_changed.set()

    async def claim_inbox(self) -> None:
        """Lease a batch of the sessions that have waited longest, and take all new rows of those leased.

        The batch grows while the event loop is quick, so a node whose turns use its CPU leaves the rest to others.
        """
        runtime, began = self.runtime, time.perf_counter()
        room = runtime.setup.config.limits.concurrent_turns - len(runtime.sessions.busy)
        self._short_of_room = room <= self._batch
        # With every node full, sessions still trickle in, or those with long backlogs would starve the rest.
        wanted = min(self._batch, room) if room > 0 else int(began - self._leased_at > _TRICKLE_SECONDS)
        lease = self._store.commit().add(_LEASE_SESSIONS, self.holder, ["", *runtime.accounts], wanted)
        sql = _CLAIM_FROM_MANY if self._left_some else _CLAIM_FROM_FEW
        claim = self._store.commit().add(sql, self.holder, self.holder)
        leased, _ = await asyncio.gather(
            lease.then(self._follow, lease).apply(), claim.then(self._resume, claim).apply()
        )
        if time.perf_counter() - began > _BRISK_SECONDS:
            self._batch = max(1, self._batch // 2)
        elif len(leased) == self._batch:
            self._batch = min(MAX_BATCH, self._batch + 1 + self._batch // 4)
        else:
            self._batch = max(1, self._batch - 1 - self._batch // 4)
        if leased:
            self._leased_at = began
        self._left_some = len(leased) == wanted
        if not wanted:
            self._trickle_due.set()
        elif self._left_some:
            self._inbox_changed.set()

    async def _trickle(self) -> None:
        await asyncio.sleep(_TRICKLE_SECONDS)
        self._inbox_changed.set()

    async def claim_outbox(self) -> None:
        if self._accounts and not self.runtime.halted:
            known = list(self.runtime.accounts)
            claim = self._store.commit().add(_CLAIM_OUTBOX, self.holder, self._accounts, known)
            await claim.then(lambda: self.runtime.outbox.resume(claim.rows)).apply()

    def _follow(self, lease: Commit) -> None:
        """What this node adds must sort after what the last holder did, whatever their clocks say."""
        if lease.rows:
            self._store.ids.follow(lease.rows[0][1])

    def _resume(self, claim: Commit) -> None:
        for _, _, session_key, *_, updated_at in claim.rows:
            self.runtime.sessions.revalidate(session_key, updated_at or 0)
        self.runtime.sessions.resume(row[:-1] for row in claim.rows)

    async def _release_sessions(self) -> None:
        await asyncio.sleep(_POLL_SECONDS)
        resting, busy = self._resting, self.runtime.sessions.busy
        # A session whose `agent_end` still runs must not begin its next turn elsewhere.
        self._resting = {key: each for key, each in resting.items() if each.is_working and key not in busy}
        if self._resting:
            self._release_due.set()
        if keys := [key for key, each in resting.items() if not each.is_working]:
            await self._store.write(_RELEASE, keys, self.holder)

    def _renew(self) -> asyncio.Future[list[Row]]:
        return self._store.write(_DROP_OLD_COUNTS, _minute() - 1)  # any write renews the lease

    async def _look_around(self) -> None:
        """Free what expired nodes held, and take the accounts that nobody has."""
        store, runtime = self._store, self.runtime
        others = [row for row in await store.query(_NODES) if row[0] != self.holder]
        self.nodes = len(others) + 1
        forgets = {id: count for id, _, count in others if count}
        if forgets != self._forgets:
            self._forgets = forgets
            runtime.setup.enrichers.forget_all()
        # After an outage every lease has run out. The others get the time to come back too.
        if time.monotonic() - store.reconnected_at > store.lease_seconds:
            for id in (id for id, expired, _ in others if expired):
                await store.query(DISCONNECT_EXPIRED)
                removal = store.commit().add(_REMOVE_EXPIRED, id)
                if (await asyncio.gather(removal.apply(), self._free(store.commit(), id)))[0]:
                    log.warning("Node %s has not renewed its lease, so its work is taken over.", id)
        if wanted := [id for id in runtime.accounts if id not in self._accounts]:
            lease = store.commit().add(_LEASE_ACCOUNTS, self.holder, wanted)
            for account_id, _ in await lease.then(self._follow, lease).apply():
                log.info("%s: this node now receives and sends for it.", account_id)
                self._accounts = [*self._accounts, account_id]
                runtime.accounts[account_id].start()
                self._outbox_changed.set()

    def _free(self, commit: Commit, node: str) -> asyncio.Future[list[Row]]:
        for sql in _FREE:
            commit.add(sql, node)
        for topic in ("nodes", "inbox", "outbox"):
            self._store.announce(commit, topic)
        return commit.apply()

    async def _count(self) -> None:
        before = self._backlogs.copy()
        limit = self.runtime.setup.config.limits.chat_outbox
        counts, full = await asyncio.gather(self._store.query(_BACKLOGS), self._store.query(_FULL_CHATS, limit))
        self._backlogs = Counter(dict(counts)) + (self._backlogs - before)  # what was put meanwhile stays counted
        self._full_chats = set(full)
        self.runtime.progressed()

    async def _keep_counting(self) -> None:
        await self._count()
        if self._full_chats or not all(map(self.has_room, self._backlogs)):
            await asyncio.sleep(_POLL_SECONDS * 2)
            self._count_due.set()


def _minute() -> int:
    return int(time.time() // 60)

"""Which process handles what. Alone on its store, a gateway takes every account and every row."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

from chatspan.core.base.tasks import on_each
from chatspan.core.inbound import item as work
from chatspan.core.outbound import outbox
from chatspan.sdk import Address

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.inbound.session import Session

_CLAIM = "UPDATE {table} SET holder = ?, claims = claims + 1 WHERE {unclaimed} RETURNING {columns}"
_UNCLAIMED = "state <> 'done' AND state = 'open' AND holder <> ?"  # the first test picks the partial index
_LATEST_IDS = "SELECT (SELECT max(id) FROM inbox), (SELECT max(id) FROM outbox)"
_FORGIVE = "UPDATE inbox SET attempt = 1 WHERE state <> 'done' AND state = 'open' AND holder = ? AND attempt > 1"


class Placement:
    takes_all_sessions = True
    """A new inbox row goes straight to this process's session, rather than by way of the store."""
    nodes = 1

    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.holder = secrets.token_hex(4)
        """Marks the rows that this process has in memory."""

    def open(self) -> None:
        """The store has just been opened."""

    async def close(self) -> None:
        """Nothing more will be sent or written."""

    async def start(self) -> None:
        """Pick up what is unfinished, then begin to receive."""
        runtime = self.runtime
        # A wrong clock may have left ids that lie ahead. New rows must still sort after those.
        for id in (await runtime.store.query(_LATEST_IDS))[0]:
            runtime.store.ids.follow(id or 0)
        for topic, claim in (("outbox", self.claim_outbox), ("inbox", self.claim_inbox)):
            change = runtime.store.watch(topic)
            await claim()
            runtime.receivers.spawn(on_each(change, claim))
        for account in runtime.accounts.values():
            account.start()

    async def accounts_changed(self, removed: Sequence["Account"], added: Sequence["Account"]) -> None:
        """After a reload; `runtime.accounts` is up to date. An account that must reconnect is in both lists."""
        if ending := [account.task for account in removed if account.task and account.task.cancel()]:
            await asyncio.wait(ending, timeout=5)
        for account in added:
            account.start()

    async def stop(self) -> None:
        """An orderly stop shows that no unfinished message killed the process."""
        if not self.runtime.store.problem:
            await asyncio.wait([self.runtime.store.write(_FORGIVE, self.holder)], timeout=1)

    def sends_for(self, account_id: str) -> bool:
        """This process runs the account's outbox."""
        return True

    async def confirm(self) -> None:
        """Return once this process may still act for what it holds. It is awaited before every send."""

    def has_room(self, account_id: str) -> bool:
        """Each account has `limits.open_events` to itself, so that one that is stuck stops no other."""
        return self.backlog(account_id) < self.runtime.setup.config.limits.open_events

    def backlog(self, account_id: str = "") -> int:
        """An account's unfinished inbox and outbox rows. Without an account, the gateway's own tasks."""
        return self.runtime.sessions.open_by_account[account_id] + self.runtime.outbox.open_by_account[account_id]

    def left_in_store(self, account_id: str, rows: int) -> None:
        """New inbox rows are on their way to the store, for any process to take."""

    def is_full_elsewhere(self, to: Address) -> bool:
        """Another process has `limits.chat_outbox` replies waiting for this chat."""
        return False

    async def has_undelivered(self, to: Address) -> bool:
        return self.runtime.outbox.is_busy(to)

    async def others_have_settled(self) -> bool:
        return True

    async def count_message(self, sender_key: str, written_at: float) -> int:
        """Count one more of a sender's messages, and say how many they wrote in the same minute."""
        return self.runtime.sender_limits.count(sender_key, written_at)

    def enrichment_forgotten(self) -> None:
        """A plugin has dropped cached fields here."""

    def session_rests(self, session: "Session") -> None:
        """The session has no unfinished row in memory."""

    async def claim_inbox(self) -> None:
        await self._claim("inbox", work.CLAIMED_COLUMNS)

    async def claim_outbox(self) -> None:
        await self._claim("outbox", outbox.CLAIMED_COLUMNS)

    async def _claim(self, table: str, columns: str) -> None:
        store = self.runtime.store
        if await store.query(f"SELECT 1 FROM {table} WHERE {_UNCLAIMED} LIMIT 1", self.holder):
            commit = store.commit().add(
                _CLAIM.format(table=table, unclaimed=_UNCLAIMED, columns=columns), self.holder, self.holder
            )
            resume = self.runtime.sessions.resume if table == "inbox" else self.runtime.outbox.resume
            await commit.then(lambda: resume(commit.rows)).apply()


def placement_for(runtime: "Runtime") -> Placement:
    if not (runtime.store.shared and runtime.store.serving):
        return Placement(runtime)
    from .cluster import Cluster

    return Cluster(runtime)

"""A gateway that is alone on its store. It takes every account and every row."""

import asyncio
from collections.abc import Sequence

from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.base.tasks import Tasks, on_each
from chatspan.core.inbound.receivers import Receivers
from chatspan.core.inbound.sessions import Sessions
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.store import Commit, Store
from chatspan.core.store import inbox as inbox_table
from chatspan.core.store import outbox as outbox_table


class Placement:
    """The rows that it stores go straight to their session or lane, and need no claim.

    It claims those that have another holder, or none: what an earlier run left unfinished, tasks, and what a command
    has added or retried. The store's lock makes sure that no other holder is still alive.

    The gateway calls `open`, `start`, `stop` and `close` in that order.
    """

    def __init__(
        self,
        store: Store,
        accounts: Accounts,
        sessions: Sessions,
        outbox: Outbox,
        receivers: Receivers,
        receiving: Tasks,
        holder: str,
    ) -> None:
        self._store = store
        self._accounts = accounts
        self._sessions = sessions
        self._outbox = outbox
        self._receivers = receivers
        self._receiving = receiving
        self.holder = holder
        """Marks the rows that this process has in memory. It is new at every start."""

    def open(self) -> None:
        """The store has just been opened."""

    async def start(self) -> None:
        """Pick up what is unfinished, then begin to receive."""
        store = self._store
        # A wrong clock may have left ids that lie ahead. New rows must still sort after those.
        for id in await asyncio.gather(inbox_table.latest_id(store), outbox_table.latest_id(store)):
            store.ids.follow(id)
        # The outbox comes first, so that a resumed turn's reply queues behind those that were already waiting.
        for topic, claim in ((outbox_table.TOPIC, self.claim_outbox), (inbox_table.TOPIC, self.claim_inbox)):
            changed = store.watch(topic)
            await claim()
            self._receiving.spawn(on_each(changed, claim))
        for account in self._accounts.values():
            self._receivers.start(account)

    async def stop(self) -> None:
        """The stop was orderly, which shows that no unfinished message has killed the process."""
        if not self._store.problem:
            await asyncio.wait([inbox_table.reset_attempts(self._store, self.holder)], timeout=1)

    async def close(self) -> None:
        """Nothing more will be sent or written."""

    async def accounts_changed(self, removed: Sequence[Account], added: Sequence[Account]) -> None:
        """After a reload, which has already updated `accounts`. An account that must reconnect is in both lists."""
        await self._receivers.stop(removed)
        for account in added:
            self._receivers.start(account)

    async def claim_inbox(self) -> None:
        if await inbox_table.has_unclaimed(self._store, self.holder):
            claim = inbox_table.claim_all(self._store.commit(), self.holder)
            await claim.then(lambda: self._sessions.resume(map(inbox_table.ClaimedRow._make, claim.rows))).apply()

    async def claim_outbox(self) -> None:
        if await outbox_table.has_unclaimed(self._store, self.holder):
            await self._apply_outbox_claim(outbox_table.claim_all(self._store.commit(), self.holder))

    async def _apply_outbox_claim(self, claim: Commit) -> None:
        await claim.then(lambda: self._outbox.resume(map(outbox_table.ClaimedRow._make, claim.rows))).apply()

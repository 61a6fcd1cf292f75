"""One of several nodes on PostgreSQL. The package's docstring explains claims, leases and fencing."""

import asyncio
import logging
import time
from collections.abc import Sequence

from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.base.current import Current
from chatspan.core.base.progress import Shutdown
from chatspan.core.base.tasks import Tasks, on_each
from chatspan.core.config import Config
from chatspan.core.inbound.receivers import Receivers
from chatspan.core.inbound.sessions import Sessions
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.plugins.scope import Scopes
from chatspan.core.store import outbox as outbox_table
from chatspan.core.store.postgres import DISCONNECT_EXPIRED, PostgresStore

from . import leases
from .backlog import SharedBacklog
from .lease import NodeLease
from .placement import Placement
from .session_leases import SessionLeases

log = logging.getLogger("chatspan")

BEATS_PER_LEASE = 5
_RECOUNT_SECONDS = 0.1


class Cluster(Placement):
    """Keeps this node alive, takes over from those that are not, and leases accounts. There is no leader."""

    _store: PostgresStore

    def __init__(
        self,
        store: PostgresStore,
        accounts: Accounts,
        sessions: Sessions,
        outbox: Outbox,
        receivers: Receivers,
        receiving: Tasks,
        *,
        config: Current[Config],
        scopes: Scopes,
        shutdown: Shutdown,
        housekeeping: Tasks,
        lease: NodeLease,
        backlog: SharedBacklog,
    ) -> None:
        super().__init__(store, accounts, sessions, outbox, receivers, receiving, store.node)
        self._plugins = scopes.plugins
        self._shutdown = shutdown
        self._housekeeping = housekeeping
        self._lease = lease
        self._backlog = backlog
        self._session_leases = SessionLeases(store, self.holder, accounts, sessions, config)
        self._leased_accounts: set[str] = set()
        self._forgets: dict[str, int] = {}
        self._outbox_changed = store.watch(outbox_table.TOPIC)
        outbox.full_elsewhere = backlog.full_chats
        scopes.on_enrichment_forgotten.append(lambda: leases.count_forget(store, self.holder))

    def open(self) -> None:
        # The rest of the start, such as the plugins' own, may take longer than a lease.
        self._housekeeping.spawn(self._keep_lease())

    async def start(self) -> None:
        nodes_changed = self._store.watch(leases.TOPIC)
        log.info("This is node %s on %s.", self.holder, self._store.place)
        await self._check_nodes()
        await self._backlog.recount()
        self._session_leases.claim_due.set()
        # These bring in new work, so they end as soon as a stop begins.
        self._receiving.spawn(on_each(self._session_leases.claim_due, self.claim_inbox))
        self._receiving.spawn(self._session_leases.keep_claiming_when_full())
        self._receiving.spawn(on_each(nodes_changed, self._check_nodes))
        # These go on during a stop, since the last turns' replies also come by way of the store.
        self._housekeeping.spawn(on_each(self._outbox_changed, self.claim_outbox))
        self._housekeeping.spawn(self._session_leases.keep_releasing())
        self._housekeeping.spawn(on_each(self._backlog.recount_due, self._recount))

    async def close(self) -> None:
        """Hand everything over now, rather than when the lease runs out."""
        if not self._store.problem:
            commit = leases.remove_node(self._store, self.holder)
            await asyncio.wait([leases.release_all(self._store, commit, self.holder).apply()], timeout=1)

    async def accounts_changed(self, removed: Sequence[Account], added: Sequence[Account]) -> None:
        """Only leased accounts start here. The release wakes `_check_nodes`, which tries to lease the new ones."""
        await super().accounts_changed(removed, [account for account in added if account.id in self._leased_accounts])
        gone = [id for id in self._leased_accounts if id not in self._accounts]
        self._leased_accounts.difference_update(gone)
        await leases.release_accounts(self._store, self.holder, gone)

    async def claim_inbox(self) -> None:
        await self._session_leases.claim()

    async def claim_outbox(self) -> None:
        if self._leased_accounts and not self._shutdown.halted:
            leased = list(self._leased_accounts)
            claim = outbox_table.claim_leased(self._store.commit(), self.holder, leased, list(self._accounts))
            await self._apply_outbox_claim(claim)

    async def _keep_lease(self) -> None:
        """The heartbeat. It also makes every watcher look again, in case a notification was lost."""
        while True:
            await asyncio.gather(self._lease.renew(), asyncio.sleep(self._store.lease_seconds / BEATS_PER_LEASE))
            self._store.wake()
            self._backlog.recount_due.set()

    async def _check_nodes(self) -> None:
        """Free what expired nodes held, and take the accounts that nobody has."""
        others = [node for node in await leases.all_nodes(self._store) if node.id != self.holder]
        self._lease.nodes = len(others) + 1
        forgets = {node.id: node.forgets for node in others if node.forgets}
        if forgets != self._forgets:  # the count does not say what was dropped, so all of it goes
            self._forgets = forgets
            self._plugins.value.enrichers.forget_all()
        # After an outage of the database every lease has run out. The others get the time to come back too.
        if time.monotonic() - self._store.reconnected_at > self._store.lease_seconds:
            for node in others:
                if node.expired:
                    await self._take_over_from(node.id)
        await self._lease_free_accounts()

    async def _take_over_from(self, node: str) -> None:
        store = self._store
        await store.query(DISCONNECT_EXPIRED)  # one that froze within a transaction still has its row locked
        # Both are queued before either is awaited, so they share a transaction. If the node has renewed its lease
        # meanwhile, it is not removed, and then nothing is released either.
        removal = leases.remove_if_expired(store, node).apply()
        release = leases.release_all(store, store.commit(), node).apply()
        removed, _ = await asyncio.gather(removal, release)
        if removed:
            log.warning("Node %s has not renewed its lease, so its work is taken over.", node)

    async def _lease_free_accounts(self) -> None:
        wanted = [id for id in self._accounts if id not in self._leased_accounts]
        if not wanted:
            return
        for account_id in await leases.take_accounts(self._store, self.holder, wanted):
            log.info("%s: this node now receives and sends for it.", account_id)
            self._leased_accounts.add(account_id)
            self._receivers.start(self._accounts[account_id])
            self._outbox_changed.set()

    async def _recount(self) -> None:
        """While anything is full, someone is waiting for room, so it is counted more often than at each heartbeat."""
        await self._backlog.recount()
        if self._backlog.is_any_full():
            await asyncio.sleep(_RECOUNT_SECONDS)
            self._backlog.recount_due.set()

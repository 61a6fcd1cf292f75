"""A node's own lease: keeping it, and holding sends back when it may have run out."""

import asyncio

from chatspan.core.accounts.lease import Lease
from chatspan.core.store import Row
from chatspan.core.store.postgres import PostgresStore

from .counter import delete_old_counts


class NodeLease(Lease):
    """`nodes` is kept up to date by the `Cluster`."""

    def __init__(self, store: PostgresStore) -> None:
        self._store = store

    async def confirm(self) -> None:
        # The other half of the lease is the margin for the send itself. A fenced node never gets past `renew`.
        while self._store.lease_age() > self._store.lease_seconds / 2:
            await self.renew()

    def renew(self) -> asyncio.Future[list[Row]]:
        """Any write renews the lease, so this makes one that is needed now and then anyway."""
        return delete_old_counts(self._store)

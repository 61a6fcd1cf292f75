"""The state of one outbox row while this process is sending it."""

import asyncio
from contextlib import suppress

from chatspan.core.base import clock
from chatspan.core.base.trace import Trace
from chatspan.core.store import Row, Store
from chatspan.core.store import outbox as outbox_table
from chatspan.core.store.outbox import Dropped

from .item import OutboxItem, encode_item

SEND_SECONDS = 120
"""How long one call to a platform may take."""


class SendJob:
    """What is known of a reply's progress, and the writes that let another process go on from there.

    A part's *receipt* is the message id that the platform gave it. Parts are sent in order, so the number of
    receipts is also the index of the next part.

    That part is *in doubt* if a try may have arrived although no receipt came back: after a timeout, for example, or
    because the row's last holder died. The adapter is then told since when, so that it can look for the message
    before it sends a second one.
    """

    def __init__(self, store: Store, id: int, item: OutboxItem, drops_seen: int) -> None:
        self._store = store
        self.id = id
        self.item = item
        self.trace = Trace(id, item.ctx.trace_id)
        self.waiting_since = item.stored_at
        """`limits.max_age_hours` counts from here. An operator's retry starts it over."""
        self.receipts: list[str] = []
        self.has_saved_receipts = False
        """The receipts table may have a row for it, which the end must delete."""
        self.doubt_since: float | None = None
        self.before_fallback: OutboxItem | None = None
        """The item as it was before the present part lost any of its files or buttons."""
        self.dropped: Dropped | None = None
        self.drops_seen = drops_seen
        """What `Drops.announcements` was when the row was last known to be wanted."""
        self._woken: asyncio.Event | None = None

    def resume(self, receipts: list[str], retried_at: float | None, *, in_doubt: bool) -> None:
        """Go on from where the row's last holder, or its last try, left off."""
        self.receipts = receipts
        self.has_saved_receipts = bool(receipts)
        self.waiting_since = retried_at or self.item.stored_at
        if in_doubt:
            self.doubt_since = min(self.item.stored_at, clock.earliest())

    def release(self) -> None:
        """The gateway is stopping. Unless a send is in doubt, spare the next holder from supposing that one is."""
        if self.doubt_since is None:
            outbox_table.mark_untouched(self._store, self.id)

    @property
    def is_sent(self) -> bool:
        return len(self.receipts) >= len(self.item.parts)

    def drop(self, reason: Dropped) -> None:
        """Send no further part. One that is on its way is not cut short, so that its receipt is known."""
        if self.dropped is not Dropped.DELETED:
            self.dropped = reason
        if self._woken:
            self._woken.set()

    async def sleep(self, seconds: float) -> None:
        """Wait this long, or until the job is dropped."""
        if self.dropped:
            return
        self._woken = asyncio.Event()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._woken.wait()

    def save_item(self, item: OutboxItem) -> asyncio.Future[list[Row]]:
        self.item = item
        return outbox_table.rewrite(self._store.commit(), self.id, encode_item(item)).apply()

    def save_receipts(self) -> asyncio.Future[list[Row]]:
        self.has_saved_receipts = True
        return outbox_table.save_receipts(self._store, self.id, self.receipts)

    def save_error(self, error: str) -> asyncio.Future[list[Row]]:
        """For `chatspan why`, while the row is still open."""
        return outbox_table.note_error(self._store, self.id, error, self.trace.steps)

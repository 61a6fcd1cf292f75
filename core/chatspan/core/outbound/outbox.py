"""The outbox: a reply is stored, and only then sent."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable

import msgspec

from chatspan.core.accounts.account import Accounts
from chatspan.core.base import clock
from chatspan.core.base.current import Current
from chatspan.core.base.progress import Progress
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import Tasks
from chatspan.core.config import Config
from chatspan.core.plugins.scope import Scope, Scopes
from chatspan.core.store import Commit, Store
from chatspan.core.store import outbox as outbox_table
from chatspan.core.store.outbox import ClaimedRow, Dropped
from chatspan.sdk import Address

from .dropping import Drops, is_reply_to
from .ending import Delivered, Endings
from .history_notes import HistoryNotes
from .item import UNREADABLE, OutboxItem, decode_item, encode_item
from .lanes import Lanes
from .part_sender import PartSender
from .retries import Retrier
from .send_job import SendJob

__all__ = ["Delivered", "Outbox"]

log = logging.getLogger("chatspan")

_STOPS_KEPT = 1000


class Outbox:
    """A row gets into a lane in one of two ways.

    With a `holder`, this process is the store's only gateway. It stores a new row as its own, and the row enters its
    lane when the commit is made. With '' the row is left in the store, and comes through `resume` in whichever
    process claims it. Several nodes always go that way, or a reply could overtake one that another node stored.
    """

    dispatch_held_back: Callable[[Scope, OutboxItem, Commit], Awaitable[None]]
    """Takes an item's `pending_hooks` through the hooks, into this commit. The `Dispatcher` assigns it."""

    def __init__(
        self,
        store: Store,
        accounts: Accounts,
        config: Current[Config],
        scopes: Scopes,
        secrets: Secrets,
        notes: HistoryNotes,
        progress: Progress,
        holder: str,
    ) -> None:
        self._store = store
        self._config = config
        self._scopes = scopes
        self._secrets = secrets
        self._progress = progress
        self._holder = holder
        self.tasks = Tasks()
        self.on_delivered: list[Callable[[Delivered], object]] = []
        self.full_elsewhere: set[tuple[str, str]] = set()
        """With several nodes, the account and chat of each that has `limits.chat_outbox` replies in the store."""
        self.stop_count = 0
        """How often `stop` was called; see `is_stopped_since`."""
        self._latest_stops: deque[tuple[int, Address, str | None]] = deque(maxlen=_STOPS_KEPT)
        self._drops = Drops(store)
        sender = PartSender(store, Retrier(accounts, config, secrets, self._drops))
        endings = Endings(store, scopes, notes, self.on_delivered)
        self._lanes = Lanes(accounts, secrets, progress, self.tasks, sender, endings, self._dispatch_again)
        self.open_by_account = self._lanes.open_by_account

    @property
    def open(self) -> int:
        """How many deliveries in this process have not ended."""
        return self._lanes.open

    def add(self, commit: Commit, item: OutboxItem, key: str | None) -> int:
        """Store the item with this commit, and then send it. A repeated `key` adds nothing."""
        id = self._store.ids.next()
        item = item.replace(stored_at=clock.stamp())
        if item.has_files:
            item = _store_files_apart(commit, id, item)
        outbox_table.add(commit, id, item.to, key, self._holder, encode_item(item), item.stored_at)
        if self._holder:
            commit.then(self._send_stored, commit, id, item)
        else:
            self._store.announce(commit, outbox_table.TOPIC)
        return id

    def add_dead(self, commit: Commit, item: OutboxItem, why: str, key: str | None) -> int:
        id = self._store.ids.next()
        log.error("A reply to %s:%s is a dead letter (%s): %s", item.to.account_id, item.to.chat_id, id, why)
        outbox_table.add_dead(commit, id, item.to, key, encode_item(item), clock.stamp(), why)
        return id

    def resume(self, rows: Iterable[ClaimedRow]) -> None:
        """Send rows that this process has claimed: another one stored them, or left them unfinished."""
        for row in sorted(rows):
            self._store.ids.follow(row.id)
            try:
                item = decode_item(row.body).replace(stored_at=row.stored_at or clock.stamp())
                receipts = msgspec.json.decode(row.receipts or b"[]", type=list[str])
            except UNREADABLE as problem:
                why = f"its stored form cannot be read: {self._secrets.describe(problem)}"
                log.error("A reply is a dead letter (%s): %s", row.id, why)
                outbox_table.mark_unreadable(self._store, row.id, why)
                continue
            # A second claim means that an earlier holder died or stopped with the row. It sent one reply at a time,
            # so only the first in the lane that has parts left can have been on its way.
            lane = self._lanes.jobs_for(item.to)
            in_doubt = row.claims > 1 and (not lane or lane[-1].is_sent)
            job = SendJob(self._store, row.id, item, self._drops.announcements())
            job.resume(receipts, row.retried_at, in_doubt=in_doubt)
            if row.error == Dropped.STOPPED:
                job.drop(Dropped.STOPPED)
            self._lanes.add(job)

    async def stop(self, at: Address, sender_id: str | None) -> bool:
        """Drop what is unsent of one sender's replies in this chat or thread, or anyone's. Says if there was any."""
        self.stop_count += 1
        self._latest_stops.append((self.stop_count, at, sender_id))
        # Those in memory are told first, since a part or two could leave while the store answers.
        here = [job for job in self._lanes.jobs_for(at) if is_reply_to(job.item, sender_id)]
        for job in here:
            job.drop(Dropped.STOPPED)
        return bool(await self._drops.mark_stopped(at, sender_id) or here)

    def is_stopped_since(self, stop_count: int, item: OutboxItem) -> bool:
        """For a reply that was still in the hooks, where `stop` could not find it. `stop_count` is from before."""
        return any(
            number > stop_count and at == item.to and is_reply_to(item, sender_id)
            for number, at, sender_id in self._latest_stops
        )

    def abandon(self, ids: Collection[int]) -> None:
        """These rows have been erased with their session, so nothing more of them is sent."""
        erased = set(ids)
        for job in self._lanes:
            if job.id in erased:
                job.drop(Dropped.DELETED)

    async def has_undelivered(self, to: Address) -> bool:
        """Whether a reply for this chat is waiting or being sent, in any process."""
        if self._holder:
            return bool(self._lanes.jobs_for(to))
        return await outbox_table.has_waiting(self._store, to)

    def is_full(self, to: Address) -> bool:
        lane = self._lanes.jobs_for(to)
        if lane and lane[0].item.pending_hooks:
            return False  # it is being dispatched again, and would wait for itself
        return len(lane) >= self._config.value.limits.chat_outbox or (to.account_id, to.chat_id) in self.full_elsewhere

    async def wait_for_room(self, to: Address) -> None:
        await self._progress.until(lambda: not self.is_full(to))

    def _send_stored(self, commit: Commit, id: int, item: OutboxItem) -> None:
        if id not in commit.skipped:
            self._lanes.add(SendJob(self._store, id, item, self._drops.announcements()))

    async def _dispatch_again(self, job: SendJob) -> None:
        """A retried dead letter that has hooks left to pass. Its row ends in the commit that stores what passes."""
        await self._drops.raise_if_dropped(job)
        commit = self._store.commit()
        await self.dispatch_held_back(self._scopes.new(job.trace), job.item, commit)
        await outbox_table.mark_done(commit, job.id, [], job.trace.steps).apply()


def _store_files_apart(commit: Commit, id: int, item: OutboxItem) -> OutboxItem:
    """A waiting item must not keep megabytes in memory. `PartSender` reads each file when its turn comes."""
    files = (file for part in item.parts for file in part.files)
    for ordinal, file in enumerate(files):
        if file.data:
            outbox_table.add_file(commit, id, ordinal, file.data)
    parts = (part.replace(files=tuple(file.replace(data=None) for file in part.files)) for part in item.parts)
    return item.replace(parts=tuple(parts))

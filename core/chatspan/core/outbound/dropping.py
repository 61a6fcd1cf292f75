"""Replies that must not go on: those that `/stop` has dropped, and those whose session was deleted.

The news travels through the store, since another process may hold the reply. Whoever drops a reply marks its row
and announces `ERASED_TOPIC`. A job reads its row again before its next send, but only after such an announcement.
"""

from chatspan.core.store import Store
from chatspan.core.store import outbox as outbox_table
from chatspan.core.store.outbox import Dropped
from chatspan.sdk import Address

from .item import UNREADABLE, OutboxItem, decode_item
from .send_job import SendJob

ERASED_TOPIC = "erased"

REASONS = {Dropped.STOPPED: "stopped by /stop", Dropped.DELETED: "its session was deleted"}
"""What plugins and traces are told."""


class ReplyDropped(Exception):
    """The rest of the reply is not wanted. `SendJob.dropped` says why."""


class Drops:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._announced = store.watch(ERASED_TOPIC)
        self._announcements = 0

    def announcements(self) -> int:
        """A number that changes whenever a reply may have been dropped."""
        if self._announced.is_set():
            self._announced.clear()
            self._announcements += 1
        return self._announcements

    def may_affect(self, job: SendJob) -> bool:
        """Whether `raise_if_dropped` has anything to do. It seldom has, and this test is much cheaper."""
        return job.dropped is not None or job.drops_seen != self.announcements()

    async def raise_if_dropped(self, job: SendJob) -> None:
        if job.dropped is None and self.may_affect(job):
            job.drops_seen = self.announcements()
            if reason := await outbox_table.why_dropped(self._store, job.id):
                job.drop(reason)
        if job.dropped:
            raise ReplyDropped

    async def mark_stopped(self, at: Address, sender_id: str | None) -> list[int]:
        """Mark one sender's unsent replies in this chat or thread, or anyone's, and give their ids."""
        ids = []
        for id, body in await outbox_table.waiting_for(self._store, at):
            try:
                item = decode_item(body)
            except UNREADABLE:
                continue
            if item.to == at and is_reply_to(item, sender_id):
                ids.append(id)
        if ids:
            commit = self._store.commit()
            for id in ids:
                outbox_table.ask_to_stop(commit, id)
            self._store.announce(commit, ERASED_TOPIC)
            await commit.apply()
        return ids


def is_reply_to(item: OutboxItem, sender_id: str | None) -> bool:
    """Whether a `/stop` covers the item: this sender's, or with `None` one that stops everybody's replies.

    Reminders, notices and a command's short answer, such as that to an earlier `/stop`, are never stopped.
    """
    person = item.ctx.on_behalf_of
    if person is None or item.origin in ("notice", "cron", "heartbeat"):
        return False
    return sender_id in (None, person.id) and (item.origin != "command" or len(item.parts) > 1)

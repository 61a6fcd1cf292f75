"""Replies that must not go on: those that `/stop` has dropped, and those whose session was deleted.

The store carries the word, since the reply may be in another process's hands. Whoever drops a reply marks its row
and announces the topic. A delivery reads its row again before its next send, but only after such an announcement.
"""

from chatspan.core.store import Store
from chatspan.sdk import Address

from .item import UNREADABLE, OutboxItem, decode_item

STOPPED = "stopped by /stop"
DELETED = "its session was deleted"
STOP_MARK = f"dropped: {STOPPED}"
"""In `error`. The row stays open until its holder has ended it, since only that one knows what has arrived."""

_TOPIC = "erased"
_WAITING = "SELECT id, body FROM outbox WHERE state <> 'done' AND state = 'open' AND account_id = ? AND chat_id = ?"
_MARK = "UPDATE outbox SET error = ? WHERE id = ? AND state = 'open'"
_STATE = "SELECT state, error FROM outbox WHERE id = ?"


class Drops:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._announced = store.watch(_TOPIC)
        self._announcements = 0

    def announcements(self) -> int:
        """A number that changes whenever a reply may have been dropped."""
        if self._announced.is_set():
            self._announced.clear()
            self._announcements += 1
        return self._announcements

    async def reason_for(self, id: int) -> str | None:
        for state, error in await self._store.query(_STATE, id):
            if error == STOP_MARK:
                return STOPPED
            if state == "done":
                return DELETED
        return None

    async def mark_stopped(self, at: Address, sender_id: str | None) -> list[int]:
        """Mark one sender's unsent replies in this chat or thread, or anyone's, and give their ids."""
        ids = []
        for id, body in await self._store.query(_WAITING, at.account_id, at.chat_id):
            try:
                parcel = decode_item(body)
            except UNREADABLE:
                continue
            if parcel.to == at and is_reply_to(parcel, sender_id):
                ids.append(id)
        if ids:
            commit = self._store.commit()
            for id in ids:
                commit.add(_MARK, STOP_MARK, id)
            self._store.announce(commit, _TOPIC)
            await commit.apply()
        return ids


def is_reply_to(parcel: OutboxItem, sender_id: str | None) -> bool:
    """Reminders, notices and a command's short answer, such as that to an earlier `/stop`, are not stopped."""
    person = parcel.ctx.on_behalf_of
    if person is None or parcel.origin in ("notice", "cron", "heartbeat"):
        return False
    return sender_id in (None, person.id) and (parcel.origin != "command" or len(parcel.parts) > 1)

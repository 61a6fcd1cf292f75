"""Counting a sender's messages across all nodes, for `messages_per_minute`."""

import asyncio
import time

from chatspan.core.store import Row
from chatspan.core.store.postgres import PostgresStore

# Each node counts in a row of its own, so that a busy sender makes no node wait for another. `sender_key` ends with
# the minute in which the messages were written. `minute` is that of the counting, and says when the row may go.
_COUNT = """INSERT INTO message_counts AS own (minute, sender_key, holder, messages) VALUES (?, ?, ?, 1)
    ON CONFLICT (minute, sender_key, holder) DO UPDATE SET messages = own.messages + 1
    RETURNING messages + (SELECT coalesce(sum(messages), 0) FROM message_counts
        WHERE minute IN (own.minute - 1, own.minute) AND sender_key = own.sender_key
        AND (minute, holder) <> (own.minute, own.holder))"""
_DELETE_OLD = """DELETE FROM message_counts
    WHERE ctid = ANY(ARRAY(SELECT ctid FROM message_counts WHERE minute < ? FOR UPDATE SKIP LOCKED))"""


class SharedCounter:
    def __init__(self, store: PostgresStore) -> None:
        self._store = store

    async def count(self, sender_key: str, written_at: float) -> int:
        """Count one more of a sender's messages, and say how many they wrote in the same minute."""
        key = f"{sender_key}:{written_at // 60:.0f}"
        rows = await self._store.write(_COUNT, _minute(), key, self._store.node)
        return int(rows[0][0])


def delete_old_counts(store: PostgresStore) -> asyncio.Future[list[Row]]:
    return store.write(_DELETE_OLD, _minute() - 1)


def _minute() -> int:
    return int(time.time() // 60)

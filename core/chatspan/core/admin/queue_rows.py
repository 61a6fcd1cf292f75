"""Listing the unfinished rows of any table that is a queue, and retrying or dropping its dead letters."""

from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

from chatspan.core.base import clock
from chatspan.core.store import Commit, Store
from chatspan.core.store.queues import UNFINISHED, QueueTable

_PAGE = 200
_DEAD = f"{UNFINISHED} AND state = 'dead'"
_STILL_DEAD = "id = ? AND state = 'dead'"


class UnfinishedRow(NamedTuple):
    id: int
    state: str
    stored_at: float | None
    place: str
    reason: str | None
    content: bytes | str | None = None
    """A listing leaves this out."""


async def newest(queue: QueueTable, store: Store, state: Literal["open", "dead"], limit: int) -> list[UnfinishedRow]:
    sql = f"""SELECT id, state, stored_at, {queue.place}, {queue.reason} FROM {queue.name}
        WHERE {UNFINISHED} AND state = '{state}' ORDER BY id DESC LIMIT ?"""
    return [UnfinishedRow(*row) for row in await store.query(sql, limit)]


async def find(queue: QueueTable, store: Store, id: int) -> UnfinishedRow | None:
    sql = f"""SELECT id, state, stored_at, {queue.place}, {queue.reason}, {queue.content} FROM {queue.name}
        WHERE id = ? AND {UNFINISHED}"""
    rows = await store.query(sql, id)
    return UnfinishedRow(*rows[0]) if rows else None


async def dead_ids(queue: QueueTable, store: Store) -> AsyncIterator[list[int]]:
    """In pages, oldest first. Rows newer than the first page's reading are left out, so it ends."""
    ((last,),) = await store.query(f"SELECT max(id) FROM {queue.name} WHERE {_DEAD}")
    sql = f"SELECT id FROM {queue.name} WHERE {_DEAD} AND id > ? AND id <= ? ORDER BY id LIMIT {_PAGE}"
    after = 0
    while rows := await store.query(sql, after, last or 0):
        yield [id for (id,) in rows]
        after = rows[-1][0]


def retry(queue: QueueTable, commit: Commit, id: int) -> None:
    """Like `drop`, it changes nothing if someone else has retried or dropped the row meanwhile."""
    commit.add(f"UPDATE {queue.name} SET state = 'open', {queue.on_retry} WHERE {_STILL_DEAD}", clock.stamp(), id)


def drop(queue: QueueTable, commit: Commit, id: int) -> None:
    if queue.dependents:
        commit.add(f"DELETE FROM {queue.dependents} IN (SELECT id FROM {queue.name} WHERE {_STILL_DEAD})", id)
    commit.add(f"UPDATE {queue.name} SET state = 'done', {queue.on_drop} WHERE {_STILL_DEAD}", id)

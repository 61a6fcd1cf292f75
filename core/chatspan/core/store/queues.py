"""What an operator does alike with every table that is a queue: count it, list it, and retry or drop its dead letters.

Such a table has the columns `id`, `state` and `stored_at`, and a partial index of the rows that are not done.
The module that owns the table describes the rest in a `QueueTable`.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from chatspan.core.base import clock

from .database import Commit, Store

_PAGE = 200
_UNFINISHED = "state <> 'done'"
"""Every query starts with this test, even where a second implies it, because it picks the partial index."""
_DEAD = f"{_UNFINISHED} AND state = 'dead'"
_STILL_DEAD = "id = ? AND state = 'dead'"


class Depth(NamedTuple):
    waiting: int
    oldest_at: float | None
    """When the oldest of the waiting rows was stored."""
    dead: int


class UnfinishedRow(NamedTuple):
    id: int
    state: str
    stored_at: float | None
    place: str
    reason: str | None
    content: bytes | str | None = None
    """A listing leaves this out."""


@dataclass(frozen=True, kw_only=True)
class QueueTable:
    """The fields are pieces of SQL."""

    name: str
    """Also the topic that is announced when the table may have rows to take."""
    place: str
    """The session or chat that a row belongs to."""
    reason: str
    """Why a row has failed."""
    content: str
    on_retry: str
    """What a retry sets besides the state. Its one parameter is the time."""
    on_drop: str
    """What dropping sets besides the state. It must remove the content."""
    dependents: str | None = None
    """The rows of another table that are dropped with a row, as "TABLE WHERE COLUMN"."""

    async def depth(self, store: Store) -> Depth:
        depth = Depth(0, None, 0)
        sql = f"SELECT state, count(*), min(stored_at) FROM {self.name} WHERE {_UNFINISHED} GROUP BY state"
        for state, count, oldest_at in await store.query(sql):
            if state == "dead":
                depth = depth._replace(dead=count)
            else:
                depth = depth._replace(waiting=count, oldest_at=oldest_at)
        return depth

    async def newest(self, store: Store, state: Literal["open", "dead"], limit: int) -> list[UnfinishedRow]:
        sql = f"""SELECT id, state, stored_at, {self.place}, {self.reason} FROM {self.name}
            WHERE {_UNFINISHED} AND state = '{state}' ORDER BY id DESC LIMIT ?"""
        return [UnfinishedRow(*row) for row in await store.query(sql, limit)]

    async def find(self, store: Store, id: int) -> UnfinishedRow | None:
        sql = f"""SELECT id, state, stored_at, {self.place}, {self.reason}, {self.content} FROM {self.name}
            WHERE id = ? AND {_UNFINISHED}"""
        rows = await store.query(sql, id)
        return UnfinishedRow(*rows[0]) if rows else None

    async def dead_ids(self, store: Store) -> AsyncIterator[list[int]]:
        """In pages, oldest first. Rows newer than the first page's reading are left out, so it ends."""
        ((last,),) = await store.query(f"SELECT max(id) FROM {self.name} WHERE {_DEAD}")
        sql = f"SELECT id FROM {self.name} WHERE {_DEAD} AND id > ? AND id <= ? ORDER BY id LIMIT {_PAGE}"
        after = 0
        while rows := await store.query(sql, after, last or 0):
            yield [id for (id,) in rows]
            after = rows[-1][0]

    def retry(self, commit: Commit, id: int) -> None:
        """Like `drop`, it changes nothing if someone else has retried or dropped the row meanwhile."""
        commit.add(f"UPDATE {self.name} SET state = 'open', {self.on_retry} WHERE {_STILL_DEAD}", clock.stamp(), id)

    def drop(self, commit: Commit, id: int) -> None:
        if self.dependents:
            commit.add(f"DELETE FROM {self.dependents} IN (SELECT id FROM {self.name} WHERE {_STILL_DEAD})", id)
        commit.add(f"UPDATE {self.name} SET state = 'done', {self.on_drop} WHERE {_STILL_DEAD}", id)

"""What the tables that are queues have in common, so that they can be counted, listed and retried alike.

Such a table has the columns `id`, `state` and `stored_at`, and a partial index of the rows that are not done.
The module that owns the table describes the rest in a `QueueTable`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from .database import Store

UNFINISHED = "state <> 'done'"
"""Every query starts with this test, even where a second implies it, because it picks the partial index."""


class Depth(NamedTuple):
    waiting: int
    oldest_at: float | None
    """When the oldest of the waiting rows was stored."""
    dead: int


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
        sql = f"SELECT state, count(*), min(stored_at) FROM {self.name} WHERE {UNFINISHED} GROUP BY state"
        for state, count, oldest_at in await store.query(sql):
            if state == "dead":
                depth = depth._replace(dead=count)
            else:
                depth = depth._replace(waiting=count, oldest_at=oldest_at)
        return depth

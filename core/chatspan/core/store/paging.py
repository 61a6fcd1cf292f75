"""Going through a large table a little at a time, so that other users of the store's connection get their turn."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from .database import Store

BATCH_ROWS = 500
_PAUSE_SECONDS = 0.02


class Span(NamedTuple):
    """The first and last key of a batch of rows, for `BETWEEN ? AND ?`."""

    first: Any
    last: Any


async def spans(store: Store, table: str, key: str, below: Any = None) -> AsyncIterator[Span]:
    """Walk along the index on `key`, up to `below`. No statement reads more than a batch, however much is kept."""
    bounds = {} if below is None else {f"{key} < ?": below}
    while True:
        where = f"WHERE {' AND '.join(bounds)}" if bounds else ""
        sql = f"SELECT {key} FROM {table} {where} ORDER BY {key} LIMIT {BATCH_ROWS}"
        keys = await store.query(sql, *bounds.values())
        if keys:
            yield Span(keys[0][0], keys[-1][0])
        if len(keys) < BATCH_ROWS:
            return
        bounds[f"{key} > ?"] = keys[-1][0]
        await asyncio.sleep(_PAUSE_SECONDS)

"""What a turn has done so far, so that after a crash it goes on rather than doing it again."""

import asyncio
from typing import Any, TypeVar

import msgspec

from . import Batch, Commit, Store

T = TypeVar("T")

_LOAD = Batch("SELECT run_id, name, entry FROM journal WHERE run_id IN ({rows})")
_PUT = "INSERT INTO journal VALUES (?, ?, ?) ON CONFLICT (run_id, name) DO UPDATE SET entry = excluded.entry"
_CLEAR = Batch("DELETE FROM journal WHERE run_id IN ({rows})")


class Journal:
    __slots__ = ("_entries", "_store", "run_id")

    def __init__(self, store: Store, run_id: int) -> None:
        self._store, self.run_id = store, run_id
        self._entries: dict[str, bytes] = {}

    async def load(self) -> None:
        self._entries = {name: entry for _, name, entry in await self._store.query(_LOAD, self.run_id)}

    def get(self, name: str, kind: type[T]) -> T | None:
        entry = self._entries.get(name)
        return None if entry is None else msgspec.json.decode(entry, type=kind)

    def put(self, name: str, value: object) -> asyncio.Future[Any]:
        self._entries[name] = entry = msgspec.json.encode(value)
        return self._store.write(_PUT, self.run_id, name, entry)

    def clear(self, commit: Commit) -> None:
        if self._entries:
            commit.add(_CLEAR, self.run_id)

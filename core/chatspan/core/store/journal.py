"""What a turn has done so far, so that after a crash it goes on rather than doing it again."""

import asyncio
from typing import Any, TypeVar

import msgspec

from .batch import Batch
from .database import Commit, Store

T = TypeVar("T")

_LOAD = Batch("SELECT run_id, name, entry FROM journal WHERE run_id IN ({rows})")
_PUT = """INSERT INTO journal (run_id, name, entry) VALUES (?, ?, ?)
    ON CONFLICT (run_id, name) DO UPDATE SET entry = excluded.entry"""
_CLEAR = Batch("DELETE FROM journal WHERE run_id IN ({rows})")


class Journal:
    """One run's finished steps, such as tool calls, by name. Only a run that was recovered needs to `load` it."""

    __slots__ = ("_entries", "_store", "run_id")

    def __init__(self, store: Store, run_id: int) -> None:
        self._store = store
        self.run_id = run_id
        self._entries: dict[str, bytes] = {}

    async def load(self) -> None:
        self._entries = {name: entry for _, name, entry in await self._store.query(_LOAD, self.run_id)}

    def get(self, name: str, kind: type[T]) -> T | None:
        entry = self._entries.get(name)
        return None if entry is None else msgspec.json.decode(entry, type=kind)

    def put(self, name: str, value: object) -> asyncio.Future[Any]:
        """Queue the write at once. Await the result before any step that relies on its being stored."""
        entry = msgspec.json.encode(value)
        self._entries[name] = entry
        return self._store.write(_PUT, self.run_id, name, entry)

    def clear(self, commit: Commit) -> None:
        """Delete the entries with the commit that finishes the run."""
        if self._entries:
            commit.add(_CLEAR, self.run_id)

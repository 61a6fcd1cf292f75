"""What plugins keep per session: extensions, and text waiting for the next turn."""

from collections.abc import Mapping
from typing import Any

import msgspec
from pydantic import BaseModel

from chatspan.core.base import clock
from chatspan.core.store import Batch, Commit, Store
from chatspan.sdk import Injection, nearest
from chatspan.sdk._context import State

from .registry import Registry

MAX_EXTENSION_BYTES = 256 * 1024
MAX_INJECTION_CHARS = 32_000
MAX_WAITING_INJECTIONS = 64
MAX_BLOCKED_TURNS = 3

_EXTENSION = "extensions WHERE session_key = ? AND plugin_id = ? AND name = ?"
_SET_EXTENSION = """INSERT INTO extensions (session_key, plugin_id, name, value) VALUES (?, ?, ?, ?)
    ON CONFLICT (session_key, plugin_id, name) DO UPDATE SET value = excluded.value"""
_INJECT = """INSERT INTO injections (id, session_key, plugin_id, idempotency_key, expires_at, stored_at, text)
    VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING id"""
_WAITING = Batch("""SELECT session_key, id, plugin_id, idempotency_key, expires_at, text FROM injections
    WHERE session_key IN ({rows}) AND state = 'open' ORDER BY id""")
_CONSUME = "UPDATE injections SET state = 'done', text = NULL WHERE id = ?"
_COUNT_BLOCK = f"""UPDATE injections SET blocked_turns = blocked_turns + 1,
    state = CASE WHEN blocked_turns + 1 >= {MAX_BLOCKED_TURNS} THEN 'dead' ELSE state END WHERE id = ?"""


class Extensions:
    """Plugins' state per session. Each value is a model that its plugin has declared, stored as JSON."""

    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._registry = registry

    async def get(self, session_key: str, plugin_id: str, model: type[State]) -> State | None:
        self.declared(plugin_id, model.__name__)
        rows = await self._store.query(f"SELECT value FROM {_EXTENSION}", session_key, plugin_id, model.__name__)
        return model.model_validate_json(rows[0][0], by_name=True) if rows else None

    async def set(self, session_key: str, plugin_id: str, name: str, value: BaseModel | None) -> None:
        model = self.declared(plugin_id, name)
        if value is None:
            await self._store.write(f"DELETE FROM {_EXTENSION}", session_key, plugin_id, name)
            return
        encoded = value.model_dump_json(round_trip=True).encode()
        if len(encoded) > MAX_EXTENSION_BYTES:
            raise ValueError(f"{name} is {len(encoded):,} bytes of JSON; a session extension holds at most 256 KiB")
        model.model_validate_json(encoded, by_name=True)  # If it cannot be read back, every `get` would fail.
        await self._store.write(_SET_EXTENSION, session_key, plugin_id, name, encoded)

    async def patch(self, session_key: str, plugin_id: str, name: str, changes: Mapping[str, Any] | None) -> None:
        """An operator's change: set these fields, or remove the state if there are none."""
        model = self.declared(plugin_id, name)
        value = None
        if changes is not None:
            for field in changes:
                if field not in model.model_fields:
                    raise ValueError(f'{name} has no field "{field}". {nearest(field, model.model_fields)}')
            old = await self.get(session_key, plugin_id, model)
            merged = {**(old.model_dump(mode="json", round_trip=True) if old else {}), **changes}
            value = model.model_validate_json(msgspec.json.encode(merged), by_name=True)
        await self.set(session_key, plugin_id, name, value)

    def declared(self, plugin_id: str, name: str) -> type[BaseModel]:
        loaded = self._registry.plugins.get(plugin_id)
        if loaded is None or name not in loaded.plugin.declared.session_extensions:
            raise ValueError(f'no loaded plugin "{plugin_id}" has declared plugin.session_extension({name})')
        return loaded.plugin.declared.session_extensions[name]


class Injections:
    """Text that waits to be added to a session's next prompt.

    A row that has been used stays without its text, so that its idempotency key still refuses a repeat.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.in_use = store.shared
        """Until the first one is stored, turns need not look for any."""

    async def load(self) -> None:
        """Find out whether any are stored. A dead letter counts, since an operator may retry it."""
        self.in_use |= bool(await self._store.query("SELECT 1 FROM injections WHERE state <> 'done' LIMIT 1"))

    async def add(self, session_key: str, injection: Injection, ttl_ms: int | None) -> bool:
        """Store an injection. Gives `False` if its idempotency key has been used."""
        if len(injection.text) > MAX_INJECTION_CHARS:
            raise ValueError(f"an injection holds at most {MAX_INJECTION_CHARS:,} characters")
        self.in_use = True
        if len(await self.waiting(session_key)) >= MAX_WAITING_INJECTIONS:
            raise ValueError(f"{MAX_WAITING_INJECTIONS} injections are already waiting in this session")
        expires_at = None if ttl_ms is None else clock.stamp() + ttl_ms / 1000
        row = (session_key, injection.plugin_id, injection.idempotency_key, expires_at, clock.stamp())
        return bool(await self._store.write(_INJECT, self._store.ids.next(), *row, msgspec.json.encode(injection.text)))

    async def waiting(self, session_key: str) -> dict[int, Injection]:
        """The session's injections by id, oldest first. Those that have expired are used up here."""
        found = {}
        if self.in_use:
            for _, id, plugin_id, key, expires_at, text in await self._store.query(_WAITING, session_key):
                if expires_at is not None and expires_at <= clock.earliest():
                    await self._store.write(_CONSUME, id)
                else:
                    found[id] = Injection(msgspec.json.decode(text), plugin_id, key)
        return found

    def consume(self, commit: Commit, id: int) -> None:
        commit.add(_CONSUME, id)

    def count_block(self, commit: Commit, id: int) -> None:
        """The guards have refused this injection itself. It waits for the next turn, but not for ever."""
        commit.add(_COUNT_BLOCK, id)

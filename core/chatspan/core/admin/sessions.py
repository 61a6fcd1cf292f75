"""Sessions: their records and history, and resetting, deleting and patching one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from pydantic import ValidationError

from chatspan.core.agent.history.recent import SessionRecord
from chatspan.core.store import Batch, Store
from chatspan.core.store.scrubbing import scrub
from chatspan.sdk import Context, Message

from . import Done, Limit, NotFound, wait_for_gateway

if TYPE_CHECKING:
    from chatspan.core.plugins.registry import Registry

Ending = Literal["reset", "delete"]
Patch = dict[str, Any] | None

_RECENT_TURNS = 10_000
_PAGE = 500

# No index orders sessions by time, since each turn would pay for it. The newest turns name the active ones.
_ACTIVE = f"""SELECT session_key FROM (SELECT id, session_key FROM history ORDER BY id DESC LIMIT {_RECENT_TURNS})
    AS recent GROUP BY session_key ORDER BY max(id) DESC LIMIT ?"""
_KEYS = "SELECT session_key FROM sessions WHERE session_key > ? ORDER BY session_key LIMIT ?"
_RECORDS = Batch("SELECT session_key, record FROM sessions WHERE session_key IN ({rows})")
_EXTENSIONS = Batch("SELECT session_key, plugin_id, name, value FROM extensions WHERE session_key IN ({rows})")
_HOLDS_SOMETHING = """SELECT 1 WHERE EXISTS (SELECT 1 FROM inbox WHERE state <> 'done' AND session_key = ?)
    OR EXISTS (SELECT 1 FROM overheard WHERE session_key = ?) OR EXISTS (SELECT 1 FROM extensions WHERE session_key = ?)
    OR EXISTS (SELECT 1 FROM injections WHERE session_key = ?) OR EXISTS (SELECT 1 FROM buttons WHERE session_key = ?)
    OR EXISTS (SELECT 1 FROM links WHERE session_key = ?)
    OR EXISTS (SELECT 1 FROM outbox WHERE state <> 'done' AND account_id || ':' || chat_id = ?)"""
_OPEN_SESSIONS = "SELECT session_key FROM inbox WHERE state <> 'done' AND event_id = ?"
_PARTS = "SELECT id FROM inbox WHERE state <> 'done' AND event_id = ? AND state = ? ORDER BY id"
_OUTCOME = "SELECT outcome FROM inbox WHERE id = ?"
_TURNS = "SELECT id, session_id, messages, stored_at FROM history WHERE session_key = ? AND id >= ? ORDER BY id"


class Turn(msgspec.Struct):
    at: float
    session_id: str
    messages: list[Message]


class Session(msgspec.Struct, omit_defaults=True):
    key: str
    session_id: str
    started_at: float | None
    updated_at: float
    agent_id: str | None
    provider: str | None
    model: str | None
    """The one that last answered, after hooks and fallbacks."""
    message_count: int
    context_tokens: int
    plugin_extensions: dict[str, dict[str, Any]]
    """By plugin, and then by the name of the extension's class."""
    turns: list[Turn] | None = None


async def listing(store: Store, limit: Limit = 50, after: str | None = None) -> list[Session]:
    """The recently active ones. With `after`, even an empty one, it pages through all in the order of their keys."""
    keys = await store.query(_KEYS, after or "", limit)
    if after is None:
        keys = list(dict.fromkeys([*await store.query(_ACTIVE, limit), *keys]))[:limit]
    found = [each for each in await asyncio.gather(*(_load(store, key) for (key,) in keys)) if each]
    sessions = [session for session, _ in found]
    return sessions if after is not None else sorted(sessions, key=lambda session: -session.updated_at)


async def show(store: Store, key: str, turns: Limit = 20) -> Session:
    """With the last turns of its present conversation."""
    session, record = await _existing(store, key)
    rows = await store.query(f"{_TURNS} DESC LIMIT ?", session.key, 0, turns)
    session.turns = [_turn(*row) for row in reversed(rows) if row[1] == record.session_id]
    return session


async def export(store: Store, key: str) -> Session:
    """With every stored turn, those of earlier conversations too."""
    session, _ = await _existing(store, key)
    session.turns, start = [], 0
    while rows := await store.query(f"{_TURNS} LIMIT {_PAGE}", session.key, start):
        session.turns += [_turn(*row) for row in rows]
        start = rows[-1][0] + 1
    return session


async def end(store: Store, do: Callable[[int], Awaitable[None]] | None, ending: Ending, key: str) -> Done:
    """Queue a reset or a deletion in the session's turn, for `do` or else for a running gateway."""
    from chatspan.core.inbound.item import Task, add_task

    key = await _live_key(store, key)
    found = await _load(store, key)
    # A session that has had only commands, overheard talk or a dead letter has no record, and still holds something.
    if not found and not await store.query(_HOLDS_SOMETHING, *[key] * _HOLDS_SOMETHING.count("?")):
        raise _unknown(key)
    record, commit = found[1] if found else SessionRecord(""), store.commit()
    to = record.address
    facts = Context(agent_id=record.agent_id, account_id=to.account_id if to else None, address=to)
    # A deletion queues further ones, for the session's subagents and jobs. They all have this as their event id.
    name = f"{ending}{store.ids.next()}"
    id = add_task(store, commit, key, Task(ending, facts, data={"dead_letters": True, "deletion": name}), name)
    await commit.apply()
    while do and (rows := await store.query(_PARTS, name, "open")):
        await do(rows[0][0])

    async def has_ended() -> bool:
        return not await store.query(_PARTS, name, "open")

    if not await wait_for_gateway(has_ended):
        if ending == "delete":  # nobody is waiting any more, so the gateway must see to the files
            parts = await store.query(_OPEN_SESSIONS, name)
            commit = store.commit()
            for (each,) in parts or [(key,)]:
                add_task(store, commit, each, Task("scrub"))
            await commit.apply()
        return Done(f"The {ending} of {key} is queued behind the session's running turn.")
    for (each,) in [(id,), *await store.query(_PARTS, name, "dead")]:
        if (outcome := (await store.query(_OUTCOME, each))[0][0]) != ending:
            raise ValueError(f"The {ending} of {key} has ended as: {outcome}. The log has the detail.")
    if ending == "reset":
        return Done(f"Reset {key}.")
    await scrub(store)
    return Done(f"Deleted {key}.")


async def plugin_patch(
    store: Store, registry: "Registry", key: str, plugin_id: str, name: str, patch: Patch
) -> Session:
    """Set these fields of a plugin's extension, or with `None` remove it."""
    from chatspan.core.plugins.state import Extensions

    key = (await _existing(store, key))[0].key
    try:
        await Extensions(store, registry).patch(key, plugin_id, name, patch)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, (name, *fault['loc'])))}: {fault['msg']}" for fault in error.errors())
        raise ValueError("; ".join(faults)) from None
    return (await _existing(store, key))[0]


async def _load(store: Store, key: str) -> tuple[Session, SessionRecord] | None:
    rows, stored = await asyncio.gather(store.query(_RECORDS, key), store.query(_EXTENSIONS, key))
    if not rows:
        return None
    try:
        record = msgspec.json.decode(rows[0][1], type=SessionRecord)
    except (msgspec.DecodeError, TypeError):
        record = SessionRecord("unreadable")  # it must still be listed, and can be reset or deleted
    extensions: dict[str, dict[str, Any]] = {}
    for _, plugin_id, name, value in stored:
        extensions.setdefault(plugin_id, {})[name] = msgspec.json.decode(value)
    shared = {name: getattr(record, name) for name in Session.__struct_fields__ if hasattr(record, name)}
    return Session(key=key, plugin_extensions=extensions, **shared), record


async def _existing(store: Store, key: str) -> tuple[Session, SessionRecord]:
    if found := await _load(store, await _live_key(store, key)):
        return found
    raise _unknown(key)


async def _live_key(store: Store, key: str) -> str:
    """The key of a linked sender's direct chat names the session that they share."""
    from chatspan.core.inbound.links import live_key

    return await live_key(store, key)


def _unknown(key: str) -> NotFound:
    return NotFound(f'There is no session "{key}". `chatspan sessions list` shows their keys.')


def _turn(_id: int, session_id: str, messages: bytes, stored_at: float) -> Turn:
    return Turn(stored_at, session_id, msgspec.json.decode(messages, type=list[Message]))

"""Sessions: their records and history, and resetting, deleting and patching one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from pydantic import ValidationError

from chatspan.core.base.checks import MALFORMED
from chatspan.core.base.outcomes import Code
from chatspan.core.store import Batch, Store, inbox, outbox
from chatspan.core.store import sessions as sessions_table
from chatspan.core.store.scrubbing import scrub
from chatspan.core.store.sessions import SessionRecord
from chatspan.sdk import Context, Message

from . import Done, Limit, NotFound, wait_for_gateway

if TYPE_CHECKING:
    from chatspan.core.plugins.registry import Registry

Ending = Literal["reset", "delete"]
Patch = dict[str, Any] | None
TaskDoer = Callable[[int], Awaitable[None]]
"""Handles one row of the inbox in this process, for a command that finds no gateway running."""

_RECENT_TURNS = 10_000
_PAGE = 500

# No index orders sessions by time, since each turn would pay for it. The newest turns name the active ones.
_ACTIVE = f"""SELECT session_key FROM (SELECT id, session_key FROM history ORDER BY id DESC LIMIT {_RECENT_TURNS})
    AS recent GROUP BY session_key ORDER BY max(id) DESC LIMIT ?"""
_EXTENSIONS = Batch("SELECT session_key, plugin_id, name, value FROM extensions WHERE session_key IN ({rows})")
_OTHER_TABLES = ("overheard", "extensions", "injections", "buttons", "links")
"""Each may hold something of a session that has no record."""
_TURNS = "SELECT id, session_id, messages, stored_at FROM history WHERE session_key = ? AND id >= ? ORDER BY id"


class Turn(msgspec.Struct, omit_defaults=True):
    at: float
    session_id: str
    messages: list[Message]
    error: str | None = None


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
    keys = await sessions_table.keys_after(store, after or "", limit)
    if after is None:
        active = [key for (key,) in await store.query(_ACTIVE, limit)]
        keys = list(dict.fromkeys([*active, *keys]))[:limit]
    found = [each for each in await asyncio.gather(*(_load(store, key) for key in keys)) if each]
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
    session.turns = []
    start = 0
    while rows := await store.query(f"{_TURNS} LIMIT {_PAGE}", session.key, start):
        session.turns += [_turn(*row) for row in rows]
        start = rows[-1][0] + 1
    return session


async def end(store: Store, do: TaskDoer | None, ending: Ending, key: str) -> Done:
    """Queue a reset or a deletion in the session's turn, for `do` or else for a running gateway, and wait for it."""
    key = await _live_key(store, key)
    found = await _load(store, key)
    if not found and not await _holds_something(store, key):
        raise _unknown(key)
    record = found[1] if found else SessionRecord("")
    to = record.address
    facts = Context(agent_id=record.agent_id, account_id=to.account_id if to else None, address=to)
    # A deletion queues further ones, for the session's subagents and jobs. They are all added under this name.
    name = f"{ending}{store.ids.next()}"
    task = inbox.Task(ending, facts, data={"dead_letters": True, "deletion": name})
    commit = store.commit()
    id = inbox.add_task(store, commit, key, task, name)
    await commit.apply()

    async def open_tasks() -> list[int]:
        return [each.id for each in await inbox.unfinished_tasks(store, name) if each.state == "open"]

    async def has_ended() -> bool:
        return not await open_tasks()

    while do and (ids := await open_tasks()):
        await do(ids[0])
    if not await wait_for_gateway(has_ended):
        if ending == "delete":
            await _queue_scrubbing(store, key, name)
        return Done(f"The {ending} of {key} is queued behind the session's running turn.")
    dead = [each.id for each in await inbox.unfinished_tasks(store, name) if each.state == "dead"]
    for task_id in [id, *dead]:
        row = await inbox.find(store, task_id)
        if row and row.outcome_code != Code.TASK:
            raise ValueError(f"The {ending} of {key} has ended as: {row.outcome}. The log has the detail.")
    if ending == "reset":
        return Done(f"Reset {key}.")
    await scrub(store)
    return Done(f"Deleted {key}.")


async def _holds_something(store: Store, key: str) -> bool:
    """A session that has had only commands, overheard talk or a dead letter has no record."""
    if await inbox.unfinished_in(store, key) or await outbox.has_unfinished(store, key):
        return True
    for table in _OTHER_TABLES:
        if await store.query(f"SELECT 1 FROM {table} WHERE session_key = ? LIMIT 1", key):
            return True
    return False


async def _queue_scrubbing(store: Store, key: str, deletion: str) -> None:
    """Nobody waits for the deletion any more, so the gateway must clear the store's files after each of its tasks."""
    keys = [each.session_key for each in await inbox.unfinished_tasks(store, deletion)]
    commit = store.commit()
    for each in keys or [key]:
        inbox.add_task(store, commit, each, inbox.Task("scrub"))
    await commit.apply()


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
    record, stored = await asyncio.gather(_record(store, key), store.query(_EXTENSIONS, key))
    if record is None:
        return None
    extensions: dict[str, dict[str, Any]] = {}
    for _, plugin_id, name, value in stored:
        extensions.setdefault(plugin_id, {})[name] = msgspec.json.decode(value)
    shared = {name: getattr(record, name) for name in Session.__struct_fields__ if hasattr(record, name)}
    return Session(key=key, plugin_extensions=extensions, **shared), record


async def _record(store: Store, key: str) -> SessionRecord | None:
    try:
        return await sessions_table.load(store, key)
    except MALFORMED:
        return SessionRecord("unreadable")  # it must still be listed, and can be reset or deleted


async def _existing(store: Store, key: str) -> tuple[Session, SessionRecord]:
    if found := await _load(store, await _live_key(store, key)):
        return found
    raise _unknown(key)


async def _live_key(store: Store, key: str) -> str:
    """The key of a linked sender's direct chat names the session that they share."""
    from .session_tasks.links import live_key

    return await live_key(store, key)


def _unknown(key: str) -> NotFound:
    return NotFound(f'There is no session "{key}". `chatspan sessions list` shows their keys.')


def _turn(id: int, session_id: str, messages: bytes, stored_at: float) -> Turn:
    try:
        return Turn(stored_at, session_id, msgspec.json.decode(messages, type=list[Message]))
    except MALFORMED as error:
        return Turn(stored_at, session_id, [], f"Row {id} of the history table cannot be read: {error}")

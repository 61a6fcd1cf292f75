"""Dead letters: events that were not handled, replies that were not sent, injections that kept being blocked."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, NamedTuple

import msgspec

from chatspan.core.base import clock
from chatspan.core.base.checks import MALFORMED
from chatspan.core.store import Commit, Row, Store

from . import Done, Limit, NotFound, row_id, unfinished

Kind = Literal["inbound", "outbound", "injection"]

_PAGE = 200
_DEAD = unfinished("dead")
_STILL_DEAD = "id = ? AND state = 'dead'"


class _Table(NamedTuple):
    name: str
    columns: str
    """Where it belongs, and why it failed."""
    content: str
    retry: str
    drop: str
    leftovers: str | None


# A retried event counts as recovered, so it resumes from its journal and repeats no tool call.
# A retried reply counts as never claimed, so it is sent even where one in doubt would not be.
TABLES: dict[Kind, _Table] = {
    "inbound": _Table(
        "inbox",
        "session_key, outcome",
        "body",
        "holder = '', attempt = 0, outcome = NULL, trace = NULL, retried_at = ?",
        "body = NULL, outcome = 'dropped: ' || outcome",
        "DELETE FROM journal WHERE run_id",
    ),
    "outbound": _Table(
        "outbox",
        "account_id || ':' || chat_id, error",
        "body",
        "holder = '', claims = 0, error = NULL, retried_at = ?",
        "body = NULL, error = 'dropped: ' || error",
        "DELETE FROM files WHERE outbox_id",
    ),
    "injection": _Table(
        "injections",
        "session_key, CASE WHEN state = 'dead' THEN 'the turns that it entered were blocked' END",
        "text",
        "blocked_turns = 0, expires_at = CASE WHEN expires_at > ? THEN expires_at END",
        "text = NULL",
        None,
    ),
}


class Letter(msgspec.Struct, omit_defaults=True):
    id: str
    kind: Kind
    state: str
    at: float
    place: str
    reason: str | None
    text: str | None = None
    content: Any = None
    """All that is stored. Like `text`, it is only in the answer of `show`."""


async def listing(store: Store, kind: Kind | None = None, waiting: bool = False, limit: Limit = 100) -> list[Letter]:
    """Dead letters, newest first; with `waiting`, what is still on its way instead."""
    state, letters = "open" if waiting else "dead", []
    for each, table in TABLES.items():
        if kind in (None, each):
            sql = f"""SELECT id, stored_at, {table.columns} FROM {table.name}
                WHERE {unfinished(state)} ORDER BY id DESC LIMIT ?"""
            rows = await store.query(sql, limit)
            letters += [Letter(str(id), each, state, at or 0, *rest) for id, at, *rest in rows]
    return sorted(letters, key=lambda letter: -letter.at)[:limit]


async def show(store: Store, id: str) -> Letter:
    number = row_id(id)
    for kind, table in TABLES.items():
        sql = f"""SELECT state, stored_at, {table.columns}, {table.content} FROM {table.name}
            WHERE id = ? AND state <> 'done'"""
        for state, at, place, reason, stored in await store.query(sql, number):
            body = _decoded(stored)
            return Letter(str(number), kind, state, at or 0, place, reason, _text_of(body), body)
    raise NotFound(f"There is no dead letter {id}. `chatspan outbox list` shows them.")


async def retry(store: Store, id: str) -> Done:
    """`id` may name several, with spaces between them, or be "all"."""
    return Done(f"Queued {await _change(store, id, _retry)} again.")


async def drop(store: Store, id: str) -> Done:
    """Remove the content. A tombstone stays, so that a repeat of the event is still known."""
    dropped = await _change(store, id, _drop)
    await store.purge_deleted()
    return Done(f"Dropped {dropped}.")


def _retry(commit: Commit, kind: Kind, id: int) -> None:
    table = TABLES[kind]
    commit.add(f"UPDATE {table.name} SET state = 'open', {table.retry} WHERE {_STILL_DEAD}", clock.stamp(), id)


def _drop(commit: Commit, kind: Kind, id: int) -> None:
    table = TABLES[kind]
    if table.leftovers:
        commit.add(f"{table.leftovers} IN (SELECT id FROM {table.name} WHERE {_STILL_DEAD})", id)
    commit.add(f"UPDATE {table.name} SET state = 'done', {table.drop} WHERE {_STILL_DEAD}", id)


async def _change(store: Store, named: str, change: Callable[[Commit, Kind, int], None]) -> str:
    count = 0
    async for kind, ids in _chosen(store, named):
        commit = store.commit()
        for id in ids:
            change(commit, kind, id)
        store.announce(commit, TABLES[kind].name)
        await commit.apply()
        count += len(ids)
    return f"{count:,} dead letter{'' if count == 1 else 's'}"


async def _chosen(store: Store, ids: str) -> AsyncIterator[tuple[Kind, list[int]]]:
    """Nothing is given unless every id is a dead letter's."""
    if ids == "all":
        for kind, table in TABLES.items():
            async for rows in _pages(store, table.name, "id"):
                yield kind, [id for (id,) in rows]
        return
    chosen: dict[Kind, list[int]] = {}
    for id in dict.fromkeys(ids.split() or [ids]):
        letter = await show(store, id)
        if letter.state != "dead":
            raise ValueError(f"{id} is no dead letter: it is still on its way. See `chatspan why {id}`.")
        chosen.setdefault(letter.kind, []).append(int(letter.id))
    for group in chosen.items():
        yield group


async def _pages(store: Store, table: str, columns: str) -> AsyncIterator[list[Row]]:
    """The dead rows, oldest first. Those that are made meanwhile are left out, so it ends."""
    sql = f"SELECT {columns} FROM {table} WHERE {_DEAD} AND id > ? AND id <= ? ORDER BY id LIMIT {_PAGE}"
    after, ((last,),) = 0, await store.query(f"SELECT max(id) FROM {table} WHERE {_DEAD}")
    while rows := await store.query(sql, after, last or 0):
        yield rows
        after = rows[-1][0]


def _decoded(stored: bytes | str | None) -> Any:
    """A letter may be dead because it cannot be read, so nothing is assumed of it. What is no JSON is given as text."""
    try:
        return msgspec.json.decode(stored or b"null")
    except MALFORMED:
        return stored.decode(errors="replace") if isinstance(stored, bytes) else str(stored)


def _field(content: Any, *path: str) -> Any:
    for name in path:
        content = content.get(name) if isinstance(content, dict) else None
    return content


def _text_of(content: Any) -> str:
    """Of an injection, a reply that a guard held back, an event or a reply, or a task."""
    if isinstance(content, str):
        return content
    if isinstance(payloads := _field(content, "unguarded", "payloads"), list):
        return "\n\n".join(str(_field(payload, "text") or "") for payload in payloads)
    return str(_field(content, "content") or _field(content, "text") or "")

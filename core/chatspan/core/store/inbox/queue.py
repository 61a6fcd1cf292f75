"""The way of a row through the inbox: adding, claiming, finishing, and in the end deleting it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import msgspec

from chatspan.core.base import clock
from chatspan.core.base.outcomes import Outcome
from chatspan.core.base.trace import Step
from chatspan.core.store.database import Batch, Commit, Row, Store
from chatspan.core.store.paging import Span, spans
from chatspan.sdk import Context, InboundEvent, Record

TOPIC = "inbox"
"""Announced when there may be rows to claim."""

# The first test picks the partial index of unfinished rows.
OPEN = "state <> 'done' AND state = 'open'"
CLAIMED_COLUMNS = "id, account_id, session_key, claims, attempt, stored_at, retried_at, body"

_ADD = Batch(
    """INSERT INTO inbox (id, account_id, chat_id, event_id, message_id, session_key, holder, claims, body, stored_at)
    VALUES {rows} ON CONFLICT DO NOTHING""",
    "(?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
    present=Batch("SELECT id FROM inbox WHERE id IN ({rows})"),
)
_DONE = Batch(
    """WITH new (id, outcome, code, trace) AS (VALUES {rows})
    UPDATE inbox SET state = 'done', body = NULL, outcome = new.outcome, outcome_code = new.code, trace = new.trace
    FROM new WHERE inbox.id = new.id""",
    "(CAST(? AS BIGINT), CAST(? AS TEXT), CAST(? AS TEXT), CAST(? AS BLOB))",
)
_DEAD = "UPDATE inbox SET state = 'dead', outcome = ?, outcome_code = ?, trace = ? WHERE id = ?"
_DISCARD = "UPDATE inbox SET state = 'done', body = NULL, outcome = ?, outcome_code = ? WHERE id = ?"

_encode = msgspec.json.Encoder().encode


class Task(Record):
    """Work for a session that no chat sent. Each kind has a handler, which the session runs like a turn."""

    kind: str
    ctx: Context = Context()
    """The facts that its context starts from."""
    text: str = ""
    data: dict[str, Any] = {}


class ClaimedRow(NamedTuple):
    """An open row that this process has taken from the store."""

    id: int
    account_id: str
    session_key: str
    claims: int
    attempt: int
    stored_at: float | None
    retried_at: float | None
    body: bytes


def add_event(
    commit: Commit, id: int, account_id: str, event: InboundEvent, body: bytes, session_key: str, holder: str, at: float
) -> None:
    """`holder` is this process if it will handle the event itself, and else ''. A repeat is in `commit.skipped`."""
    event_id = event.event_id or event.message_id
    claims = 1 if holder else 0
    commit.add(_ADD, id, account_id, event.chat.id, event_id, event.message_id, session_key, holder, claims, body, at)


def add_task(store: Store, commit: Commit, session_key: str, task: Task, once: str | None = None) -> int:
    """Queue a task, from any process, for whichever gateway has the session. A repeated `once` adds nothing."""
    id = store.ids.next()
    body = _encode(task.replace(ctx=task.ctx.replace(host=None, plugin_id=None)))
    commit.add(_ADD, id, "", session_key, once or str(id), None, session_key, "", 0, body, clock.stamp())
    store.announce(commit, TOPIC)
    return id


def finish(commit: Commit, id: int, outcome: Outcome, steps: Sequence[Step], *, dead: bool) -> None:
    if dead:
        commit.add(_DEAD, str(outcome), outcome.code.value, _encode(steps), id)
    else:
        commit.add(_DONE, id, str(outcome), outcome.code.value, _encode(steps))


def discard(commit: Commit, id: int, outcome: Outcome) -> None:
    """End a row that nobody is handling, and remove its content. The tombstone still shows a repeat."""
    commit.add(_DISCARD, str(outcome), outcome.code.value, id)


def set_attempt(store: Store, id: int, attempt: int) -> asyncio.Future[list[Row]]:
    return store.write("UPDATE inbox SET attempt = ? WHERE id = ?", attempt, id)


def reset_attempts(store: Store, holder: str) -> asyncio.Future[list[Row]]:
    """After an orderly stop, which shows that none of this process's rows killed it."""
    return store.write(f"UPDATE inbox SET attempt = 1 WHERE {OPEN} AND holder = ? AND attempt > 1", holder)


async def is_open(store: Store, id: int) -> bool:
    return bool(await store.query("SELECT 1 FROM inbox WHERE id = ? AND state = 'open'", id))


def exists(id_column: str, condition: str = "TRUE") -> str:
    """For another table's SQL: the row that this column refers to is stored, and meets the condition."""
    return f"EXISTS (SELECT 1 FROM inbox WHERE inbox.id = {id_column} AND {condition})"


async def unfinished_in(store: Store, session_key: str) -> list[tuple[int, str]]:
    """The id and state of each of the session's open and dead rows."""
    return await store.query("SELECT id, state FROM inbox WHERE state <> 'done' AND session_key = ?", session_key)


async def unfinished_sessions(store: Store) -> set[str]:
    return {key for (key,) in await store.query("SELECT DISTINCT session_key FROM inbox WHERE state <> 'done'")}


async def latest_id(store: Store) -> int:
    return (await store.query("SELECT max(id) FROM inbox"))[0][0] or 0


async def oldest_unfinished_id(store: Store) -> int | None:
    oldest: int | None = (await store.query("SELECT min(id) FROM inbox WHERE state <> 'done'"))[0][0]
    return oldest


async def read(store: Store, id: int) -> list[ClaimedRow]:
    """One row as if it were claimed, for a command that handles it while no gateway runs."""
    return [ClaimedRow(*row) for row in await store.query(f"SELECT {CLAIMED_COLUMNS} FROM inbox WHERE id = ?", id)]


async def has_unclaimed(store: Store, holder: str) -> bool:
    return bool(await store.query(f"SELECT 1 FROM inbox WHERE {OPEN} AND holder <> ? LIMIT 1", holder))


def claim_all(commit: Commit, holder: str) -> Commit:
    """For a store's only gateway, which knows that any other holder is gone. `commit.rows` are `ClaimedRow`s."""
    sql = f"UPDATE inbox SET holder = ?, claims = claims + 1 WHERE {OPEN} AND holder <> ? RETURNING {CLAIMED_COLUMNS}"
    return commit.add(sql, holder, holder)


def spans_before(store: Store, before: float) -> AsyncIterator[Span]:
    """The rows that were stored before this time, in batches for `delete_finished`."""
    return spans(store, "inbox", "stored_at", before)


async def delete_finished(store: Store, first: float, last: float, state: str, before: float) -> None:
    """Delete the done or the dead rows of one span, but for those that were retried since `before`."""
    sql = "DELETE FROM inbox WHERE stored_at BETWEEN ? AND ? AND state = ? AND coalesce(retried_at, 0) < ?"
    await store.write(sql, first, last, state, before)

"""The inbox table: every event and task, from the commit that accepts it to the tombstone that remembers it.

| Column | Holds |
|---|---|
| `state` | `open` until it has an outcome; then `done`, with its body removed, or `dead`, with its body kept. |
| `holder` | The process that has the row in memory, or '' while it is there for any process to claim. |
| `claims` | How many processes have taken it. More than one means that an earlier one died or stopped with it. |
| `attempt` | How many times its handling has begun. A row that only waited through a crash is not counted. |
| `event_id` | With the account and chat it is unique, which is how a repeated event is known. |

A task has no account. Its `chat_id` is its session's key, so that its `event_id` is unique within that session.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import msgspec

from chatspan.core.base import clock
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.base.trace import Step
from chatspan.sdk import Context, InboundEvent, Record

from .batch import Batch, Row
from .database import Commit, Store
from .paging import Span, spans
from .queues import QueueTable

TOPIC = "inbox"
"""Announced when there may be rows to claim."""

# The first test picks the partial index of unfinished rows.
_OPEN = "state <> 'done' AND state = 'open'"
_CLAIMED_COLUMNS = "id, account_id, session_key, claims, attempt, stored_at, retried_at, body"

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
    return store.write(f"UPDATE inbox SET attempt = 1 WHERE {_OPEN} AND holder = ? AND attempt > 1", holder)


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
    """One row as if it were claimed, for a command that handles it while no gateway runs.

    Its `claims` stays as it is, 0 for a new task. That is how a deletion knows that no gateway has it.
    """
    return [ClaimedRow(*row) for row in await store.query(f"SELECT {_CLAIMED_COLUMNS} FROM inbox WHERE id = ?", id)]


async def has_unclaimed(store: Store, holder: str) -> bool:
    return bool(await store.query(f"SELECT 1 FROM inbox WHERE {_OPEN} AND holder <> ? LIMIT 1", holder))


def claim_all(commit: Commit, holder: str) -> Commit:
    """For a store's only gateway, which knows that any other holder is gone. `commit.rows` are `ClaimedRow`s."""
    sql = f"UPDATE inbox SET holder = ?, claims = claims + 1 WHERE {_OPEN} AND holder <> ? RETURNING {_CLAIMED_COLUMNS}"
    return commit.add(sql, holder, holder)


def spans_before(store: Store, before: float) -> AsyncIterator[Span]:
    """The rows that were stored before this time, in batches for `delete_finished`."""
    return spans(store, "inbox", "stored_at", before)


async def delete_finished(store: Store, first: float, last: float, state: str, before: float) -> None:
    """Delete the done or the dead rows of one span, but for those that were retried since `before`."""
    sql = "DELETE FROM inbox WHERE stored_at BETWEEN ? AND ? AND state = ? AND coalesce(retried_at, 0) < ?"
    await store.write(sql, first, last, state, before)


# For an operator. These reads share the gateway's one connection, and no index is kept for their sake, since every
# message would pay for it. So each uses an index that is there anyway, or looks at a bounded number of the newest rows.
_RECENT_ROWS = 10_000
_CHATS_AT_ONCE = 5000

# A retry keeps `claims`, so the event counts as recovered: it resumes from its journal and repeats no tool call.
QUEUE = QueueTable(
    name="inbox",
    place="session_key",
    reason="outcome",
    content="body",
    on_retry="holder = '', attempt = 0, outcome = NULL, outcome_code = NULL, trace = NULL, retried_at = ?",
    on_drop=f"body = NULL, outcome = 'dropped: ' || outcome, outcome_code = '{Code.DROPPED.value}'",
    dependents="journal WHERE run_id",
)


class EventRow(NamedTuple):
    """All that is stored of an event or a task, but its content."""

    stored_at: float | None
    account_id: str
    chat_id: str
    message_id: str | None
    session_key: str
    state: str
    outcome: str | None
    outcome_code: str | None
    trace: bytes | None


class TaskRow(NamedTuple):
    id: int
    session_key: str
    state: str


class Ahead(NamedTuple):
    """The open rows that come before one in its session."""

    rows: int
    first_id: int | None


class EventIds(NamedTuple):
    event_id: str
    message_id: str


async def find(store: Store, id: int) -> EventRow | None:
    rows = await store.query(f"SELECT {', '.join(EventRow._fields)} FROM inbox WHERE id = ?", id)
    return EventRow(*rows[0]) if rows else None


async def ahead_of(store: Store, id: int, session_key: str) -> Ahead:
    sql = f"SELECT count(*), min(id) FROM inbox WHERE {_OPEN} AND id < ? AND session_key = ?"
    return Ahead(*(await store.query(sql, id, session_key))[0])


async def unfinished_tasks(store: Store, once: str) -> list[TaskRow]:
    """The open and dead tasks of all sessions that were added with this `once`, oldest first."""
    sql = "SELECT id, session_key, state FROM inbox WHERE state <> 'done' AND event_id = ? ORDER BY id"
    return [TaskRow(*row) for row in await store.query(sql, once)]


async def count_between(store: Store, start: float, end: float) -> int:
    rows = await store.query("SELECT count(*) FROM inbox WHERE stored_at >= ? AND stored_at < ?", start, end)
    count: int = rows[0][0]
    return count


async def traces_between(store: Store, start: float, end: float, limit: int) -> list[bytes | None]:
    """Those of the newest rows that were stored in this period."""
    sql = "SELECT trace FROM inbox WHERE stored_at >= ? AND stored_at < ? ORDER BY stored_at DESC LIMIT ?"
    return [trace for (trace,) in await store.query(sql, start, end, limit)]


async def account_ids(store: Store) -> list[str]:
    """The accounts that have events, configured or not. It steps through the index from one to the next."""
    found = [""]
    while following := (await store.query("SELECT min(account_id) FROM inbox WHERE account_id > ?", found[-1]))[0][0]:
        found.append(following)
    return found[1:]


async def sample_ids(store: Store, account_id: str) -> list[EventIds]:
    sql = "SELECT event_id, message_id FROM inbox WHERE account_id = ? ORDER BY chat_id, event_id LIMIT 50"
    return [EventIds(*row) for row in await store.query(sql, account_id)]


# The following give ids, and where there is a limit the newest first.


async def recent_events(store: Store, account_id: str | None, limit: int) -> list[int]:
    if account_id:
        return await _recent(store, "account_id = ?", [account_id], limit)
    return await _recent(store, "account_id <> ''", [], limit)


async def recent_of_message(
    store: Store, account_id: str, chat_id: str | None, message_id: str, limit: int
) -> list[int]:
    """With the message's edits and reactions."""
    condition = "account_id = ? AND message_id = ? AND chat_id = coalesce(?, chat_id)"
    return await _recent(store, condition, [account_id, message_id, chat_id], limit)


async def recent_of_session(store: Store, session_key: str, limit: int) -> list[int]:
    return await _recent(store, "session_key = ?", [session_key], limit)


async def _recent(store: Store, condition: str, params: Sequence[object], limit: int) -> list[int]:
    sql = f"""SELECT id FROM (SELECT id, account_id, chat_id, message_id, session_key FROM inbox
        ORDER BY id DESC LIMIT {_RECENT_ROWS}) AS recent WHERE {condition} ORDER BY id DESC LIMIT ?"""
    return [id for (id,) in await store.query(sql, *params, limit)]


async def in_chat(store: Store, account_id: str, chat_id: str, limit: int, session_key: str | None = None) -> list[int]:
    # "+ 0" keeps the planner from walking the whole table backwards in search of a quiet chat.
    sql = """SELECT id FROM inbox WHERE account_id = ? AND chat_id = ? AND session_key = coalesce(?, session_key)
        ORDER BY id + 0 DESC LIMIT ?"""
    return [id for (id,) in await store.query(sql, account_id, chat_id, session_key, limit)]


async def with_event_id(store: Store, account_id: str, chat_id: str, event_id: str) -> list[int]:
    sql = "SELECT id FROM inbox WHERE account_id = ? AND chat_id = ? AND event_id = ?"
    return [id for (id,) in await store.query(sql, account_id, chat_id, event_id)]


# The index leads with the chat, so this steps from chat to chat and looks the event up in each. It also gives the
# last chat of a full round, from which the next round goes on.
_IN_ANY_CHAT = f"""WITH RECURSIVE chats (chat, n) AS (
        SELECT CAST(? AS TEXT), 0
        UNION ALL SELECT (SELECT min(chat_id) FROM inbox WHERE account_id = ? AND chat_id > chat), n + 1
        FROM chats WHERE chat IS NOT NULL AND n < {_CHATS_AT_ONCE}),
    found AS (SELECT n, chat, (SELECT id FROM inbox WHERE account_id = ? AND chat_id = chat AND event_id = ?) AS id
        FROM chats WHERE n > 0)
    SELECT n, chat, id FROM found WHERE id IS NOT NULL OR n = {_CHATS_AT_ONCE}"""


async def with_event_id_in_any_chat(store: Store, account_id: str, event_id: str) -> list[int]:
    ids: list[int] = []
    after: str | None = ""
    while after is not None:
        rows = await store.query(_IN_ANY_CHAT, after, account_id, account_id, event_id)
        ids += [id for _, _, id in rows if id]
        after = next((chat for n, chat, _ in rows if n == _CHATS_AT_ONCE), None)
    return ids


# With several nodes. This SQL is PostgreSQL's own.
#
# Statistics say nothing about a queue that is empty one second and long the next, so the planner is left no choice:
# each of these conditions fits the predicate of one index alone, and OFFSET 0 keeps a look-up a look-up.
_OPEN_BY_KEY = "state LIKE 'open'"
_UNHELD = "holder || state = 'open'"
_LEASED = "EXISTS (SELECT 1 FROM leases WHERE kind = '{kind}' AND name = {name} OFFSET 0)"

LATEST_ID = "(SELECT max(id) FROM inbox)"
# Locking only a session's first row keeps nodes from waiting for each other. A node leaves the events of an account
# that is missing from its settings to those that have it. Parameters: the node's accounts, and how many sessions.
UNLEASED_SESSIONS = f"""SELECT session_key FROM inbox AS first WHERE {_UNHELD}
    AND NOT {_LEASED.format(kind="session", name="session_key")}
    AND NOT EXISTS (SELECT 1 FROM inbox WHERE {_OPEN_BY_KEY}
        AND session_key = first.session_key AND holder = '' AND id + 0 < first.id OFFSET 0)
    AND (account_id = ANY(?) OR NOT {_LEASED.format(kind="account", name="account_id")})
    ORDER BY id LIMIT ? FOR UPDATE SKIP LOCKED"""
LEASE_HAS_OPEN_ROWS = f"EXISTS (SELECT 1 FROM inbox WHERE {_OPEN_BY_KEY} AND session_key = leases.name OFFSET 0)"

_CLAIM = f"""UPDATE inbox SET holder = ?, claims = claims + 1 WHERE {{rows}}
    RETURNING {_CLAIMED_COLUMNS}, (SELECT updated_at FROM sessions WHERE session_key = inbox.session_key)"""
_CLAIM_FROM_FEW = _CLAIM.format(
    rows=f"{_UNHELD} AND ? = (SELECT holder FROM leases WHERE kind = 'session' AND name = session_key)"
)
_CLAIM_FROM_MANY = _CLAIM.format(
    rows=f"""id = ANY(ARRAY(SELECT id FROM leases, LATERAL (
        SELECT id FROM inbox WHERE {_OPEN_BY_KEY} AND session_key = name AND inbox.holder = '' OFFSET 0
    ) AS unheld WHERE kind || '' = 'session' AND leases.holder = ?)) AND state || '' = 'open'"""
)


def claim_leased(commit: Commit, node: str, *, many_wait: bool) -> Commit:
    """Take the new rows of this node's sessions.

    Each of `commit.rows` is a `ClaimedRow`, followed by its session's `updated_at`.
    With few rows waiting it is cheaper to start from them, and with many from the node's leases.
    """
    return commit.add(_CLAIM_FROM_MANY if many_wait else _CLAIM_FROM_FEW, node, node)


def release_all(commit: Commit, node: str) -> None:
    """Offer a node's open rows to the others, provided that its row in `nodes` is gone."""
    gone = "NOT EXISTS (SELECT 1 FROM nodes WHERE nodes.id = holder)"
    commit.add(f"UPDATE inbox SET holder = '' WHERE {_OPEN} AND holder = ? AND {gone}", node)


def open_by_account(store: Store) -> asyncio.Future[list[Row]]:
    return store.query(f"SELECT account_id, count(*) FROM inbox WHERE {_OPEN} GROUP BY account_id")


OPEN_ELSEWHERE = f"SELECT 1 FROM inbox WHERE {_OPEN} AND holder <> ?"

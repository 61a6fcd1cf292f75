"""What an operator asks of the inbox.

These reads share the gateway's one connection, and no index is kept for their sake, since every message would pay for
it. So each uses an index that the message path needs anyway, or looks at a bounded number of the newest rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from chatspan.core.base.outcomes import Code
from chatspan.core.store.database import Store
from chatspan.core.store.queues import QueueTable

from .queue import OPEN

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
    sql = f"SELECT count(*), min(id) FROM inbox WHERE {OPEN} AND id < ? AND session_key = ?"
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


# The rest give ids, and where there is a limit the newest first.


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

"""The sessions table: one record for each session, which says where its present conversation begins."""

from collections.abc import AsyncIterator

import msgspec

from chatspan.sdk import Address, SessionEndReason

from .batch import Batch
from .database import Commit, Store
from .paging import Span, spans

_RECORD = Batch("SELECT session_key, record FROM sessions WHERE session_key IN ({rows})")
_SAVE = Batch(
    """INSERT INTO sessions (session_key, updated_at, record) VALUES {rows}
    ON CONFLICT (session_key) DO UPDATE SET updated_at = excluded.updated_at, record = excluded.record""",
    "(?, ?, ?)",
    key_columns=1,
)
_ADD = "INSERT INTO sessions (session_key, updated_at, record) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"


class SessionRecord(msgspec.Struct, omit_defaults=True):
    session_id: str
    started_at: float | None = None
    """Unset until its first turn."""
    updated_at: float = 0
    first_turn: int | None = None
    """The id of the oldest turn that is still given to the agent."""
    last_turn: int = 0
    message_count: int = 0
    context_tokens: int = 0
    agent_id: str | None = None
    provider: str | None = None
    model: str | None = None
    """The one that last answered."""
    address: Address | None = None
    made_in: str | None = None
    """For a job's session, the one where the job was made. Erasing that finds this one, even once the job is gone."""
    previous_id: str | None = None
    previous_end: SessionEndReason = "new"
    bot_turns: int = 0
    start_is_due: bool = False
    """It was saved outside a turn while plugins took it for ended, so its next turn still fires `session_start`."""
    daily_checked_at: float = 0
    """When the daily reset was last found not to be due. `updated_at` cannot say: a turn may run across that time."""


_encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(SessionRecord).decode


async def load(store: Store, key: str) -> SessionRecord | None:
    """Raises one of `MALFORMED` if the record cannot be decoded."""
    rows = await store.query(_RECORD, key)
    return decode(rows[0][1]) if rows else None


async def is_stored(store: Store, key: str) -> bool:
    return bool(await store.query("SELECT 1 FROM sessions WHERE session_key = ?", key))


def save(commit: Commit, key: str, record: SessionRecord) -> None:
    commit.add(_SAVE, key, record.updated_at, _encode(record))


def add_if_absent(commit: Commit, key: str, record: SessionRecord) -> None:
    commit.add(_ADD, key, record.updated_at, _encode(record))


def delete(commit: Commit, key: str) -> None:
    commit.add("DELETE FROM sessions WHERE session_key = ?", key)


async def keys(store: Store, prefix: str = "") -> list[str]:
    """`prefix` is one of our own, with no wildcard in it."""
    return [
        key for (key,) in await store.query("SELECT session_key FROM sessions WHERE session_key LIKE ?", f"{prefix}%")
    ]


async def keys_after(store: Store, key: str, limit: int) -> list[str]:
    sql = "SELECT session_key FROM sessions WHERE session_key > ? ORDER BY session_key LIMIT ?"
    return [each for (each,) in await store.query(sql, key, limit)]


def key_spans(store: Store) -> AsyncIterator[Span]:
    """All sessions, in batches for `idle_tasks_between`."""
    return spans(store, "sessions", "session_key")


async def idle_tasks_between(store: Store, first: str, last: str, before: float) -> list[tuple[str, float]]:
    """The key and last use of the sessions of finished subagents and removed jobs, within a span of keys."""
    sql = """SELECT session_key, updated_at FROM sessions WHERE session_key BETWEEN ? AND ? AND updated_at < ?
        AND (session_key LIKE '@subagent:%'
            OR session_key LIKE '@cron:%' AND NOT EXISTS (SELECT 1 FROM jobs WHERE id = substr(session_key, 7)))"""
    return await store.query(sql, first, last, before)


def record_of(key_column: str) -> str:
    """For another table's SQL: the stored record of the session that this column names, or NULL."""
    return f"(SELECT record FROM sessions WHERE sessions.session_key = {key_column})"

"""The outbox table, with the receipts and files of its rows: every reply, from its commit until it is delivered.

`state`, `holder` and `claims` mean what they do in the inbox. A row that is not open may have been erased with its
session, so every write that could bring its words back tests that it still is.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import msgspec

from chatspan.core.base.trace import Step
from chatspan.sdk import Address

from .batch import Batch, Row
from .database import Commit, Store
from .paging import Span, spans
from .queues import QueueTable

TOPIC = "outbox"
"""Announced when there may be rows to claim."""


class Dropped(StrEnum):
    """Why the rest of a reply is not wanted. The value is what its row's `error` then holds."""

    STOPPED = "dropped: stopped by /stop"
    DELETED = "dropped: its session was deleted"


_OPEN = "state <> 'done' AND state = 'open'"  # the first test picks the partial index of unfinished rows
_STILL_OPEN = "id = ? AND state = 'open'"
_CLAIMED_COLUMNS = """id, claims, stored_at, retried_at, error, body,
    coalesce((SELECT so_far FROM receipts WHERE outbox_id = outbox.id), outbox.receipts)"""

_ADD = Batch(
    """INSERT INTO outbox (id, account_id, chat_id, send_key, holder, claims, body, stored_at, state)
    VALUES {rows} ON CONFLICT DO NOTHING""",
    "(?, ?, ?, ?, ?, ?, ?, ?, 'open')",
    present=Batch("SELECT id FROM outbox WHERE id IN ({rows})"),
)
_ADD_DEAD = """INSERT INTO outbox (id, account_id, chat_id, send_key, holder, claims, body, stored_at, state, error)
    VALUES (?, ?, ?, ?, '', 0, ?, ?, 'dead', ?) ON CONFLICT DO NOTHING"""
# Setting the id makes SQLite move the row. Shrunk in place, it would keep the page that its body had filled.
_DONE = Batch(
    """WITH new (id, receipts, trace) AS (VALUES {rows})
    UPDATE outbox SET id = new.id, state = 'done', body = NULL, error = NULL, receipts = new.receipts, trace = new.trace
    FROM new WHERE outbox.id = new.id AND outbox.body IS NOT NULL""",
    "(CAST(? AS BIGINT), CAST(? AS BLOB), CAST(? AS BLOB))",
)
_DEAD = f"UPDATE outbox SET state = 'dead', receipts = ?, error = ?, doubt_since = ?, trace = ? WHERE {_STILL_OPEN}"
_DROPPED = f"UPDATE outbox SET state = 'done', body = NULL, receipts = ?, error = ?, trace = ? WHERE {_STILL_OPEN}"
_LAST_ERROR = f"UPDATE outbox SET error = ?, trace = ? WHERE {_STILL_OPEN} AND coalesce(error, '') <> ?"
# Until the end, receipts have a table of their own. Otherwise each would rewrite a row that holds the whole reply.
_RECEIPTS = Batch(
    """INSERT INTO receipts (outbox_id, so_far) VALUES {rows}
    ON CONFLICT (outbox_id) DO UPDATE SET so_far = excluded.so_far""",
    "(?, ?)",
)
_DELETE_RECEIPTS = Batch("DELETE FROM receipts WHERE outbox_id IN ({rows})")
_ADD_FILE = "INSERT INTO files (outbox_id, ordinal, data) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"

_encode = msgspec.json.Encoder().encode


class ClaimedRow(NamedTuple):
    """An open row that this process has taken from the store."""

    id: int
    claims: int
    stored_at: float | None
    retried_at: float | None
    error: str | None
    body: bytes
    receipts: bytes | None


def add(commit: Commit, id: int, to: Address, key: str | None, holder: str, body: bytes, at: float) -> None:
    """`holder` is this process if it sends the reply itself, and else ''. A repeated `key` is in `commit.skipped`."""
    commit.add(_ADD, id, to.account_id, to.chat_id, key, holder, 1 if holder else 0, body, at)


def add_dead(commit: Commit, id: int, to: Address, key: str | None, body: bytes, at: float, error: str) -> None:
    commit.add(_ADD_DEAD, id, to.account_id, to.chat_id, key, body, at, error)


def rewrite(commit: Commit, id: int, body: bytes) -> Commit:
    return commit.add(f"UPDATE outbox SET body = ? WHERE {_STILL_OPEN}", body, id)


def note_error(store: Store, id: int, error: str, steps: Sequence[Step]) -> asyncio.Future[list[Row]]:
    """For `chatspan why`, while the row is still open. It must not overwrite the mark of a `/stop`."""
    return store.write(_LAST_ERROR, error, _encode(steps), id, Dropped.STOPPED.value)


def save_receipts(store: Store, id: int, receipts: Sequence[str]) -> asyncio.Future[list[Row]]:
    return store.write(_RECEIPTS, id, _encode(receipts))


def delete_receipts(commit: Commit, id: int) -> None:
    commit.add(_DELETE_RECEIPTS, id)


def mark_done(commit: Commit, id: int, receipts: Sequence[str], steps: Sequence[Step]) -> Commit:
    return commit.add(_DONE, id, _encode(receipts), _encode(steps))


def mark_dead(
    commit: Commit, id: int, receipts: Sequence[str], error: str, doubt_since: float | None, steps: Sequence[Step]
) -> None:
    commit.add(_DEAD, _encode(receipts), error, doubt_since, _encode(steps), id)


def mark_dropped(commit: Commit, id: int, receipts: Sequence[str], why: Dropped, steps: Sequence[Step]) -> None:
    commit.add(_DROPPED, _encode(receipts), why.value, _encode(steps), id)


def mark_unreadable(store: Store, id: int, error: str) -> None:
    store.write(f"UPDATE outbox SET state = 'dead', error = ? WHERE {_STILL_OPEN}", error, id)


def mark_untouched(store: Store, id: int) -> None:
    """No send of it is in doubt, so its next holder need not suppose that one is."""
    store.write("UPDATE outbox SET claims = 0 WHERE id = ?", id)


def ask_to_stop(commit: Commit, id: int) -> None:
    """The row stays open until its holder has ended it, since only that one knows what has arrived."""
    commit.add(f"UPDATE outbox SET error = ? WHERE {_STILL_OPEN}", Dropped.STOPPED.value, id)


def erase(commit: Commit, id: int) -> None:
    """Remove all of an unfinished reply's content, whoever holds it."""
    commit.add("UPDATE outbox SET state = 'done', body = NULL, error = ? WHERE id = ?", Dropped.DELETED.value, id)
    delete_receipts(commit, id)
    delete_files(commit, id)


async def why_dropped(store: Store, id: int) -> Dropped | None:
    """For the holder of a row: whether someone has stopped or erased it meanwhile."""
    for state, error in await store.query("SELECT state, error FROM outbox WHERE id = ?", id):
        if error == Dropped.STOPPED:
            return Dropped.STOPPED
        if state == "done":
            return Dropped.DELETED
    return None


async def is_undelivered(store: Store, id: int) -> bool:
    """It is waiting, dead or dropped. A delivery with no row was made by a `reply_dispatch` handler."""
    return bool(await store.query("SELECT 1 FROM outbox WHERE id = ? AND (state <> 'done' OR error IS NOT NULL)", id))


async def failure_of(store: Store, id: int) -> tuple[str, float | None] | None:
    """A dead letter's error, and since when it may have arrived all the same."""
    rows = await store.query("SELECT error, doubt_since FROM outbox WHERE id = ? AND state = 'dead'", id)
    return rows[0] if rows else None


def exists(id_column: str, condition: str = "TRUE") -> str:
    """For another table's SQL: the row that this column refers to is stored, and meets the condition."""
    return f"EXISTS (SELECT 1 FROM outbox WHERE outbox.id = {id_column} AND {condition})"


async def waiting_for(store: Store, to: Address) -> list[tuple[int, bytes]]:
    """The id and body of each open row for this chat, with all its threads."""
    sql = f"SELECT id, body FROM outbox WHERE {_OPEN} AND account_id = ? AND chat_id = ?"
    return await store.query(sql, to.account_id, to.chat_id)


async def unfinished_after(store: Store, id: int, limit: int) -> list[tuple[int, str, str, str, bytes]]:
    """A page of open and dead rows: the id, account, chat, state and body of each."""
    sql = "SELECT id, account_id, chat_id, state, body FROM outbox WHERE state <> 'done' AND id > ? ORDER BY id LIMIT ?"
    return await store.query(sql, id, limit)


def add_file(commit: Commit, id: int, ordinal: int, data: bytes) -> None:
    commit.add(_ADD_FILE, id, ordinal, data)


async def read_file(store: Store, id: int, ordinal: int) -> bytes | None:
    rows = await store.query("SELECT data FROM files WHERE outbox_id = ? AND ordinal = ?", id, ordinal)
    return rows[0][0] if rows else None


def delete_files(commit: Commit, id: int) -> None:
    commit.add("DELETE FROM files WHERE outbox_id = ?", id)


async def ids_of_stray_files(store: Store) -> list[int]:
    """A repeated send stores its files again, though its row is skipped. Nothing says whose those are."""
    unfinished = exists("files.outbox_id", "outbox.state <> 'done'")
    return [id for (id,) in await store.query(f"SELECT DISTINCT outbox_id FROM files WHERE NOT {unfinished}")]


async def latest_id(store: Store) -> int:
    return (await store.query("SELECT max(id) FROM outbox"))[0][0] or 0


async def oldest_unfinished_id(store: Store) -> int | None:
    oldest: int | None = (await store.query("SELECT min(id) FROM outbox WHERE state <> 'done'"))[0][0]
    return oldest


async def has_unclaimed(store: Store, holder: str) -> bool:
    return bool(await store.query(f"SELECT 1 FROM outbox WHERE {_OPEN} AND holder <> ? LIMIT 1", holder))


def claim_all(commit: Commit, holder: str) -> Commit:
    """For a store's only gateway, which knows that any other holder is gone. `commit.rows` are `ClaimedRow`s."""
    sql = (
        f"UPDATE outbox SET holder = ?, claims = claims + 1 WHERE {_OPEN} AND holder <> ? RETURNING {_CLAIMED_COLUMNS}"
    )
    return commit.add(sql, holder, holder)


def spans_before(store: Store, before: float) -> AsyncIterator[Span]:
    """The rows that were stored before this time, in batches for `delete_finished`."""
    return spans(store, "outbox", "stored_at", before)


async def delete_finished(
    store: Store, first: float, last: float, state: str, before: float, keep_keys_from: int | None = None
) -> None:
    """Delete the done or the dead rows of one span, but for those that were retried since `before`.

    Rows that have a send key are also kept if their id is `keep_keys_from` or later.
    """
    sql = "DELETE FROM outbox WHERE stored_at BETWEEN ? AND ? AND state = ? AND coalesce(retried_at, 0) < ?"
    if keep_keys_from is None:
        await store.write(sql, first, last, state, before)
    else:
        await store.write(f"{sql} AND (send_key IS NULL OR id < ?)", first, last, state, before, keep_keys_from)


# For an operator. A retried reply counts as never claimed, so it is sent even where one in doubt would not be.
QUEUE = QueueTable(
    name="outbox",
    place="account_id || ':' || chat_id",
    reason="error",
    content="body",
    on_retry="holder = '', claims = 0, error = NULL, retried_at = ?",
    on_drop="body = NULL, error = 'dropped: ' || error",
    dependents="files WHERE outbox_id",
)


class ReplyRow(NamedTuple):
    """How the delivery of a reply stands."""

    id: int
    stored_at: float | None
    account_id: str
    chat_id: str
    state: str
    error: str | None
    trace: bytes | None


_SELECT_REPLY = f"SELECT {', '.join(ReplyRow._fields)} FROM outbox"


async def find(store: Store, id: int) -> ReplyRow | None:
    rows = await store.query(f"{_SELECT_REPLY} WHERE id = ?", id)
    return ReplyRow(*rows[0]) if rows else None


async def first_waiting(store: Store, account_id: str, chat_id: str) -> ReplyRow | None:
    """The reply that the chat's other open replies wait behind."""
    sql = f"{_SELECT_REPLY} WHERE {_OPEN} AND account_id = ? AND chat_id = ? ORDER BY id LIMIT 1"
    rows = await store.query(sql, account_id, chat_id)
    return ReplyRow(*rows[0]) if rows else None


async def has_unfinished(store: Store, place: str) -> bool:
    """`place` is "account:chat"."""
    return bool(await store.query(f"SELECT 1 FROM outbox WHERE state <> 'done' AND {QUEUE.place} = ? LIMIT 1", place))


# With several nodes. This SQL is PostgreSQL's own; the inbox's module says why its conditions are spelt so.
LATEST_ID = "(SELECT max(id) FROM outbox)"
OPEN_ELSEWHERE = f"SELECT 1 FROM outbox WHERE {_OPEN} AND holder <> ?"
_ACCOUNT_LEASED = "EXISTS (SELECT 1 FROM leases WHERE kind = 'account' AND name = account_id OFFSET 0)"
_CLAIM_LEASED = f"""UPDATE outbox SET holder = ?, claims = claims + 1 WHERE holder || state = 'open'
    AND (account_id = ANY(?) OR (account_id <> ALL(?) AND NOT {_ACCOUNT_LEASED})) RETURNING {_CLAIMED_COLUMNS}"""


def claim_leased(commit: Commit, node: str, leased: list[str], known: list[str]) -> Commit:
    """Take the rows of this node's accounts, and those of accounts that no node has, to make dead letters of them."""
    return commit.add(_CLAIM_LEASED, node, leased, known)


def release_all(commit: Commit, node: str) -> None:
    """Offer a node's open rows to the others, provided that its row in `nodes` is gone."""
    gone = "NOT EXISTS (SELECT 1 FROM nodes WHERE nodes.id = holder)"
    commit.add(f"UPDATE outbox SET holder = '' WHERE {_OPEN} AND holder = ? AND {gone}", node)


def open_by_account(store: Store) -> asyncio.Future[list[Row]]:
    return store.query(f"SELECT account_id, count(*) FROM outbox WHERE {_OPEN} GROUP BY account_id")


def full_chats(store: Store, limit: int) -> asyncio.Future[list[Row]]:
    """The account and chat of each that has this many replies waiting."""
    return store.query(
        f"SELECT account_id, chat_id FROM outbox WHERE {_OPEN} GROUP BY 1, 2 HAVING count(*) >= ?", limit
    )


async def has_waiting(store: Store, to: Address) -> bool:
    sql = "SELECT 1 FROM outbox WHERE state LIKE 'open' AND account_id = ? AND chat_id = ? LIMIT 1"
    return bool(await store.query(sql, to.account_id, to.chat_id))

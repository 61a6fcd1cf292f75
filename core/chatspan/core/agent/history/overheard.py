"""A group's recent unaddressed messages, which the next turn is given as context."""

from collections.abc import Sequence

from chatspan.core.agent.prompt import Piece
from chatspan.core.base import clock
from chatspan.core.store import Batch, Commit, Store

_ADD = Batch(
    "INSERT INTO overheard (session_key, id, line, stored_at) VALUES {rows} ON CONFLICT DO NOTHING", "(?, ?, ?, ?)"
)
_PRUNE = """DELETE FROM overheard WHERE session_key = ?
    AND id <= (SELECT id FROM overheard WHERE session_key = ? ORDER BY id DESC LIMIT 1 OFFSET ?)"""
_LINES = Batch("SELECT session_key, id, line FROM overheard WHERE session_key IN ({rows}) ORDER BY id")


def add(commit: Commit, session_key: str, id: int, line: str, limit: int, *, prune: bool) -> None:
    """`id` is that of the message's inbox row. Pruning to `limit` lines costs a statement, so not every call does."""
    if prune:
        commit.add(_PRUNE, session_key, session_key, limit)
    commit.add(_ADD, session_key, id, line.encode(), clock.stamp())


async def lines_before(store: Store, session_key: str, id: int, limit: int) -> list[Piece]:
    """Later lines are left for the next turn, even if they have been stored while this one waited."""
    rows = await store.query(_LINES, session_key) if limit else []
    return [Piece(line.decode(), row_id) for _, row_id, line in rows if row_id < id][-limit:]


def forget_before(commit: Commit, session_key: str, id: int, keep: Sequence[int]) -> None:
    but_for = f" AND id NOT IN ({', '.join('?' * len(keep))})" if keep else ""
    commit.add(f"DELETE FROM overheard WHERE session_key = ? AND id < ?{but_for}", session_key, id, *keep)


def forget_all(commit: Commit, session_key: str) -> None:
    commit.add("DELETE FROM overheard WHERE session_key = ?", session_key)

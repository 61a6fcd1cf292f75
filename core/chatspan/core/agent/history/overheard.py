"""A group's recent unaddressed messages, which the next turn is given as context."""

from typing import TYPE_CHECKING

from chatspan.core.agent.prompt import Piece, overheard_line
from chatspan.core.base import clock
from chatspan.core.store import Batch, Commit, Store
from chatspan.sdk import InboundEvent

if TYPE_CHECKING:
    from chatspan.core.inbound.session import Session

_ADD = Batch(
    "INSERT INTO overheard (session_key, id, line, stored_at) VALUES {rows} ON CONFLICT DO NOTHING", "(?, ?, ?, ?)"
)
_PRUNE = """DELETE FROM overheard WHERE session_key = ?
    AND id <= (SELECT id FROM overheard WHERE session_key = ? ORDER BY id DESC LIMIT 1 OFFSET ?)"""
_LINES = Batch("SELECT session_key, id, line FROM overheard WHERE session_key IN ({rows}) ORDER BY id")
_FORGET = "DELETE FROM overheard WHERE session_key = ? AND id < ?"


def add(session: "Session", commit: Commit, id: int, event: InboundEvent, limit: int) -> None:
    if limit:
        if session.overheard % limit == 0:
            commit.add(_PRUNE, session.key, session.key, limit)
        session.overheard += 1
        commit.add(
            _ADD, session.key, id, session.runtime.secrets.scrub_text(overheard_line(event)).encode(), clock.stamp()
        )


async def lines_before(store: Store, session_key: str, id: int, limit: int) -> list[Piece]:
    rows = await store.query(_LINES, session_key) if limit else []
    return [Piece(line.decode(), heard) for _, heard, line in rows if heard < id][-limit:]


def forget_before(commit: Commit, session_key: str, id: int) -> None:
    commit.add(_FORGET, session_key, id)

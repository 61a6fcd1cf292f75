"""Moving turns and plugin state from one session to another, when an identity link changes.

Only a session's own turn may change it, and the two sessions may be on different nodes. So a move has two steps, each a
task with one commit. The first puts the rows under a staging key, and the second merges them into their new session.
"""

import asyncio
import logging
import time
from collections.abc import Sequence

import msgspec

from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.base.checks import MALFORMED
from chatspan.core.base.progress import Shutdown
from chatspan.core.inbound.session import Session
from chatspan.core.store import Commit, Store
from chatspan.core.store import inbox as inbox_table
from chatspan.core.store import sessions as sessions_table
from chatspan.core.store.inbox import Task, add_task
from chatspan.core.store.sessions import SessionRecord
from chatspan.sdk import Message, Record

log = logging.getLogger("chatspan")

MOVE_OUT = "link_out"
MOVE_IN = "link_in"
STAGED = "@moving"
WAIT_SECONDS = 30
"""How long a session's events wait for what is on its way there. If it comes later, it is merged then."""
_LIVE = ""
"""Under a staging key, the `session_id` of the turns that the agent was still given."""
_PAGE = 500
_POLL_SECONDS = 0.02
_STATE_TABLES = ("extensions", "injections")

_TURNS = f"""SELECT id, session_id, member, messages FROM history WHERE session_key = ? AND id > ?
    ORDER BY id LIMIT {_PAGE}"""
_STAGE_TURN = "UPDATE history SET session_key = ?, session_id = ?, member = ? WHERE id = ?"
_STAGE_OWN = "UPDATE {table} SET session_key = ? WHERE session_key = ? AND member = ?"
_STAGE_REST = "UPDATE {table} SET session_key = ?, member = coalesce(?, member) WHERE session_key = ?"
_NOT_THEIRS = "UPDATE links SET chat_key = '' WHERE chat_key = ?"
_HAS_STATE = """SELECT 1 FROM extensions WHERE session_key = ? AND {0}
    UNION ALL SELECT 1 FROM injections WHERE session_key = ? AND {0} LIMIT 1"""

_LIVE_TURNS = "SELECT stored_at, id FROM history WHERE session_key = ? AND id >= ?"
_STAGED_LIVE_TURNS = f"SELECT stored_at, id FROM history WHERE session_key = ? AND session_id = '{_LIVE}'"
_NEWEST = "SELECT coalesce(max(id), 0) FROM history WHERE session_key = ?"
_RENUMBER = "UPDATE history SET id = ?, session_id = ? WHERE id = ?"
_MOVE_ALL = "UPDATE {table} SET session_key = ? WHERE session_key = ?"
_MOVE_EXTENSIONS = """UPDATE extensions SET session_key = ? WHERE session_key = ? AND NOT EXISTS (
    SELECT 1 FROM extensions AS other
    WHERE other.session_key = ? AND other.plugin_id = extensions.plugin_id AND other.name = extensions.name)"""
_FREE_KEYS = """UPDATE injections SET idempotency_key = NULL WHERE session_key = ? AND EXISTS (
    SELECT 1 FROM injections AS other WHERE other.session_key = ?
    AND other.plugin_id = injections.plugin_id AND other.idempotency_key = injections.idempotency_key)"""

_decode_turn = msgspec.json.Decoder(tuple[Message, ...]).decode


class Move(Record):
    """What leaves a session, and for which others."""

    members: tuple[str, ...]
    """All who have had the session, as "account:sender"."""
    going: dict[str, str]
    """Those who leave, and the session that each goes to."""
    other_turns_to: str
    """For turns that belong to no single member, such as summaries."""
    other_state_to: str | None
    """For plugin state that no member brought along. With `None` it stays, and the session goes on."""
    unused_to: str
    """Keeps an extension for which the new session has a value already."""

    def destinations(self) -> set[str]:
        return {*self.going.values(), self.other_turns_to, self.other_state_to or self.other_turns_to}


class _Staged(msgspec.Struct):
    key: str
    record: SessionRecord
    """Its `previous_id` holds the move's `unused_to`."""


class Moves:
    def __init__(self, store: Store, lifecycle: Lifecycle, shutdown: Shutdown) -> None:
        self._store = store
        self._lifecycle = lifecycle
        self._shutdown = shutdown

    async def move_out(self, session: Session, move_id: int, task: Task, commit: Commit) -> None:
        """The first step: stage what leaves the session, and queue the second step for each that gets something."""
        move = msgspec.convert(task.data["move"], Move)
        record = await session.history.load()
        counts = await self._stage_turns(session.key, record, move_id, move, commit)
        if counts is None:
            return
        for to in await self._stage_state(session.key, move_id, move, commit):
            counts.setdefault(to, 0)

        for to, count in counts.items():
            staged = SessionRecord(_LIVE, record.started_at, record.updated_at, message_count=count)
            staged.previous_id = move.unused_to
            sessions_table.add_if_absent(commit, _staging_key(move_id, to), staged)
            add_task(self._store, commit, to, Task(MOVE_IN, data={"moves": [move_id]}))
        if move.other_state_to:
            sessions_table.delete(commit, session.key)
        else:
            record.message_count = max(0, record.message_count - sum(counts.values()))
            record.address = None  # it may be the chat of the one who leaves
            self._save(session, record, commit)
        session.drop_history()

    async def await_arrival(self, session: Session, move_ids: Sequence[int]) -> None:
        """Hold up the session's intake until these moves are in, so that its next row finds what they bring."""
        if not move_ids:
            return
        give_up_at = time.monotonic() + WAIT_SECONDS
        pending = list(move_ids)
        while time.monotonic() < give_up_at and not (session.parked or self._shutdown.closing):
            pending = [id for id in pending if await inbox_table.is_open(self._store, id)]
            if not (pending or session.has_turns):
                commit = self._store.commit()
                await self.move_in(session, move_ids, commit)
                await commit.apply()
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def move_in(self, session: Session, move_ids: Sequence[int], commit: Commit) -> None:
        """The second step: merge whatever these moves have staged for the session. Doing it again finds nothing."""
        store = self._store
        key = session.key
        arrived = []
        for id in move_ids:
            staging_key = _staging_key(id, key)
            if staged_record := await sessions_table.load(store, staging_key):
                arrived.append(_Staged(staging_key, staged_record))
        if not arrived:
            return
        record = await session.history.load()
        live = await store.query(_LIVE_TURNS, key, record.first_turn) if record.first_turn is not None else []
        # Where two have the same extension, the value from the session that was active last is taken.
        for staged in sorted(arrived, key=lambda each: -each.record.updated_at):
            live += await store.query(_STAGED_LIVE_TURNS, staged.key)
            store.ids.follow((await store.query(_NEWEST, staged.key))[0][0])
            _move_rows(commit, staged, key)
            record.message_count += staged.record.message_count
            if started_at := staged.record.started_at:
                record.start_is_due = record.start_is_due or not record.started_at
                record.started_at = min(started_at, record.started_at or started_at)

        # The agent is given every turn from `first_turn` on. New ids put the live turns in the order of their times,
        # and above the turns of ended conversations, which must not come back.
        new_ids = []
        for _, id in sorted(live):
            new_ids.append(store.ids.next())
            commit.add(_RENUMBER, new_ids[-1], record.session_id, id)
        if new_ids:
            record.first_turn = new_ids[0]
            record.last_turn = new_ids[-1]
        self._save(session, record, commit)
        session.drop_history()

    async def _stage_turns(
        self, key: str, record: SessionRecord, move_id: int, move: Move, commit: Commit
    ) -> dict[str, int] | None:
        """Gives, for each session that gets turns, how many of their messages are in the present conversation.

        Gives `None`, and stages nothing, if what was taken for a member's direct chat is a group with the same id.
        """
        only_member = _only_member(move)
        counts: dict[str, int] = {}
        writes = []
        last = 0
        while rows := await self._store.query(_TURNS, key, last):
            last = rows[-1][0]
            for id, session_id, brought_by, stored in rows:
                messages = _readable(stored)
                senders = {each.sender_id for each in messages if each.sender_id}
                if only_member and not key.startswith("@") and senders - {only_member.partition(":")[2]}:
                    log.warning(
                        "Others than %s have written in %s, so its history stays out of the link.", only_member, key
                    )
                    commit.add(_NOT_THEIRS, key)
                    return None
                member = only_member or _author(move.members, brought_by, senders)
                to = move.going.get(member) if member else move.other_turns_to
                if not to:
                    continue
                counts.setdefault(to, 0)
                is_live = record.first_turn is not None and id >= record.first_turn
                if is_live:
                    counts[to] += len(messages)
                writes.append((_staging_key(move_id, to), _LIVE if is_live else session_id, member or brought_by, id))
        for write in writes:
            commit.add(_STAGE_TURN, *write)
        return counts

    async def _stage_state(self, key: str, move_id: int, move: Move, commit: Commit) -> list[str]:
        """Stage the plugins' extensions and injections, and give the sessions that get some."""
        destinations = []
        for member, to in move.going.items():
            if await self._store.query(_HAS_STATE.format("member = ?"), key, member, key, member):
                destinations.append(to)
                for table in _STATE_TABLES:
                    commit.add(_STAGE_OWN.format(table=table), _staging_key(move_id, to), key, member)
        if move.other_state_to and await _has_other_state(self._store, key, move):
            destinations.append(move.other_state_to)
            staging_key = _staging_key(move_id, move.other_state_to)
            for table in _STATE_TABLES:
                commit.add(_STAGE_REST.format(table=table), staging_key, _only_member(move), key)
        return destinations

    def _save(self, session: Session, record: SessionRecord, commit: Commit) -> None:
        record.context_tokens = 0  # the model counted another set of turns
        self._lifecycle.save_between_turns(session, commit)


def _move_rows(commit: Commit, staged: _Staged, key: str) -> None:
    commit.add(_MOVE_ALL.format(table="history"), key, staged.key)
    for destination in (key, staged.record.previous_id):
        commit.add(_MOVE_EXTENSIONS, destination, staged.key, destination)
    commit.add("DELETE FROM extensions WHERE session_key = ?", staged.key)
    commit.add(_FREE_KEYS, staged.key, key)
    commit.add(_MOVE_ALL.format(table="injections"), key, staged.key)
    sessions_table.delete(commit, staged.key)


def _only_member(move: Move) -> str | None:
    return move.members[0] if len(move.members) == 1 else None


def _readable(stored: bytes) -> tuple[Message, ...]:
    try:
        return _decode_turn(stored)
    except MALFORMED:
        return ()


def _author(members: Sequence[str], brought_by: str | None, senders: set[str]) -> str | None:
    """The one member whose turn it is, if that is certain."""
    if brought_by in members:
        return brought_by
    matching = [member for member in members if {member.partition(":")[2]} == senders]
    return matching[0] if len(matching) == 1 else None


async def _has_other_state(store: Store, key: str, move: Move) -> bool:
    sql = """SELECT member FROM extensions WHERE session_key = ?
        UNION SELECT member FROM injections WHERE session_key = ?"""
    return any(member not in move.going for (member,) in await store.query(sql, key, key))


def _staging_key(move_id: int, destination: str) -> str:
    return f"{STAGED}{move_id}:{destination}"

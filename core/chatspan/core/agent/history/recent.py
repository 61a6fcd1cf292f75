"""A session's record, and the recent turns that fit its context. Whole turns are kept or left behind."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import msgspec

from chatspan.core.base import clock
from chatspan.core.base.checks import MALFORMED
from chatspan.core.store import Batch, Commit, Store
from chatspan.core.store import sessions as sessions_table
from chatspan.core.store.sessions import SessionRecord
from chatspan.sdk import Message, SessionEndReason

from .visibility import Viewer, for_model, is_public, visible_in_turn

log = logging.getLogger("chatspan")

_TURNS = "SELECT id, messages FROM history WHERE session_key = ? AND id >= ? ORDER BY id"
_ADD_TURN = Batch(
    "INSERT INTO history (id, session_key, session_id, messages, stored_at) VALUES {rows} ON CONFLICT DO NOTHING",
    "(?, ?, ?, ?, ?)",
)
_REWRITE_TURN = "UPDATE history SET messages = ? WHERE id = ?"

_encode = msgspec.json.Encoder().encode
_decode_turn = msgspec.json.Decoder(tuple[Message, ...]).decode


class StoredTurn(msgspec.Struct):
    id: int
    messages: tuple[Message, ...]
    tokens: int
    escaped: tuple[Message, ...]
    """The messages as a model is given them."""
    is_public: bool
    """Every viewer sees all of it."""

    @classmethod
    def of(cls, id: int, messages: tuple[Message, ...]) -> "StoredTurn":
        return cls(id, messages, tokens_of(messages), for_model(messages), is_public(messages))

    def visible_to(self, viewer: Viewer) -> Sequence[Message]:
        return self.escaped if self.is_public else visible_in_turn(self.escaped, viewer)


def tokens_in(text: str) -> int:
    """An estimate that errs high: about four bytes a token in English, fewer in other scripts."""
    if text.isascii():
        return len(text) * 2 // 7 + 4
    return len(text.encode(errors="replace")) // 3 + 4


def tokens_of(messages: Iterable[Message]) -> int:
    total = 0
    for message in messages:
        total += tokens_in(message.content)
        for call in message.tool_calls:
            total += tokens_in(call.arguments) + 10
    return total


class History:
    """Changes are made here at once, and reach the store with the commit that they are given.

    If that commit fails, this object is ahead of the store, and its session must replace it with a new one.
    """

    __slots__ = ("_loaded", "_store", "has_private_turns", "key", "record", "tokens", "turns")

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._loaded = False
        self.key = key
        self.record: SessionRecord | None = None
        self.turns: list[StoredTurn] = []
        self.tokens = 0
        self.has_private_turns = False
        """While it is false, every viewer sees the same. It may stay true after such turns have been left behind."""

    async def load_record(self) -> SessionRecord:
        """The record alone, which is all that a command needs."""
        stored = await sessions_table.load(self._store, self.key)
        if self.record is None:  # another task may have loaded and changed it meanwhile
            self.record = stored or SessionRecord(secrets.token_hex(8))
            self._store.ids.follow(self.record.last_turn)
        return self.record

    async def load(self) -> SessionRecord:
        record = self.record or await self.load_record()
        if not self._loaded and record.first_turn is not None:
            for id, stored in await self._store.query(_TURNS, self.key, record.first_turn):
                try:
                    self._keep(id, _decode_turn(stored))
                except MALFORMED as error:
                    log.error("Turn %s of %s cannot be read, and is left out: %s", id, self.key, error)
        self._loaded = True
        return record

    def messages(self) -> tuple[Message, ...]:
        """All of it, as it is stored. An agent is given `visible_to` instead."""
        return tuple(chain.from_iterable([turn.messages for turn in self.turns]))

    def visible_to(self, viewer: Callable[[], Viewer], max_tokens: int | None = None) -> tuple[Message, ...]:
        """With `max_tokens`, only the newest turns that fit. `viewer` is called only if its rights matter."""
        turns = self.turns if max_tokens is None else self.turns[self.first_within(max_tokens) :]
        if not self.has_private_turns:
            return tuple(chain.from_iterable([turn.escaped for turn in turns]))
        rights = viewer()
        return tuple(chain.from_iterable([turn.visible_to(rights) for turn in turns]))

    def first_within(self, tokens: int) -> int:
        """The index of the oldest turn that fits into so many tokens together with all later ones."""
        index = len(self.turns)
        while index and self.turns[index - 1].tokens <= tokens:
            index -= 1
            tokens -= self.turns[index].tokens
        return index

    def add(self, commit: Commit, messages: Sequence[Message]) -> None:
        record = self.record
        assert record and self._loaded
        id = self._store.ids.next()
        commit.add(_ADD_TURN, id, self.key, record.session_id, _encode(messages), clock.stamp())
        self._keep(id, tuple(messages))
        record.first_turn = self.turns[0].id
        record.last_turn = id
        record.message_count += len(messages)

    def rewrite(self, commit: Commit, turn: StoredTurn, messages: tuple[Message, ...]) -> None:
        assert self.record
        commit.add(_REWRITE_TURN, _encode(messages), turn.id)
        rewritten = StoredTurn.of(turn.id, messages)
        self.turns[self.turns.index(turn)] = rewritten
        self.tokens += rewritten.tokens - turn.tokens
        self.record.message_count += len(messages) - len(turn.messages)

    def trim(self, tokens: int) -> None:
        """Leave the oldest turns behind until the rest fit. They stay in the store."""
        assert self.record
        while self.turns and self.tokens > tokens:
            self.tokens -= self.turns.pop(0).tokens
        self.record.first_turn = self.turns[0].id if self.turns else None

    def start_over(self, reason: SessionEndReason) -> SessionRecord:
        old = self.record
        assert old
        self.record = SessionRecord(
            secrets.token_hex(8),
            last_turn=old.last_turn,
            address=old.address,
            bot_turns=old.bot_turns,
            daily_checked_at=old.daily_checked_at,
            previous_id=old.session_id if old.started_at else old.previous_id,
            previous_end=reason,
        )
        self.turns = []
        self.tokens = 0
        self.has_private_turns = False
        self._loaded = True
        return self.record

    def save(self, commit: Commit) -> None:
        assert self.record
        self.record.updated_at = time.time()
        sessions_table.save(commit, self.key, self.record)

    def delete(self, commit: Commit) -> None:
        """Remove the record and every turn, also those of conversations that have ended."""
        commit.add("DELETE FROM history WHERE session_key = ?", self.key)
        sessions_table.delete(commit, self.key)

    def _keep(self, id: int, messages: tuple[Message, ...]) -> None:
        turn = StoredTurn.of(id, messages)
        self.turns.append(turn)
        self.tokens += turn.tokens
        if not turn.is_public:
            self.has_private_turns = True

"""A session's record, and the recent turns that fit its context. Whole turns are kept or left behind."""

import logging
import secrets
import time
from collections.abc import Iterable, Sequence
from itertools import chain

import msgspec

from chatspan.core.base import clock
from chatspan.core.base.checks import MALFORMED
from chatspan.core.store import Batch, Commit, Store
from chatspan.sdk import Address, Message, SessionEndReason

from .visibility import Viewer, for_model, is_public, visible_in_turn

log = logging.getLogger("chatspan")

_RECORD = Batch("SELECT session_key, record FROM sessions WHERE session_key IN ({rows})")
_SAVE = Batch(
    """INSERT INTO sessions VALUES {rows}
    ON CONFLICT (session_key) DO UPDATE SET updated_at = excluded.updated_at, record = excluded.record""",
    "(?, ?, ?)",
    key_columns=1,
)
_TURNS = "SELECT id, messages FROM history WHERE session_key = ? AND id >= ? ORDER BY id"
_ADD_TURN = Batch(
    "INSERT INTO history (id, session_key, session_id, messages, stored_at) VALUES {rows} ON CONFLICT DO NOTHING",
    "(?, ?, ?, ?, ?)",
)
_REWRITE_TURN = "UPDATE history SET messages = ? WHERE id = ?"

_encode = msgspec.json.Encoder().encode
_decode_turn = msgspec.json.Decoder(tuple[Message, ...]).decode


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
    previous_id: str | None = None
    previous_end: SessionEndReason = "new"
    bot_turns: int = 0
    start_is_due: bool = False
    """It was saved outside a turn while plugins took it for ended, so its next turn still fires `session_start`."""


class StoredTurn(msgspec.Struct):
    id: int
    messages: tuple[Message, ...]
    tokens: int
    escaped: tuple[Message, ...]
    """The messages as a model is given them."""
    is_public: bool

    @classmethod
    def of(cls, id: int, messages: tuple[Message, ...]) -> "StoredTurn":
        return cls(id, messages, tokens_of(messages), for_model(messages), is_public(messages))

    def visible_to(self, viewer: Viewer) -> Sequence[Message]:
        return self.escaped if self.is_public else visible_in_turn(self.escaped, viewer)


def tokens_in(text: str) -> int:
    """An estimate that errs high: about four bytes a token in English, fewer in other scripts."""
    return (len(text) * 2 // 7 if text.isascii() else len(text.encode(errors="replace")) // 3) + 4


def tokens_of(messages: Iterable[Message]) -> int:
    total = 0
    for message in messages:
        total += tokens_in(message.content)
        for call in message.tool_calls:
            total += tokens_in(call.arguments) + 10
    return total


class History:
    """Changes are made here at once, and reach the store with the commit that they are given."""

    __slots__ = ("_loaded", "_store", "key", "record", "tokens", "turns")

    def __init__(self, store: Store, key: str) -> None:
        self._store, self.key = store, key
        self.record: SessionRecord | None = None
        self.turns: list[StoredTurn] = []
        self.tokens = 0
        self._loaded = False

    async def load_record(self) -> SessionRecord:
        rows = await self._store.query(_RECORD, self.key)
        if self.record is None:
            stored = msgspec.json.decode(rows[0][1], type=SessionRecord) if rows else None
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
        return tuple(chain.from_iterable([turn.messages for turn in self.turns]))

    def visible_to(self, viewer: Viewer, max_tokens: int | None = None) -> tuple[Message, ...]:
        """What an agent is given. With `max_tokens`, only the newest turns that fit."""
        turns = self.turns if max_tokens is None else self.turns[self.first_within(max_tokens) :]
        return tuple(
            chain.from_iterable([turn.escaped if turn.is_public else turn.visible_to(viewer) for turn in turns])
        )

    def first_within(self, tokens: int) -> int:
        """The index of the oldest turn that fits into so many tokens together with all later ones."""
        index = len(self.turns)
        while index and (tokens := tokens - self.turns[index - 1].tokens) >= 0:
            index -= 1
        return index

    def rewrite(self, commit: Commit, turn: StoredTurn, messages: tuple[Message, ...]) -> None:
        assert self.record
        commit.add(_REWRITE_TURN, _encode(messages), turn.id)
        self.turns[self.turns.index(turn)] = rewritten = StoredTurn.of(turn.id, messages)
        self.tokens += rewritten.tokens - turn.tokens
        self.record.message_count += len(messages) - len(turn.messages)

    def add(self, commit: Commit, messages: Sequence[Message]) -> None:
        record, id = self.record, self._store.ids.next()
        assert record and self._loaded
        commit.add(_ADD_TURN, id, self.key, record.session_id, _encode(messages), clock.stamp())
        self._keep(id, tuple(messages))
        record.first_turn, record.last_turn = self.turns[0].id, id
        record.message_count += len(messages)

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
            secrets.token_hex(8), last_turn=old.last_turn, address=old.address, bot_turns=old.bot_turns
        )
        self.record.previous_id = old.session_id if old.started_at else old.previous_id
        self.record.previous_end = reason
        self.turns, self.tokens, self._loaded = [], 0, True
        return self.record

    def save(self, commit: Commit) -> None:
        assert self.record
        self.record.updated_at = time.time()
        commit.add(_SAVE, self.key, self.record.updated_at, _encode(self.record))

    def _keep(self, id: int, messages: tuple[Message, ...]) -> None:
        self.turns.append(turn := StoredTurn.of(id, messages))
        self.tokens += turn.tokens

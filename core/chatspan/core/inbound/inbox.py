"""The `Inbox` that an adapter is given: check access, commit, and only then let it acknowledge."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

import msgspec

from chatspan.core.accounts.access import grant
from chatspan.core.accounts.account import Account
from chatspan.core.accounts.session_keys import SessionKeys
from chatspan.core.base import clock
from chatspan.core.base.checks import MALFORMED
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.base.progress import Progress
from chatspan.core.base.redaction import Secrets
from chatspan.core.store import Commit, Store
from chatspan.core.store import inbox as inbox_table
from chatspan.sdk import InboundEvent, InvalidEvent, RouteHandler

from . import account_state
from .admission import Admission
from .backlog import Backlog
from .item import InboxItem
from .sessions import Sessions
from .settling import Settling

log = logging.getLogger("chatspan")

MAX_EVENT_BYTES = 64 << 20
MAX_CONTENT_CHARS = 1_000_000

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(InboundEvent).decode


class Supervisor(Protocol):
    """What an inbox needs from whoever runs its adapter."""

    on_seen: list[Callable[[str, InboundEvent, Commit], object]]

    def heard_from(self, account: Account) -> None:
        """The adapter has shown that its connection works."""

    def has_ended(self, account: Account) -> None:
        """The account will receive nothing more."""

    def route(self, path: str, handler: RouteHandler, max_bytes: int) -> AbstractAsyncContextManager[None]:
        """Serve a webhook for as long as the context lasts."""


@dataclass(eq=False, repr=False)
class AccountInbox:
    """See `chatspan.sdk.Inbox` for what each method promises."""

    account: Account
    supervisor: Supervisor
    _: KW_ONLY
    store: Store
    secrets: Secrets
    progress: Progress
    admission: Admission
    session_keys: SessionKeys
    sessions: Sessions
    backlog: Backlog
    settling: Settling

    def __post_init__(self) -> None:
        self._queue_for_room = asyncio.Lock()
        self._waiting_for_room = 0

    async def put(
        self, *events: InboundEvent, cursor: str | None = None, marks: Mapping[str, str] | None = None
    ) -> Sequence[InvalidEvent]:
        account = self.account
        checked = []
        malformed = []
        for event in events:
            try:
                checked.append(_checked(event))
            except InvalidEvent as error:
                malformed.append(error)
                self._set_malformed_aside(event, error)
        if self._waiting_for_room or not self.backlog.has_room(account.id):
            await self._wait_for_room()
        if events and account.alive_within is None:  # an adapter with no heartbeat shows life by its events
            self.supervisor.heard_from(account)

        # The events and the cursor go into one commit, so that no restart finds a cursor past an unstored event.
        commit = self.store.commit()
        holder = self.backlog.holder
        stored_at = clock.stamp()
        admitted_count = 0
        items = []
        for event, body in checked:
            for listener in self.supervisor.on_seen:
                listener(account.id, event, commit)
            admitted = self.admission.admit(account, event, commit)
            if admitted is None:
                continue
            if admitted is not event:
                body = _encode(admitted)
            id = self.store.ids.next()
            key = self.session_keys.of_event(account, event)
            inbox_table.add_event(commit, id, account.id, event, body, key, holder, stored_at)
            admitted_count += 1
            if holder:
                items.append(self.sessions.new_item(id, account.id, key, admitted, stored_at))
            if marks:
                self._save_marks(commit, event, marks)
        if cursor is not None:
            account_state.put(commit, account.id, "cursor", cursor)
        if holder:
            commit.then(self._hand_to_sessions, commit, items)
        elif admitted_count:
            self.backlog.left_in_store(account.id, admitted_count)
            self.store.announce(commit, inbox_table.TOPIC)
        if commit.writes:
            await commit.apply()
        return malformed

    def _save_marks(self, commit: Commit, event: InboundEvent, marks: Mapping[str, str]) -> None:
        """Only for an admitted event's chat and thread, so that strangers cannot fill the table."""
        for id in (event.chat.id, event.thread_id):
            if id and id in marks:
                account_state.put(commit, self.account.id, f"mark:{id}", marks[id])

    def _set_malformed_aside(self, event: object, error: InvalidEvent) -> None:
        """Any of its fields may be the wrong one, so its ids are taken with care."""
        chat_id = _id_or_none(getattr(getattr(event, "chat", None), "id", None))
        sender_id = _id_or_none(getattr(getattr(event, "sender", None), "id", None))
        message_id = _id_or_none(getattr(event, "message_id", None))
        problem = self.secrets.storable(error)[:500]
        log.warning("%s: a malformed event was set aside: %s", self.account.id, problem)
        outcome = Outcome(Code.SET_ASIDE, detail=f"it is malformed: {problem}")
        self.admission.record_refusal(self.account.id, outcome, chat_id, sender_id, message_id, each=True)

    def _hand_to_sessions(self, commit: Commit, items: Sequence[InboxItem]) -> None:
        """Once they are stored. The store has skipped those that repeat an earlier event."""
        for item in items:
            if item.id not in commit.skipped:
                self.sessions.add(item)

    async def _wait_for_room(self) -> None:
        """Calls go on in the order in which they came, so that no event overtakes another."""
        self._waiting_for_room += 1
        try:
            async with self._queue_for_room:
                await self.progress.until(lambda: self.backlog.has_room(self.account.id))
        finally:
            self._waiting_for_room -= 1

    async def cursor(self) -> str | None:
        return await self.recall_one("cursor")

    async def remember(self, key: str, value: str | None) -> None:
        await account_state.put(self.store.commit(), self.account.id, key, value).apply()

    async def recall(self) -> dict[str, str]:
        return await account_state.get_all(self.store, self.account.id)

    async def recall_one(self, key: str) -> str | None:
        return await account_state.get(self.store, self.account.id, key)

    async def chat_moved(self, old_id: str, new_id: str) -> None:
        access = self.account.access
        if old_id != new_id and access.moved_to.get(old_id) != new_id:
            access.add("moved", old_id, new_id)
            await grant(self.store, self.store.commit(), self.account.id, "moved", old_id, new_id).apply()

    def set_aside(self, reason: str, *, chat_id: str | None = None, message_id: str | None = None) -> None:
        outcome = Outcome(Code.SET_ASIDE, detail=self.secrets.storable(reason)[:500])
        self.admission.record_refusal(self.account.id, outcome, chat_id, None, message_id)

    def alive(self, *, bot_id: str | None = None, link: str | None = None, within: float | None = None) -> None:
        account = self.account
        account.bot_id = bot_id or account.bot_id
        account.link = link or account.link
        account.alive_within = within or account.alive_within
        self.supervisor.heard_from(account)

    def trouble(self, problem: str) -> None:
        problem = self.secrets.storable(problem)
        if problem != self.account.problem:
            log.warning("%s: %s", self.account.id, problem)
        self.account.problem = problem
        self.progress.notify()

    def route(self, path: str, handler: RouteHandler, *, max_bytes: int = 1 << 20) -> AbstractAsyncContextManager[None]:
        return self.supervisor.route(path, handler, max_bytes)

    async def settled(self) -> None:
        await self.settling.wait()

    def finish(self) -> None:
        self.account.state = "finished"
        self.supervisor.has_ended(self.account)


def _checked(event: InboundEvent) -> tuple[InboundEvent, bytes]:
    """The event as it will be read back after a restart, and its stored form."""
    if not isinstance(event, InboundEvent):
        raise InvalidEvent(f"inbox.put takes InboundEvents, not {type(event).__name__}")
    try:
        body = _encode(event)
        event = _decode(body)
    except msgspec.ValidationError as error:
        raise InvalidEvent(str(error).replace("`$.", "`event.")) from None
    except MALFORMED as error:
        raise InvalidEvent(f"`event.{_unstorable_field(event)}` cannot be stored as JSON: {error}") from None
    if len(event.content) > MAX_CONTENT_CHARS or len(body) > MAX_EVENT_BYTES:
        raise InvalidEvent(f"`event.content` holds at most {MAX_CONTENT_CHARS:,} characters, and an event 64 MiB")
    if event.kind != "message" and event.event_id is None:
        raise InvalidEvent(f'`event.event_id` is needed for kind "{event.kind}", or it would count as a repeat')
    return event, body


def _id_or_none(value: object) -> str | None:
    text = str(value) if isinstance(value, str | int) else ""
    return text[:512] if text and text.isprintable() else None


def _unstorable_field(event: InboundEvent) -> str:
    for name in event.__struct_fields__:
        try:
            _encode(getattr(event, name))
        except MALFORMED:
            return name
    return "metadata"

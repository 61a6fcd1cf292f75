"""The `Inbox` that an adapter is given: check access, commit, and only then let it acknowledge."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING
from urllib.parse import quote

import msgspec

from chatspan.core.accounts.access import NOT_PAIRED, grant
from chatspan.core.base import clock
from chatspan.core.base.checks import MALFORMED
from chatspan.core.store import Batch, Commit
from chatspan.sdk import InboundEvent, InvalidEvent, RouteHandler

from .item import ADD, InboxItem

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account
    from chatspan.core.app.runtime import Runtime

log = logging.getLogger("chatspan")

MAX_EVENT_BYTES = 64 << 20
MAX_CONTENT_CHARS = 1_000_000

_REMEMBER = Batch(
    """INSERT INTO account_state (account_id, name, value) VALUES {rows}
    ON CONFLICT (account_id, name) DO UPDATE SET value = excluded.value""",
    "(?, ?, ?)",
    key_columns=2,
)
_FORGET = "DELETE FROM account_state WHERE account_id = ? AND name = ?"
_RECALL = "SELECT name, value FROM account_state WHERE account_id = ?"

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(InboundEvent).decode


def session_key(account_id: str, chat_id: str, thread_id: str | None = None) -> str:
    """Ids are opaque, so a colon in one is escaped: two chats can never come to share a key."""
    if ":" in chat_id or "%" in chat_id:
        chat_id = quote(chat_id, safe="")
    return f"{account_id}:{chat_id}:{thread_id}" if thread_id else f"{account_id}:{chat_id}"


class AccountInbox:
    """See `chatspan.sdk.Inbox` for what each method promises."""

    def __init__(self, runtime: "Runtime", account: "Account") -> None:
        self._runtime, self._account = runtime, account
        self._line = asyncio.Lock()
        self._waiting = 0

    async def put(
        self, *events: InboundEvent, cursor: str | None = None, marks: Mapping[str, str] | None = None
    ) -> Sequence[InvalidEvent]:
        runtime, account = self._runtime, self._account
        checked = []
        malformed = []
        for event in events:
            try:
                checked.append(_checked(event))
            except InvalidEvent as error:
                malformed.append(error)
                self._set_malformed_aside(event, error)
        if self._waiting or not runtime.placement.has_room(account.id):
            await self._wait_for_room()
        if events and account.alive_within is None:
            account.heard_from()

        commit = runtime.store.commit()
        local = runtime.placement.takes_all_sessions
        holder, claims = (runtime.placement.holder, 1) if local else ("", 0)
        stored_at = clock.stamp()
        works = []
        for event, body in checked:
            for listener in runtime.on_seen:
                listener(account.id, event, commit)
            admitted = self._admit(event, commit)
            if admitted is None:
                continue
            if runtime.secrets.masks_text:
                admitted = self._without_secrets(admitted)
            id, key, chat_id = runtime.store.ids.next(), self._session_of(event), event.chat.id
            body = body if admitted is event else _encode(admitted)
            event_id = event.event_id or event.message_id
            commit.add(ADD, id, account.id, chat_id, event_id, event.message_id, key, holder, claims, body, stored_at)
            works.append(InboxItem(runtime, id, account.id, key, admitted, stored_at))
            if marks:
                for place in (chat_id, event.thread_id):
                    if place and place in marks:
                        commit.add(_REMEMBER, account.id, f"mark:{place}", marks[place])
        if cursor is not None:
            commit.add(_REMEMBER, account.id, "cursor", cursor)
        if local:
            commit.then(self._stored, commit, works)
        elif works:
            runtime.placement.left_in_store(account.id, len(works))
            runtime.store.announce(commit, "inbox")
        if commit.writes:
            await commit.apply()
        return malformed

    def _set_malformed_aside(self, event: object, error: InvalidEvent) -> None:
        """Any of its fields may be the wrong one, so its ids are taken with care."""
        chat_id = _id_or_none(getattr(getattr(event, "chat", None), "id", None))
        sender_id = _id_or_none(getattr(getattr(event, "sender", None), "id", None))
        message_id = _id_or_none(getattr(event, "message_id", None))
        problem = self._runtime.secrets.storable(error)[:500]
        log.warning("%s: a malformed event was set aside: %s", self._account.id, problem)
        self._runtime.pairing.record_refusal(
            self._account.id, f"set aside: it is malformed: {problem}", chat_id, sender_id, message_id, each=True
        )

    def _stored(self, commit: Commit, works: Sequence[InboxItem]) -> None:
        for work in works:
            if work.id not in commit.skipped:
                self._runtime.sessions.add(work)

    async def _wait_for_room(self) -> None:
        self._waiting += 1
        try:
            async with self._line:  # first come, first served
                await self._runtime.until(lambda: self._runtime.placement.has_room(self._account.id))
        finally:
            self._waiting -= 1

    def _admit(self, event: InboundEvent, commit: Commit) -> InboundEvent | None:
        """The one access check, for every kind of event. What it returns holds nothing of a stranger's."""
        runtime, account, access = self._runtime, self._account, self._account.access
        sender, chat = event.sender, event.chat
        if sender.id == account.bot_id:
            return None
        if access.owner_codes and runtime.pairing.claims_ownership(account, event, commit):
            return None
        if reason := access.refusal(event):
            runtime.pairing.record_refusal(account.id, reason, chat.id, sender.id, event.message_id)
            if reason == NOT_PAIRED:
                runtime.pairing.request(account, event)
            return None
        is_new_chat = chat.kind == "direct" and access.direct_chats.get(sender.id) != chat.id
        if is_new_chat and (
            runtime.approvals.may_decide(account, sender.id) or f"{account.id}:{sender.id}" in runtime.setup.links
        ):
            access.add("direct", sender.id, chat.id)
            grant(runtime.store, commit, account.id, "direct", sender.id, chat.id)
        return self._without_excluded_quote(event)

    def _without_excluded_quote(self, event: InboundEvent) -> InboundEvent:
        quoted, account = event.reply_to, self._account
        if quoted is None or quoted.sender is None or quoted.sender.id in (account.bot_id, event.sender.id):
            return event
        if quoted.sender.is_bot and event.chat.kind == "direct":
            return event
        if account.access.excludes(quoted.sender, event.chat, event.thread_id):
            return event.replace(reply_to=quoted.replace(body=None, sender=None))
        return event

    def _without_secrets(self, event: InboundEvent) -> InboundEvent:
        """Someone may paste the bot's own token, which must not reach the store."""
        scrub = self._runtime.secrets.scrub_text
        if (content := scrub(event.content)) != event.content:
            event = event.replace(content=content)
        if (quoted := event.reply_to) and quoted.body and (body := scrub(quoted.body)) != quoted.body:
            event = event.replace(reply_to=quoted.replace(body=body))
        return event

    def _session_of(self, event: InboundEvent) -> str:
        account, links = self._account, self._runtime.setup.links
        if links and event.chat.kind == "direct" and (person := links.get(f"{account.id}:{event.sender.id}")):
            return f"@{person}"
        return session_key(account.id, account.access.first_id.get(event.chat.id, event.chat.id), event.thread_id)

    async def cursor(self) -> str | None:
        return await self.recall_one("cursor")

    async def remember(self, key: str, value: str | None) -> None:
        if value is None:
            await self._runtime.store.write(_FORGET, self._account.id, key)
        else:
            await self._runtime.store.write(_REMEMBER, self._account.id, key, value)

    async def recall(self) -> dict[str, str]:
        return dict(await self._runtime.store.query(_RECALL, self._account.id))

    async def recall_one(self, key: str) -> str | None:
        rows = await self._runtime.store.query(f"{_RECALL} AND name = ?", self._account.id, key)
        return rows[0][1] if rows else None

    async def chat_moved(self, old_id: str, new_id: str) -> None:
        store, access = self._runtime.store, self._account.access
        if old_id != new_id and access.moved_to.get(old_id) != new_id:
            access.add("moved", old_id, new_id)
            await grant(store, store.commit(), self._account.id, "moved", old_id, new_id).apply()

    def set_aside(self, reason: str, *, chat_id: str | None = None, message_id: str | None = None) -> None:
        reason = f"set aside: {self._runtime.secrets.storable(reason)[:500]}"
        self._runtime.pairing.record_refusal(self._account.id, reason, chat_id, None, message_id)

    def alive(self, *, bot_id: str | None = None, link: str | None = None, within: float | None = None) -> None:
        account = self._account
        account.bot_id, account.link = bot_id or account.bot_id, link or account.link
        account.alive_within = within or account.alive_within
        account.heard_from()

    def trouble(self, problem: str) -> None:
        problem = self._runtime.secrets.storable(problem)
        if problem != self._account.problem:
            log.warning("%s: %s", self._account.id, problem)
        self._account.problem = problem
        self._runtime.progressed()

    def route(self, path: str, handler: RouteHandler, *, max_bytes: int = 1 << 20) -> AbstractAsyncContextManager[None]:
        return self._runtime.server.route(path, handler, max_bytes)

    async def settled(self) -> None:
        await self._runtime.settled()

    def finish(self) -> None:
        self._account.state = "finished"
        self._runtime.account_ended.set()
        self._runtime.progressed()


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

"""What a chat sees during a turn: typing, and the reply as it grows. Neither is ever waited for or retried.

A preview is a draft where the platform has those, and otherwise real messages that are edited as the text grows.
Real messages must not be left behind, so their ids are kept in the turn's journal. In the end the final reply takes
them over (`hand_over`), or the outbox deletes them (`withdraw`).
"""

import asyncio
import re
from contextlib import suppress
from weakref import WeakValueDictionary

from chatspan.core.accounts.account import Account
from chatspan.core.base.checks import whole_characters
from chatspan.core.base.tasks import Tasks
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit
from chatspan.core.store.journal import Journal
from chatspan.sdk import Address, Context, Dispatch, NotSent, Part, Record, Rejected, ReplyPayload, markdown
from chatspan.sdk._pacing import Slots

from .guards import guard
from .item import OutboxItem
from .outbox import Outbox
from .parts import text_parts
from .texts import without_secrets
from .typing import keep_typing

_QUIET_SECONDS = 0.25  # a turn this quick needs neither typing nor a preview
_MAX_ERRORS = 3
_MAX_PREVIEW_CHARS = 50_000
_UP_TO_LAST_SPACE = re.compile(r".*\s", re.DOTALL)
_SKIPPED = object()


class Shown(Record):
    """Journalled, so that after a crash the reply finishes these messages."""

    message_ids: tuple[str, ...] = ()
    unanswered: bool = False
    """One more was sent, and its id is not known."""


_NOTHING_SHOWN = Shown()


class Previews:
    """Starts previews, and tells each when its session sends something else to the same chat."""

    def __init__(self, outbox: Outbox, tasks: Tasks) -> None:
        self._outbox = outbox
        self._tasks = tasks
        self._visible: WeakValueDictionary[str | None, Preview] = WeakValueDictionary()
        """By session key, those that have put a message in a chat. An entry goes when its turn lets go of it."""

    def begin(self, scope: Scope, ctx: Context, to: Address, account: Account, journal: Journal) -> "Preview":
        return Preview(self._outbox, self._tasks, self._visible, scope, ctx, to, account, journal)

    def note_send(self, session_key: str | None, to: Address) -> None:
        if self._visible and session_key in self._visible:  # the look-up is slow, and most often there is none
            self._visible[session_key].note_send(to)


class Preview:
    """The typing indicator and the growing reply of one turn."""

    def __init__(
        self,
        outbox: Outbox,
        tasks: Tasks,
        visible: "WeakValueDictionary[str | None, Preview]",
        scope: Scope,
        ctx: Context,
        to: Address,
        account: Account,
        journal: Journal,
    ) -> None:
        self._outbox = outbox
        self._tasks = tasks
        self._visible = visible
        self._scope = scope
        self._ctx = ctx
        self.to = to
        self._account = account
        self._journal = journal
        self._direct = ctx.chat is not None and ctx.chat.kind == "direct"
        self._shown = journal.get("preview", Shown) or _NOTHING_SHOWN
        if self._shown.message_ids:
            visible[ctx.session_key] = self
        self._drafts = account.drafts if self._direct else None
        self._chunks: list[str] = []
        self._is_behind = False
        """There is text that the chat does not show yet."""
        self._showing: dict[int, Part] = {}
        """What each of its messages was last made to show, by position."""
        self._errors = 0
        """How many calls in a row have failed. At `_MAX_ERRORS` it stops."""
        self._ended: asyncio.Event | None = None
        """Made when the quiet time is over. Until then, nothing is shown."""
        self._typing: asyncio.Task[None] | None = None
        self._streaming: asyncio.Task[None] | None = None
        self.streams = (
            account.settings.streaming and bool(self._drafts or account.edits) and not scope.registry.stream_holders
        )
        self._is_overtaken = False
        self._timer = None
        if self.streams or (account.settings.typing and account.typing):
            self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._begin)

    def feed(self, chunk: str | None) -> None:
        """More of the reply; `None` starts it over."""
        if chunk is None:
            self._chunks.clear()
        else:
            self._chunks.append(chunk)
            self._is_behind = True
            if not self._streaming:
                self._stream()

    def note_send(self, to: Address) -> None:
        if to == self.to and self._shown.message_ids:
            self._is_overtaken = True

    def can_become(self, item: OutboxItem) -> bool:
        """Once something else was sent below the preview, an edit would go unnoticed, so the reply is sent anew."""
        return item.to == self.to and not self._is_overtaken

    def abandon(self) -> None:
        """Start nothing more."""
        if self._timer:
            self._timer.cancel()
        if self._typing:
            self._typing.cancel()
        if self._ended:
            self._ended.set()

    async def end(self) -> None:
        """Stop, and learn what the chat shows."""
        self.abandon()
        if self._streaming:
            await self._streaming  # a send that is cut short would leave a message with no known id
        if self._shown.unanswered and not self._account.channel.limits.idempotent:
            self._shown = Shown(self._shown.message_ids)  # there is no way to find it

    def hand_over(self, item: OutboxItem) -> OutboxItem:
        """Give the preview's messages to the final reply, to replace."""
        if self._shown.unanswered:
            item = item.replace(unanswered=self._as_next(Part(text="…", tree=markdown.literal("…"))))
        if self._shown.message_ids:
            item = item.replace(previews=self._shown.message_ids)
        self._shown = _NOTHING_SHOWN
        return item

    def withdraw(self, commit: Commit) -> None:
        """Delete the messages that no reply has taken over."""
        if self._shown.message_ids or self._shown.unanswered:
            nothing = OutboxItem(self.to, "notice", self._ctx.replace(host=None), direct=self._direct)
            self._outbox.add(commit, self.hand_over(nothing), None)

    def _begin(self) -> None:
        if self._account.settings.typing and self._account.typing:
            self._typing = self._tasks.spawn(keep_typing(self._account, self._account.typing, self.to, self._direct))
        if self.streams:
            self._ended = asyncio.Event()
            self._stream()

    def _stream(self) -> None:
        """A task runs only while there is something new to show."""
        if self._ended and self._is_behind and self._errors < _MAX_ERRORS:
            self._streaming = self._tasks.spawn(self._keep_showing(self._ended))

    async def _keep_showing(self, ended: asyncio.Event) -> None:
        while self._is_behind and not ended.is_set() and self._errors < _MAX_ERRORS:
            wait = _QUIET_SECONDS
            # A preview must not overtake an earlier reply that is still waiting in the outbox.
            if not await self._outbox.has_undelivered(self.to):
                self._is_behind = False
                if parts := await self._parts():
                    await self._show(parts)
                    wait = self._account.channel.limits.preview_seconds
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), wait)
        self._streaming = None

    async def _parts(self) -> list[Part]:
        """The text so far. An end that a guard cannot judge yet, or that may begin a secret, is left out."""
        text = "".join(self._chunks)[:_MAX_PREVIEW_CHARS]
        secrets = self._scope.secrets
        guarded = bool(self._scope.registry.guards_previews)
        if guarded:
            text = _whole_words(text)
        while text and secrets.may_end_in_secret(text):
            text = _whole_words(text.rstrip())
        message = Dispatch(self.to, (ReplyPayload(whole_characters(text)),), "agent", partial=True)
        if guarded and text:
            ctx = self._scope.part("preview", self._ctx.replace(call_depth=1))
            message = (await guard(Scope.of(ctx), ctx, message)).message
        else:
            message = await without_secrets(message, secrets)
        if message.to != self.to or not message.payloads:
            return []
        parts = text_parts(message.payloads[0].text, self._account, partial=True)
        # Entities and links can spell a secret's beginning, which only the rendered text shows.
        return [] if secrets.may_end_in_secret("".join(part.text for part in parts[-2:])) else parts

    async def _show(self, parts: list[Part]) -> None:
        """Make one call towards showing these parts."""
        known = len(self._shown.message_ids)
        drafts = None if known else self._drafts
        wanted = [len(parts) - 1] if drafts else range(len(parts))
        stale = [index for index in wanted if self._showing.get(index) != parts[index]]
        if not stale:
            return
        index = stale[0]
        part = parts[index]
        account = self._account
        slots = account.spare(self.to, self._direct, is_message=not drafts)
        if slots is None:
            result = _SKIPPED
        elif drafts:
            draft_id = (self._journal.run_id >> 12) % 0x7FFF0000 + index + 1  # positive, and within 32 bits
            result = await account.try_once(slots, self.to, drafts.draft, draft_id, part)
            if isinstance(result, Rejected):
                self._give_up_drafts()
        elif index < known and account.edits:
            result = await account.try_once(slots, self.to, account.edits.edit, self._shown.message_ids[index], part)
        else:
            is_repeat = self._shown.unanswered
            result = await self._add_message(part, slots)
            if is_repeat and isinstance(result, str):
                result = _SKIPPED  # the nonce brought back the earlier message with its earlier text; edit it next
        if isinstance(result, BaseException):
            self._errors += 1
        elif result is not _SKIPPED:
            self._showing[index] = part
            self._errors = 0
            stale.pop(0)
        if stale:
            self._is_behind = True

    def _give_up_drafts(self) -> None:
        """Go on with edited messages, if the channel can edit."""
        self._drafts = None
        self._showing = {}
        if not self._account.edits:
            self._errors = _MAX_ERRORS

    def _as_next(self, part: Part) -> Part:
        earlier = len(self._shown.message_ids)
        quote_id = None if self._direct or earlier else self._ctx.message_id
        return part.replace(nonce=f"p{self._journal.run_id:x}-{earlier:x}", quote_id=quote_id)

    async def _add_message(self, part: Part, slots: Slots) -> object:
        """The journal says "unanswered" before the send, so that after a crash the message can be found."""
        before = self._shown
        part = self._as_next(part)
        await self._remember(before.replace(unanswered=True))
        result = await self._account.try_once(slots, self.to, self._account.channel.send, part)
        if isinstance(result, NotSent | Rejected):
            await self._remember(before)
        elif not isinstance(result, BaseException):
            await self._remember(Shown((*before.message_ids, str(result))))
        elif not self._account.channel.limits.idempotent:
            self._errors = _MAX_ERRORS  # another try could leave a second copy
        return result

    async def _remember(self, shown: Shown) -> None:
        self._shown = shown
        self._visible[self._ctx.session_key] = self
        await self._journal.put("preview", shown)


def _whole_words(text: str) -> str:
    found = _UP_TO_LAST_SPACE.match(text)
    return found[0] if found else ""

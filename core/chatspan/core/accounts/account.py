"""One account at run time: its adapter, what the adapter can do, its health, and the calls made through it."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Literal

from cachetools import TTLCache

from chatspan import sdk
from chatspan.core.base.caches import expiring
from chatspan.core.base.deadline import isolated
from chatspan.core.base.progress import Shutdown
from chatspan.core.base.redaction import Secrets
from chatspan.core.store import Store
from chatspan.sdk import Address, Attachment, AttachmentUnavailable, Channel, Chat, Membership
from chatspan.sdk._pacing import Pacer, Slots

from .access import ALL_GRANTS, Access
from .lease import Lease

log = logging.getLogger("chatspan")

_DOWNLOAD_SECONDS = 120
_TRY_SECONDS = 15
_LOOK_UP_SECONDS = 10
_MEMBERSHIP_SECONDS = 30
_MEMBERSHIPS = 10_000


class MembershipUnknown(Exception):
    """The adapter cannot look members up, or the platform did not say."""


class Account:
    """An adapter, with what the gateway knows about it. The `inbound` layer runs its receive loop."""

    inbox: sdk.Inbox
    """What the adapter hands its events to. The `inbound` layer assigns it."""

    def __init__(self, channel: Channel, lease: Lease, shutdown: Shutdown, secrets: Secrets) -> None:
        self.channel = channel
        self.lease = lease
        self._shutdown = shutdown
        self._secrets = secrets
        self.id = channel.account_id
        self.settings = channel.settings

        # Each is the adapter if it has that ability. Checking a protocol is slow, so it is done once.
        self.edits = channel if isinstance(channel, sdk.Edits) else None
        self.drafts = channel if isinstance(channel, sdk.Drafts) else None
        self.typing = channel if isinstance(channel, sdk.Typing) else None
        self.reactions = channel if isinstance(channel, sdk.Reactions) else None
        self.pins = channel if isinstance(channel, sdk.Pins) else None
        self.buttons = channel if isinstance(channel, sdk.Buttons) else None
        self.uploads = channel if isinstance(channel, sdk.Uploads) else None
        self.threads = channel if isinstance(channel, sdk.Threads) else None
        self.thread_titles = channel if isinstance(channel, sdk.ThreadTitles) else None
        self.direct_chats = channel if isinstance(channel, sdk.DirectChats) else None
        self.members = channel if isinstance(channel, sdk.Members) else None

        self.isolates_sends = not vars(type(channel)).get("sends_in_callers_task")
        self.access = Access(self.id, channel.settings)
        self.pacer = Pacer()
        self._memberships: TTLCache[tuple[str, str], Membership | None] = expiring(_MEMBERSHIPS, _MEMBERSHIP_SECONDS)

        self.state: Literal["idle", "starting", "receiving", "finished", "failed"] = "idle"
        self.problem: str | None = None
        self.alive_at: float | None = None
        """When the adapter last completed a poll or a heartbeat."""
        self.alive_within: float | None = None
        """The seconds within which it has promised the next one."""
        self.bot_id: str | None = None
        self.link: str | None = None
        """Where people can find the bot."""

    def health(self) -> str | None:
        """What is wrong, if anything."""
        if self.problem or not (self.alive_at and self.alive_within):
            return self.problem
        quiet = time.time() - self.alive_at
        return f"no poll or heartbeat has completed for {quiet:.0f} s" if quiet > self.alive_within else None

    def current_address(self, to: Address) -> Address:
        """The address under the chat's new id, if the chat has moved."""
        moved = self.access.moved_to.get(to.chat_id)
        return to.replace(chat_id=moved) if moved else to

    def _pacing_key(self, to: Address) -> str:
        return f"{to.chat_id}/{to.thread_id}" if to.thread_id and self.channel.limits.per_thread else to.chat_id

    async def pace(self, to: Address, direct: bool) -> Slots:
        """Wait until a send may start. When it has ended, the caller passes the slots to `pacer.release`."""
        chat_id = self._pacing_key(to)
        while pause := self.pacer.pause_left(chat_id):
            await asyncio.sleep(pause)
        slots = await self.pacer.take(self.channel.limits, chat_id, direct) if self.settings.rate_limit else []
        await self.lease.confirm()
        if self._shutdown.halted:
            raise asyncio.CancelledError  # A send that the exit cuts short could show twice.
        return slots

    def spare(self, to: Address, direct: bool, *, is_message: bool) -> Slots | None:
        """Slots for a preview or typing, if there are any to spare. Pass them to `try_once`."""
        limits = self.channel.limits if self.settings.rate_limit else None
        nodes = self.lease.nodes
        return self.pacer.take_spare(limits, self._pacing_key(to), direct, is_message=is_message, nodes=nodes)

    async def try_once(
        self, slots: Slots, to: Address, call: Callable[..., Coroutine[Any, Any, Any]], *args: Any
    ) -> object:
        """Make a call that is not worth a retry, and release its slots. Gives its result, or its exception."""
        try:
            await self.lease.confirm()
            return await isolated(_TRY_SECONDS, call(self.current_address(to), *args))
        except Exception as error:
            if isinstance(error, sdk.NotSent) and error.retry_after:
                self.pacer.pause(self._pacing_key(to), error.retry_after)
            log.debug("%s: a preview or typing call failed: %r", self.id, error)
            return error
        finally:
            self.pacer.release(slots)

    async def download(self, attachment: Attachment) -> bytes:
        """Raises `AttachmentUnavailable`, with a reason that holds no secret."""
        limit = int(self.settings.max_download_mb * 1_000_000)
        too_large = AttachmentUnavailable(f"it is larger than the limit of {self.settings.max_download_mb:g} MB")
        if (attachment.size or 0) > limit:
            raise too_large
        if not isinstance(self.channel, sdk.Downloads):
            raise AttachmentUnavailable("this channel cannot download files")
        try:
            data = await isolated(_DOWNLOAD_SECONDS, self.channel.download(attachment, limit))
        except AttachmentUnavailable as error:
            raise AttachmentUnavailable(self._secrets.storable(error)) from None
        except Exception as error:
            log.warning("%s: a download failed: %s", self.id, self._secrets.describe(error))
            raise AttachmentUnavailable("the download failed") from None
        if len(data) > limit:
            raise too_large
        return data

    async def membership(self, chat: Chat, sender_id: str) -> Membership | None:
        """What a person is in a chat, or `None` if they are not in it. Raises `MembershipUnknown`.

        An answer is kept for half a minute; a failure is not kept.
        """
        if self.members is None:
            raise MembershipUnknown("this channel cannot look up a chat's members")
        chat = chat.replace(id=self.access.moved_to.get(chat.id, chat.id))
        key = (chat.id, sender_id)
        with suppress(KeyError):
            return self._memberships[key]
        try:
            found = await isolated(_LOOK_UP_SECONDS, self.members.look_up_member(chat, sender_id))
            if not isinstance(found, Membership | None):
                raise TypeError(f"look_up_member returns a Membership or None, not {type(found).__name__}")
        except Exception as error:
            problem = self._secrets.describe(error)
            log.warning("%s: member %s of chat %s could not be looked up: %s", self.id, sender_id, chat.id, problem)
            raise MembershipUnknown(problem) from None
        self._memberships[key] = found
        return found


class Accounts(dict[str, Account]):
    """The accounts by id. A gateway has one such object for its whole life, which a reload changes in place."""

    async def load_grants(self, store: Store) -> None:
        rows = await store.query(ALL_GRANTS)
        for account in self.values():
            account.access.load(rows)

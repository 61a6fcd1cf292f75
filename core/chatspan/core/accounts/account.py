"""One account at run time: its adapter, what the adapter can do, its health, and the loop that keeps it going."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from cachetools import TTLCache

from chatspan import sdk
from chatspan.core.base import clock
from chatspan.core.base.caches import expiring
from chatspan.core.base.deadline import isolated
from chatspan.core.base.tasks import back_off
from chatspan.core.inbound.inbox import AccountInbox
from chatspan.sdk import Address, Attachment, AttachmentUnavailable, Channel, ChannelFatal, Chat, Membership

from .access import Access
from .pacing import Pacer, Places

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

log = logging.getLogger("chatspan")

_DOWNLOAD_SECONDS = 120
_TRY_SECONDS = 15
_STEADY_SECONDS = 60
_DISCONNECT_SECONDS = 4
_LOOK_UP_SECONDS = 10
_MEMBERSHIP_SECONDS = 30
_MEMBERSHIPS = 10_000


class MembershipUnknown(Exception):
    """The adapter cannot look members up, or the platform did not say."""


class Account:
    def __init__(self, runtime: "Runtime", channel: Channel) -> None:
        self._runtime, self.channel = runtime, channel
        self.id, self.settings = channel.account_id, channel.settings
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
        self.access = Access(self.id, channel.settings)
        self.inbox = AccountInbox(runtime, self)
        self.pacer = Pacer()
        self._memberships: TTLCache[tuple[str, str], Membership | None] = expiring(_MEMBERSHIPS, _MEMBERSHIP_SECONDS)

        self.state: Literal["idle", "starting", "receiving", "finished", "failed"] = "idle"
        self.problem: str | None = None
        self.alive_at: float | None = None
        self.alive_within: float | None = None
        self.bot_id: str | None = None
        self.link: str | None = None
        self.task: asyncio.Task[None] | None = None
        self._greeted = False

    def health(self) -> str | None:
        """What is wrong, if anything."""
        if self.alive_at and self.alive_within and (quiet := time.time() - self.alive_at) > self.alive_within:
            return self.problem or f"no poll or heartbeat has completed for {quiet:.0f} s"
        return self.problem

    def start(self) -> None:
        self.state = "starting"
        self._runtime.receivers.spawn(clock.settled())  # so that rows are dated well from the first one on
        self.task = self._runtime.receivers.spawn(self._keep_receiving())

    def heard_from(self) -> None:
        self.alive_at, self.problem = time.time(), None
        if self.state == "starting":
            self.state = "receiving"
            log.info("%s: connected.%s", self.id, f" {self.link}" if self.link else "")
            self._runtime.progressed()
        if not self._greeted:
            self._greeted = True
            self._runtime.chores.spawn(self.sync_menu())

    def current_address(self, to: Address) -> Address:
        moved = self.access.moved_to.get(to.chat_id)
        return to.replace(chat_id=moved) if moved else to

    def _paced_as(self, to: Address) -> str:
        return f"{to.chat_id}/{to.thread_id}" if to.thread_id and self.channel.limits.per_thread else to.chat_id

    async def pace(self, to: Address, direct: bool) -> Places:
        """Wait until a send may start."""
        chat_id = self._paced_as(to)
        while pause := self.pacer.pause_left(chat_id):
            await asyncio.sleep(pause)
        places = await self.pacer.take(self.channel.limits, chat_id, direct) if self.settings.rate_limit else []
        await self._runtime.placement.confirm()
        if self._runtime.halted:
            raise asyncio.CancelledError  # a send cut short by the exit could show twice
        return places

    def spare(self, to: Address, direct: bool, *, is_message: bool) -> Places | None:
        """Room for a preview or typing, if there is any."""
        limits = self.channel.limits if self.settings.rate_limit else None
        nodes = self._runtime.placement.nodes
        return self.pacer.take_spare(limits, self._paced_as(to), direct, is_message=is_message, nodes=nodes)

    async def try_once(
        self, places: Places, to: Address, call: Callable[..., Coroutine[Any, Any, Any]], *args: Any
    ) -> object:
        """Make a call that is not worth a retry, in spare room. Gives its result, or its exception."""
        try:
            await self._runtime.placement.confirm()
            return await isolated(_TRY_SECONDS, call(self.current_address(to), *args))
        except Exception as error:
            if isinstance(error, sdk.NotSent) and error.retry_after:
                self.pacer.pause(self._paced_as(to), error.retry_after)
            log.debug("%s: a preview or typing call failed: %r", self.id, error)
            return error
        finally:
            self.pacer.give_back(places)

    async def download(self, attachment: Attachment) -> bytes:
        limit = int(self.settings.max_download_mb * 1_000_000)
        too_large = AttachmentUnavailable(f"it is larger than the limit of {self.settings.max_download_mb:g} MB")
        if (attachment.size or 0) > limit:
            raise too_large
        if not isinstance(self.channel, sdk.Downloads):
            raise AttachmentUnavailable("this channel cannot download files")
        try:
            data = await isolated(_DOWNLOAD_SECONDS, self.channel.download(attachment, limit))
        except AttachmentUnavailable as error:
            raise AttachmentUnavailable(self._runtime.secrets.storable(error)) from None
        except Exception as error:
            log.warning("%s: a download failed: %s", self.id, self._runtime.secrets.describe(error))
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
            problem = self._runtime.secrets.describe(error)
            log.warning("%s: member %s of chat %s could not be looked up: %s", self.id, sender_id, chat.id, problem)
            raise MembershipUnknown(problem) from None
        self._memberships[key] = found
        return found

    async def sync_menu(self) -> None:
        """Give the platform the commands, if they differ from those it was last given."""
        if not isinstance(self.channel, sdk.Menus):
            return
        menu = self._runtime.setup.menu()
        digest = hashlib.sha256(msgspec.json.encode((self.bot_id, menu))).hexdigest()
        if await self.inbox.recall_one("menu") == digest:
            return
        try:
            await isolated(60, self.channel.set_commands(menu))
        except Exception as error:
            log.warning("%s: the command menu was not updated: %s", self.id, self._runtime.secrets.describe(error))
        else:
            await self.inbox.remember("menu", digest)

    async def _keep_receiving(self) -> None:
        await self._runtime.pairing.offer_ownership(self)
        failures = 0
        while True:
            began = time.monotonic()
            try:
                await isolated(None, self.channel.receive(self.inbox), _DISCONNECT_SECONDS)
                problem = "its connection ended"
            except (ChannelFatal, sdk.SettingsError) as error:
                self.state, self.problem = "failed", self._runtime.secrets.storable(error)
                log.error("%s has stopped: %s", self.id, self.problem)
            except Exception as error:
                problem = self._runtime.secrets.describe(error)
                is_bug = not failures and isinstance(error, TypeError | AttributeError | NameError | KeyError)
                log.log(logging.ERROR if is_bug else logging.DEBUG, "%s: receiving failed", self.id, exc_info=True)
            if self.state in ("finished", "failed"):
                self._runtime.account_ended.set()
                self._runtime.progressed()
                return
            failures = 1 if time.monotonic() - began > _STEADY_SECONDS else failures + 1
            self.state = "starting"
            self.inbox.trouble(f"{problem}; reconnecting")
            await asyncio.sleep(back_off(failures))

"""The adapter, with every ability that Discord has."""

import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from discord import AppCommandOptionType, AppCommandType

from chatspan.sdk import (
    Address,
    Attachment,
    Channel,
    Chat,
    Finding,
    Inbox,
    Limits,
    Membership,
    MenuEntry,
    Part,
    Rate,
    Rejected,
)

from . import _account, _members, _outbound, _receiver
from ._directory import PRIVATE_THREAD, PUBLIC_THREAD, Directory
from ._fields import DiscordChat, DiscordSender
from ._files import Files
from ._inbound import Reader, snowflake
from ._rest import (
    CANNOT_REPLY,
    INVALID_BODY,
    ME,
    REQUESTS_PER_SECOND,
    UNKNOWN_CHANNEL,
    UNKNOWN_MESSAGE,
    Json,
    Refused,
    Rest,
)
from ._settings import DiscordSettings

_NONCE_SECONDS = 60  # Discord promises "a few minutes"
_SERVER_INSTALL = 0


class Discord(Channel):
    """A Discord bot: `Discord(token=..., owners=["80351110224678912"])`."""

    name = "discord"
    fields = (DiscordSender, DiscordChat)
    settings: DiscordSettings
    sends_in_callers_task = True
    limits = Limits(
        text=2000,
        unit="utf16",
        markup="markdown",
        caption=2000,
        album=10,
        per_chat=Rate(5, 5),
        per_thread=True,
        per_account=Rate(REQUESTS_PER_SECOND, 1),
        preview_seconds=1.25,  # leaves one send in five for the final text
        paste=1900,
        idempotent=True,
    )

    def __init__(self, *, account_id: str | None = None, **settings: Any) -> None:
        super().__init__(account_id=account_id, **settings)
        self.limits = self.limits.replace(upload_bytes=int(self.settings.max_upload_mb * (1 << 20)))

    async def open(self) -> None:
        self._rest = Rest(self.settings)
        self._directory = Directory(self._rest)
        self._files = Files(self._rest, self.settings.cdn_url)
        self._router = _outbound.Router(self._rest, self._directory, self.settings.auto_thread)

    async def close(self) -> None:
        await self._rest.session.close()

    async def receive(self, inbox: Inbox) -> None:
        reader = Reader(self.settings, self._directory, self._files)
        await _receiver.receive(inbox, self.settings, self._rest, self._directory, reader)

    async def send(self, to: Address, part: Part) -> str:
        # The message that a thread starts from is in the parent channel, and shows above it anyway.
        quote_id = None if part.quote_id == to.thread_id else part.quote_id
        body, files = _outbound.new_message(part, quote_id, self.settings.link_previews)
        if earlier := await self._find_earlier_attempt(to, part, body):
            return earlier
        try:
            return str((await self._router.call(to, "POST", "/messages", body, files))["id"])
        except Refused as refusal:
            if refusal.code == UNKNOWN_MESSAGE and part.nonce:
                return "0"  # an earlier attempt arrived, and someone has deleted it since
            if quote_id and refusal.code in (CANNOT_REPLY, INVALID_BODY):
                return await self.send(to, part.replace(quote_id=None))
            raise

    send_buttons = send_files = send

    async def edit(self, to: Address, message_id: str, part: Part) -> None:
        body = {"components": [], **_outbound.content(part, self.settings.link_previews)}
        await self._router.call(to, "PATCH", f"/messages/{message_id}", body)

    async def delete(self, to: Address, message_id: str) -> None:
        try:
            await self._router.call(to, "DELETE", f"/messages/{message_id}")
        except Refused as refusal:
            if refusal.code not in (UNKNOWN_MESSAGE, UNKNOWN_CHANNEL):
                raise

    async def typing(self, to: Address) -> None:
        if not self._rest.busy:
            await self._rest.call("POST", f"/channels/{self._router.channel(to)}/typing")

    async def react(self, to: Address, message_id: str, emoji: str) -> None:
        name = quote(emoji.strip("<>").removeprefix("a:").lstrip(":"), safe="")
        path = f"/messages/{message_id}/reactions/{name}/@me"
        try:
            await self._rest.call("PUT", f"/channels/{self._router.channel(to)}{path}")
        except Refused:
            if message_id != to.thread_id:  # a thread's first message is in its parent, except in a forum
                raise
            await self._rest.call("PUT", f"/channels/{to.chat_id}{path}")

    async def pin(self, to: Address, message_id: str) -> None:
        await self._router.call(to, "PUT", f"/messages/pins/{message_id}")

    async def download(self, attachment: Attachment, max_bytes: int) -> bytes:
        return await self._files.download(attachment.ref, max_bytes)

    async def create_thread(self, to: Address, title: str) -> str:
        body = {"name": _outbound.thread_name(title), "type": PUBLIC_THREAD}
        if to.thread_id:  # a thread made from inside a private one must not be open to the whole channel
            current = await self._rest.call("GET", f"/channels/{self._router.channel(to)}")
            if current["type"] == PRIVATE_THREAD:
                raise Rejected("a private thread cannot hold another thread")
        return str((await self._router.call(to.replace(thread_id=None), "POST", "/threads", body))["id"])

    async def set_thread_title(self, to: Address, title: str) -> None:
        await self._router.set_title(to, title)

    async def open_direct_chat(self, sender_id: str) -> str:
        return await self._router.open_dm(sender_id)

    async def look_up_member(self, chat: Chat, sender_id: str) -> Membership | None:
        return await _members.look_up(self._rest, chat, sender_id)

    async def set_commands(self, commands: Sequence[MenuEntry]) -> None:
        argument = {
            "type": AppCommandOptionType.string.value,
            "name": "text",
            "description": "What follows the command",
        }
        # A user's own install would offer them in DMs with other people, which look like DMs with the bot.
        common = {
            "type": AppCommandType.chat_input.value,
            "options": [argument],
            "integration_types": [_SERVER_INSTALL],
        }
        menu = [{"name": entry.name, "description": entry.description, **common} for entry in commands]
        application = await self._rest.call("GET", _account.APPLICATION)
        await self._rest.call("PUT", f"/applications/{application['id']}/commands", menu)

    async def check(self) -> Sequence[Finding]:
        return await _account.check(self._rest, self.settings)

    async def _find_earlier_attempt(self, to: Address, part: Part, body: Json) -> str | None:
        """The id of the message, if an attempt whose outcome is unknown did arrive.

        For a short while Discord itself drops a repeat, by its nonce. After that, the only way to tell is to compare
        the part with the bot's latest message in the channel.
        """
        if not part.maybe_sent_since or time.time() - part.maybe_sent_since < _NONCE_SECONDS:
            return None
        bot_id = self._directory.bot_id or (await self._rest.call("GET", ME))["id"]
        after = max(snowflake(part.maybe_sent_since), int(part.follows or 0))
        page = await self._router.call(to, "GET", f"/messages?limit=100&after={after}")
        # The page is newest first, and nothing of the bot's can have overtaken this part.
        latest = next((message for message in page if message["author"]["id"] == bot_id), None)
        if latest is None or latest["content"] != body["content"].strip():
            return None
        quoted = (latest.get("message_reference") or {}).get("message_id", part.quote_id)
        same = quoted == part.quote_id and len(latest["attachments"]) == len(body.get("attachments", ()))
        return str(latest["id"]) if same else None

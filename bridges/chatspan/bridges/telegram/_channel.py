"""One Telegram bot, as the gateway sees it."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from chatspan.sdk import (
    Address,
    Attachment,
    Channel,
    ChannelFatal,
    Chat,
    Finding,
    Inbox,
    Limits,
    MarkupRejected,
    Membership,
    MenuEntry,
    NotSent,
    Part,
    Rate,
    Rejected,
)

from ._content import Json
from ._errors import BadRequest, ChatMoved, TokenRefused
from ._fields import TelegramChat, TelegramSender
from ._outbound import (
    chat_id_param,
    chat_params,
    file_call,
    media_types,
    message_params,
    numeric_id,
    send_params,
    text_params,
    thread_params,
    topic_name,
)
from ._receiver import Receiver, leftover_webhook
from ._settings import TelegramSettings

if TYPE_CHECKING:
    from ._api import Api

log = logging.getLogger("chatspan.telegram")

_PRIVACY = "Privacy mode is on: in groups the bot gets commands and replies to it, but may miss an @mention."
_PRIVACY_FIX = "Make the bot an admin, or disable /setprivacy at @BotFather and add it to the group again."


class Telegram(Channel):
    """A Telegram bot: `Telegram(token=token, owners=["42"])`. It takes the keys of `TelegramSettings`."""

    name = "telegram"
    fields = (TelegramSender, TelegramChat)
    sends_in_callers_task = True
    limits = Limits(
        text=4096,
        unit="utf16",
        markup="spans",
        spans=100,
        caption=1024,
        album=10,
        buttons_per_row=3,  # eight are allowed, but a phone then cuts their labels
        buttons=100,
        per_chat=Rate(1, 1),
        per_group=Rate(20, 60),
        per_account=Rate(30, 1),
        paste=2048,  # clients cut a paste at a break, which can lie well before the limit
    )
    settings: TelegramSettings
    _api: "Api"
    _inbox: Inbox | None = None

    @property
    def _settings_path(self) -> str:
        return f"channels.{self.account_id}"

    async def open(self) -> None:
        from ._api import Api  # python-telegram-bot is slow to import

        self._api = Api(self.settings, self._settings_path)

    async def close(self) -> None:
        await self._api.close()

    async def receive(self, inbox: Inbox) -> None:
        self._inbox = inbox
        try:
            me = await self._api.call("getMe")
            if not me.get("can_read_all_group_messages"):
                in_groups = self.settings.allow_chats or self.settings.group_policy == "open"
                level = logging.WARNING if in_groups else logging.INFO
                log.log(level, "%s: %s %s", self.account_id, _PRIVACY, _PRIVACY_FIX)
            receiver = Receiver(self._api, inbox, self.settings, me, self._settings_path)
            if self.settings.webhook_url:
                await receiver.listen(self.settings.webhook_url)
            else:
                await receiver.poll()
        except TokenRefused as error:
            raise ChannelFatal(str(error)) from None

    async def send(self, to: Address, part: Part) -> str:
        params = send_params(to, part) | message_params(part, self.settings.link_previews)
        return str((await self._post("sendMessage", params))["message_id"])

    send_buttons = send

    async def send_files(self, to: Address, part: Part) -> str:
        types = media_types(part)
        while True:
            method, params = file_call(part, types, self._api.upload)
            try:
                sent = await self._post(method, send_params(to, part) | params)
            except BadRequest:
                if "document" in types:
                    raise
                # Such as a photo of odd proportions, or a voice message to someone who takes none.
                types = ["document"] * len(types)
            else:
                return str((sent[0] if isinstance(sent, list) else sent)["message_id"])

    async def edit(self, to: Address, message_id: str, part: Part) -> None:
        params = message_params(part, self.settings.link_previews)
        await self._change_message("editMessageText", to, message_id, params, already_done="not modified")

    async def delete(self, to: Address, message_id: str) -> None:
        await self._change_message("deleteMessage", to, message_id, {}, already_done="to delete not found")

    async def pin(self, to: Address, message_id: str) -> None:
        await self._change_message("pinChatMessage", to, message_id, {"disable_notification": True})

    async def react(self, to: Address, message_id: str, emoji: str) -> None:
        # Telegram lists its reactions without the selector that keyboards add to some emoji.
        reaction = {"type": "emoji", "emoji": emoji.replace("\ufe0f", "")}
        await self._change_message("setMessageReaction", to, message_id, {"reaction": [reaction]})

    async def draft(self, to: Address, draft_id: int, part: Part) -> None:
        await self._post("sendMessageDraft", thread_params(to) | text_params(part) | {"draft_id": draft_id})

    async def typing(self, to: Address) -> None:
        params = thread_params(to)
        if "direct_messages_topic_id" not in params:  # a channel's direct messages cannot show it
            await self._api.call("sendChatAction", params | {"action": "typing"})

    async def create_thread(self, to: Address, title: str) -> str:
        topic = await self._post("createForumTopic", chat_params(to) | {"name": topic_name(title)})
        return str(topic["message_thread_id"])

    async def set_thread_title(self, to: Address, title: str) -> None:
        params = thread_params(to)
        if "message_thread_id" not in params:
            raise Rejected("only a topic can be given a title")
        try:
            await self._post("editForumTopic", params | {"name": topic_name(title)})
        except BadRequest as error:
            if not error.says("not_modified"):
                raise

    async def open_direct_chat(self, sender_id: str) -> str:
        """A private chat has its user's id. Only a send shows whether the user has started the bot."""
        if numeric_id(sender_id) < 0:
            raise Rejected("an anonymous admin, or someone who writes as a channel, has no private chat")
        return sender_id

    async def look_up_member(self, chat: Chat, sender_id: str) -> Membership | None:
        if chat.kind == "direct":
            return Membership() if sender_id == chat.id else None
        if numeric_id(sender_id) < 0:
            # The sender is a chat, which Telegram cannot look up. Only admins can write as the chat itself.
            return Membership(is_admin=sender_id == chat.id)
        # A refusal such as "member not found" is raised: it only means that the server does not know the user.
        member = await self._post(
            "getChatMember", {"chat_id": chat_id_param(chat.id), "user_id": numeric_id(sender_id)}
        )
        if member["status"] in ("left", "kicked") or member.get("is_member") is False:
            return None
        return Membership(is_admin=member["status"] in ("creator", "administrator"))

    async def download(self, attachment: Attachment, max_bytes: int) -> bytes:
        return await self._api.download(attachment.ref, max_bytes)

    async def set_commands(self, commands: Sequence[MenuEntry]) -> None:
        menu = [{"command": entry.name, "description": entry.description} for entry in commands]
        await self._api.call("setMyCommands", {"commands": menu})

    async def check(self) -> Sequence[Finding]:
        try:
            me = await self._api.call("getMe")
            webhook = await self._api.call("getWebhookInfo")
        except TokenRefused as error:
            problem, _, fix = str(error).rpartition(". ")
            return [Finding("fault", f"{problem}.", fix)]
        except (NotSent, Rejected, ConnectionError) as error:
            return [Finding("fault", str(error), f"Check the network, and api_url and proxy in {self._settings_path}.")]
        name = me["username"]
        link = f"https://t.me/{name}"
        findings = [Finding("ok", f"The token is that of @{name}.", link=link, owner_link=f"{link}?start=")]
        if not me.get("can_read_all_group_messages"):
            findings.append(Finding("warning", _PRIVACY, _PRIVACY_FIX))
        is_failing = webhook.get("pending_update_count") and "last_error_message" in webhook
        if webhook["url"] and not self.settings.webhook_url and not self.settings.delete_webhook:
            findings.append(Finding("fault", *leftover_webhook(self._settings_path)))
        elif webhook["url"] == self.settings.webhook_url and is_failing:
            problem = f"Telegram cannot reach the webhook: {webhook['last_error_message']}"
            findings.append(Finding("fault", problem, f"Forward {self._settings_path}.webhook_url to the gateway."))
        return findings

    async def _post(self, method: str, params: Json) -> Any:
        """Call a method on a chat, and follow a group that has become a supergroup."""
        try:
            return await self._api.call(method, params)
        except ChatMoved as moved:
            if self._inbox:
                await self._inbox.chat_moved(str(params["chat_id"]), str(moved.new_id))
            # Message ids do not follow a group: in the supergroup the same number is another message.
            if "message_id" in params:
                raise Rejected(str(moved)) from None
            params.pop("reply_parameters", None)
            return await self._api.call(method, params | {"chat_id": moved.new_id})
        except BadRequest as error:
            if error.says("entit") and not error.says("keyboard button"):  # a button's URL may hold "identity"
                raise MarkupRejected(str(error)) from None
            raise

    async def _change_message(
        self, method: str, to: Address, message_id: str, params: Json, already_done: str = ""
    ) -> None:
        """Act on a message. A refusal that holds the words `already_done` means that it is already as wanted."""
        try:
            await self._post(method, chat_params(to) | {"message_id": numeric_id(message_id)} | params)
        except BadRequest as error:
            if not (already_done and error.says(already_done)):
                raise

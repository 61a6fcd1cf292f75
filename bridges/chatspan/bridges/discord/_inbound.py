"""Discord's raw payloads as inbound events."""

import re

from discord import InteractionType, MessageFlags, MessageType

from chatspan.sdk import Attachment, Chat, InboundEvent, MediaKind, ReplyTo, Sender

from ._directory import PRIVATE_THREAD, Directory, Place
from ._fields import DiscordChat, DiscordSender
from ._files import Files
from ._rest import Json
from ._settings import DiscordSettings

COMMAND = InteractionType.application_command.value
_PRESS = InteractionType.component.value
# The other types are Discord's own notices: joins, pins, boosts.
_CONTENT_TYPES = (
    MessageType.default.value,
    MessageType.reply.value,
    MessageType.chat_input_command.value,
    MessageType.context_menu_command.value,
)
_VOICE_MESSAGE = MessageFlags.voice.flag
_MENTION = re.compile(r"<@[!&]?(\d+)>( ?)")
_MEDIA_KINDS: dict[str, MediaKind] = {"image": "image", "audio": "audio", "video": "video"}
_EPOCH_MS = 1420070400000  # an id holds the milliseconds since this time, above its lowest 22 bits
_HIDDEN_TEXT = (
    "Discord did not show me that message. Mention me directly, not my role, or reply with the ping on. "
    "My owner can lift this with the Message Content intent."
)


class Unusable(Exception):
    """The message is the reason that `chatspan why` shows."""


def snowflake(seconds: float) -> int:
    """The lowest id that Discord could give out at that time."""
    return max(0, int(seconds * 1000) - _EPOCH_MS) << 22


class Reader:
    """A method returns `None` for what needs no event, and raises `Unusable` for what cannot be answered."""

    def __init__(self, settings: DiscordSettings, directory: Directory, files: Files) -> None:
        self._settings = settings
        self._directory = directory
        self._files = files
        self._direct_chat = Chat(id="", kind="direct").extend(DiscordChat())
        self.sees_all_content = True
        """Whether the session has the Message Content intent."""

    def message(self, data: Json) -> InboundEvent:
        event = self._message_event(data)
        if self._settings.auto_thread and self._starts_thread(event):
            # A thread takes the id of the message it starts from, so its session can begin before it exists.
            self._directory.planned_threads.setdefault(event.message_id, "")
            return event.replace(thread_id=event.message_id, untitled_thread=True)
        return event

    def edit(self, data: Json) -> InboundEvent | None:
        edited = data.get("edited_timestamp")  # unset when Discord only adds a link's preview
        if not edited or "author" not in data:
            return None
        event = self._message_event(data)
        return None if event.unreadable else event.replace(kind="edit", event_id=f"{data['id']}:{edited}")

    def reaction(self, data: Json, seq: int) -> InboundEvent | None:
        if data["user_id"] == self._directory.bot_id:
            return None
        emoji = data["emoji"]
        shown = f"<:{emoji['name']}:{emoji['id']}>" if emoji.get("id") else emoji["name"]
        chat, thread = self._chat_and_thread(data)
        return InboundEvent(
            kind="reaction",
            message_id=data["message_id"],
            event_id=f"{data['message_id']}:{data['user_id']}:{shown}:{seq}",
            sender=_sender(data.get("member", {}).get("user") or {"id": data["user_id"]}, data),
            chat=chat,
            thread_id=thread.id if thread else None,
            content=shown,
        )

    def interaction(self, data: Json) -> InboundEvent | None:
        if data["type"] not in (COMMAND, _PRESS):
            return None
        chat, thread = self._chat_and_thread(data)
        event = InboundEvent(
            message_id=data["id"],
            sender=_sender(data.get("user") or data["member"]["user"], data),
            chat=chat,
            thread_id=thread.id if thread else None,
            addressed=True,
            sent_at=_time_of(data["id"]),
        )
        if data["type"] == _PRESS:
            message_id = data["message"]["id"]
            token = data["data"]["custom_id"]
            return event.replace(kind="action", event_id=data["id"], message_id=message_id, content=token)
        arguments = (str(option.get("value", "")) for option in data["data"].get("options", ()))
        return event.replace(content=" ".join([f"/{data['data']['name']}", *arguments]))

    def _message_event(self, data: Json) -> InboundEvent:
        if data.get("type", 0) not in _CONTENT_TYPES:
            raise Unusable("it is one of Discord's own notices")
        forwarded = data.get("message_snapshots")
        body = forwarded[0]["message"] if forwarded else data
        attachments = self._attachments(data, body)
        chat, thread = self._chat_and_thread(data)
        bot_id = self._directory.bot_id
        guild = self._directory.guilds.get(data["guild_id"]) if "guild_id" in data else None
        own_role = guild.own_role if guild else None
        reply_to = None if forwarded else self._reply_to(data)
        mentioned = any(user["id"] == bot_id for user in data.get("mentions", ()))
        addressed = (
            mentioned
            or own_role in data.get("mention_roles", ())
            or bool(reply_to and reply_to.sender and reply_to.sender.id == bot_id)
            or bool(thread and thread.owner_id == bot_id)
        )
        # Without the intent, Discord blanks every message in a server that does not mention the bot itself.
        unreadable = None
        if not (_text(body) or attachments):
            if self.sees_all_content or mentioned or chat.kind == "direct":
                raise Unusable("it has no text or file")
            if not addressed:
                raise Unusable("Discord hides its text and files, since the Message Content intent is off")
            unreadable = _HIDDEN_TEXT
        return InboundEvent(
            message_id=data["id"],
            sender=_sender(data["author"], data),
            chat=chat,
            thread_id=thread.id if thread else None,
            content=_readable_text(body, (bot_id, own_role)),
            reply_to=reply_to,
            forwarded_from="an unnamed author" if forwarded else None,  # Discord does not say who
            attachments=attachments,
            addressed=addressed,
            unreadable=unreadable,
            sent_at=_time_of(data["id"]),
        )

    def _chat_and_thread(self, data: Json) -> tuple[Chat, Place | None]:
        if not (guild_id := data.get("guild_id")):
            return self._direct_chat.replace(id=data["channel_id"]), None
        places = self._directory.places
        guild = self._directory.guilds.get(guild_id)
        channel = places.get(data["channel_id"])
        thread = channel if channel and channel.is_thread else None
        if thread:
            channel = places.get(thread.parent_id or "")
        if channel is None:  # without its parents, the wrong rules would be applied
            raise Unusable("its channel is gone, or hidden from the bot")
        fields = DiscordChat(
            guild_id=guild_id,
            guild_name=guild.name if guild else None,
            category_id=channel.parent_id,
            topic=channel.topic,
            nsfw=bool(channel.nsfw),
            thread_name=thread.name if thread else None,
            private_thread=bool(thread and thread.type == PRIVATE_THREAD),
        )
        parents = (channel.parent_id, guild_id) if channel.parent_id else (guild_id,)
        return Chat(id=channel.id, kind="group", name=channel.name, parent_ids=parents).extend(fields), thread

    def _reply_to(self, data: Json) -> ReplyTo | None:
        if not (message_id := (data.get("message_reference") or {}).get("message_id")):
            return None
        full_id = f"{data['message_reference'].get('channel_id', data['channel_id'])}/{message_id}"
        if not (quoted := data.get("referenced_message")):
            return ReplyTo(id=message_id, id_full=full_id)
        body = _readable_text(quoted, (self._directory.bot_id,))
        return ReplyTo(id=message_id, id_full=full_id, body=body, sender=_sender(quoted["author"], quoted))

    def _attachments(self, data: Json, body: Json) -> tuple[Attachment, ...]:
        found = []
        for file in body.get("attachments", ()):
            mime_type = (file.get("content_type") or "").partition(";")[0]
            kind = _MEDIA_KINDS.get(mime_type.partition("/")[0], "document")
            found.append(
                Attachment(
                    kind="voice" if body.get("flags", 0) & _VOICE_MESSAGE else kind,
                    ref=self._files.ref(data, file),
                    filename=file["filename"],
                    mime_type=mime_type or None,
                    size=file.get("size"),
                )
            )
        return (*found, *map(self._files.sticker, body.get("sticker_items", ())))

    def _starts_thread(self, event: InboundEvent) -> bool:
        """Whether the message will be answered, in a channel where the answer can have a thread of its own."""
        chat = event.chat
        rules = self._settings.rules
        if chat.kind == "direct" or event.thread_id or event.unreadable or event.content.startswith("/"):
            return False
        # The narrowest place that has a rule decides, as it does in the gateway.
        overrides = (rules[place].require_mention for place in (chat.id, *chat.parent_ids) if place in rules)
        needs_mention = next((value for value in overrides if value is not None), self._settings.require_mention)
        return (event.addressed or not needs_mention) and self._directory.places[chat.id].takes_threads


def _sender(user: Json, data: Json) -> Sender:
    member = data.get("member") or {}
    roles = tuple(member.get("roles", ()))
    fields = DiscordSender(
        global_name=user.get("global_name"),
        nickname=member.get("nick"),
        roles=roles,
        guild_id=data.get("guild_id"),
        joined_at=member.get("joined_at"),
        locale=data.get("locale"),
        is_webhook=bool(data.get("webhook_id")),
    )
    name = fields.nickname or fields.global_name or user.get("username")
    is_bot = bool(user.get("bot") or user.get("system") or fields.is_webhook)
    sender = Sender(id=user["id"], name=name, username=user.get("username"), is_bot=is_bot, roles=roles)
    return sender.extend(fields)


def _text(message: Json) -> str:
    """Other bots often write in embeds alone."""
    if content := message.get("content"):
        return str(content)
    lines = (embed.get(key) for embed in message.get("embeds", ()) for key in ("title", "description"))
    return "\n".join(filter(None, lines))


def _readable_text(message: Json, own_ids: tuple[str | None, ...]) -> str:
    """The text without the bot's mention. Other people are named, except in a command's arguments."""
    text = _text(message)
    if "<@" not in text:
        return text
    text = _MENTION.sub(lambda found: "" if found[1] in own_ids else found[0], text).strip()
    if text.startswith("/"):
        return text
    names = {user["id"]: user.get("global_name") or user["username"] for user in message.get("mentions", ())}
    return _MENTION.sub(lambda found: f"@{names[found[1]]}{found[2]}" if found[1] in names else found[0], text)


def _time_of(discord_id: str) -> float:
    return ((int(discord_id) >> 22) + _EPOCH_MS) / 1000

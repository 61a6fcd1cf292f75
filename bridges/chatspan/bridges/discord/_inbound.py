"""Discord's raw payloads as inbound events."""

import re

from chatspan.sdk import Attachment, Chat, InboundEvent, MediaKind, ReplyTo, Sender

from ._directory import PRIVATE_THREAD, Directory, Place
from ._fields import DiscordChat, DiscordSender
from ._files import Files
from ._rest import Json
from ._settings import DiscordSettings

COMMAND, _PRESS = 2, 3  # the types of interaction
_WRITTEN = (0, 19, 20, 23)  # the other types are Discord's own notices: joins, pins, boosts
_VOICE_MESSAGE = 1 << 13
_MENTION = re.compile(r"<@[!&]?(\d+)>( ?)")
_KINDS: dict[str, MediaKind] = {"image": "image", "audio": "audio", "video": "video"}
_EPOCH_MS = 1420070400000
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
    """A method returns `None` for what is no news, and raises `Unusable` for what cannot be answered."""

    def __init__(self, settings: DiscordSettings, directory: Directory, files: Files) -> None:
        self._settings, self._directory, self._files = settings, directory, files
        self._direct = Chat(id="", kind="direct").extend(DiscordChat())
        self.sees_all_content = True
        """Whether the session has the Message Content intent."""

    def message(self, data: Json) -> InboundEvent:
        event = self._written(data)
        if self._settings.auto_thread and self._starts_thread(event):
            # A thread takes the id of the message it starts from, so its session can begin before it exists.
            self._directory.planned_threads.setdefault(event.message_id, "")
            return event.replace(thread_id=event.message_id, untitled_thread=True)
        return event

    def edit(self, data: Json) -> InboundEvent | None:
        edited = data.get("edited_timestamp")  # unset when Discord only adds a link's preview
        if not edited or "author" not in data:
            return None
        event = self._written(data)
        return None if event.unreadable else event.replace(kind="edit", event_id=f"{data['id']}:{edited}")

    def reaction(self, data: Json, seq: int) -> InboundEvent | None:
        if data["user_id"] == self._directory.bot_id:
            return None
        emoji = data["emoji"]
        shown = f"<:{emoji['name']}:{emoji['id']}>" if emoji.get("id") else emoji["name"]
        chat, thread = self._where(data)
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
        chat, thread = self._where(data)
        event = InboundEvent(
            message_id=data["id"],
            sender=_sender(data.get("user") or data["member"]["user"], data),
            chat=chat,
            thread_id=thread.id if thread else None,
            addressed=True,
            sent_at=_time(data["id"]),
        )
        if data["type"] == _PRESS:
            message_id, token = data["message"]["id"], data["data"]["custom_id"]
            return event.replace(kind="action", event_id=data["id"], message_id=message_id, content=token)
        arguments = (str(option.get("value", "")) for option in data["data"].get("options", ()))
        return event.replace(content=" ".join([f"/{data['data']['name']}", *arguments]))

    def _written(self, data: Json) -> InboundEvent:
        if data.get("type", 0) not in _WRITTEN:
            raise Unusable("it is one of Discord's own notices")
        forwarded = data.get("message_snapshots")
        body = forwarded[0]["message"] if forwarded else data
        attachments = self._attachments(data, body)
        chat, thread = self._where(data)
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
            content=_readable(body, (bot_id, own_role)),
            reply_to=reply_to,
            forwarded_from="an unnamed author" if forwarded else None,  # Discord does not say who
            attachments=attachments,
            addressed=addressed,
            unreadable=unreadable,
            sent_at=_time(data["id"]),
        )

    def _where(self, data: Json) -> tuple[Chat, Place | None]:
        if not (guild_id := data.get("guild_id")):
            return self._direct.replace(id=data["channel_id"]), None
        places, guild = self._directory.places, self._directory.guilds.get(guild_id)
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
        full = f"{data['message_reference'].get('channel_id', data['channel_id'])}/{message_id}"
        if not (quoted := data.get("referenced_message")):
            return ReplyTo(id=message_id, id_full=full)
        body = _readable(quoted, (self._directory.bot_id,))
        return ReplyTo(id=message_id, id_full=full, body=body, sender=_sender(quoted["author"], quoted))

    def _attachments(self, data: Json, body: Json) -> tuple[Attachment, ...]:
        found = []
        for file in body.get("attachments", ()):
            mime_type = (file.get("content_type") or "").partition(";")[0]
            kind = _KINDS.get(mime_type.partition("/")[0], "document")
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
        chat, rules = event.chat, self._settings.rules
        if chat.kind == "direct" or event.thread_id or event.unreadable or event.content.startswith("/"):
            return False
        gates = (rules[key].require_mention for key in (chat.id, *chat.parent_ids) if key in rules)
        gated = next((gate for gate in gates if gate is not None), self._settings.require_mention)
        return (event.addressed or not gated) and self._directory.places[chat.id].takes_threads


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


def _readable(message: Json, own: tuple[str | None, ...]) -> str:
    """The text without the bot's mention. Other people are named, except in a command's arguments."""
    text = _text(message)
    if "<@" not in text:
        return text
    text = _MENTION.sub(lambda found: "" if found[1] in own else found[0], text).strip()
    if text.startswith("/"):
        return text
    names = {user["id"]: user.get("global_name") or user["username"] for user in message.get("mentions", ())}
    return _MENTION.sub(lambda found: f"@{names[found[1]]}{found[2]}" if found[1] in names else found[0], text)


def _time(key: str) -> float:
    return ((int(key) >> 22) + _EPOCH_MS) / 1000

"""From an update to events."""

import zlib

from chatspan.sdk import Chat, ChatKind, InboundEvent, ReplyTo, Sender

from ._content import Json, apply_entities, attachments_of, name_of, text_of

UPDATE_KINDS = [
    "message",
    "edited_message",
    "channel_post",
    "edited_channel_post",
    "callback_query",
    "message_reaction",
]
DIRECT_TOPIC = "dm:"
"""Marks the thread id of one reader's conversation in a channel's direct messages."""

_CHAT_KINDS: dict[str, ChatKind] = {"private": "direct", "channel": "channel"}


class Ignored(Exception):
    """The update is not for the gateway. The message says why, and holds none of its text."""


def read_update(kind: str, body: Json, update_id: int, me: Json) -> list[InboundEvent]:
    # Each event id starts with the bot's, since another bot in the same account counts from 1 again.
    if kind in ("message", "channel_post"):
        return [_message(body, me)]
    if kind in ("edited_message", "edited_channel_post"):
        if "location" in body:
            return []  # a live location that moved
        event = _message(body, me)
        # Telegram also reports changes that are no edit, and these then count as repeats.
        version = f"{body.get('edit_date')}:{zlib.crc32(event.content.encode(errors='replace'))}"
        return [event.replace(kind="edit", event_id=f"{event.event_id}:{version}", group_id=None)]
    if kind == "callback_query":
        message = body["message"]
        press = InboundEvent(
            kind="action",
            event_id=f"{me['id']}:press:{body['id']}",
            message_id=str(message["message_id"]),
            sender=_sender(body["from"]),
            chat=_chat(message["chat"]),
            thread_id=_thread(message),
            content=body["data"],
            addressed=True,
        )
        return [press]
    if kind == "message_reaction":
        return [
            InboundEvent(
                kind="reaction",
                event_id=f"{me['id']}:reaction:{update_id}:{index}",
                message_id=str(body["message_id"]),
                sender=_sender(body.get("actor_chat") or body["user"]),
                chat=_chat(body["chat"]),
                content=reaction.get("emoji") or f"[{reaction['type']}]",
                sent_at=body["date"],
            )
            for index, reaction in enumerate(body["new_reaction"])
            if reaction not in body["old_reaction"]
        ]
    raise Ignored(f"updates of the kind {kind} are not used")


def _message(message: Json, me: Json) -> InboundEvent:
    if not message["message_id"]:
        raise Ignored("it is seen by its sender only, and a reply would be seen by all")
    text, attachments = text_of(message), attachments_of(message)
    if not text and not attachments:
        raise Ignored("it is a service message, or holds nothing that can be read")
    origin = message.get("forward_origin")
    addressed = False
    if entities := message.get("entities") or message.get("caption_entities"):
        # A mention in a forward is its author's, and asks nothing of this bot.
        applied, addressed = apply_entities(text, entities, None if origin else me)
        if applied is None:
            raise Ignored("it is a command for another bot")
        text = applied
    reply_to = _reply_to(message) if "reply_to_message" in message or "quote" in message else None
    return InboundEvent(
        message_id=str(message["message_id"]),
        event_id=f"{me['id']}:{message['message_id']}",
        sender=_author(message),
        chat=_chat(message["chat"]),
        content=text,
        thread_id=_thread(message),
        reply_to=reply_to,
        forwarded_from=origin and _origin_name(origin),
        attachments=attachments,
        addressed=addressed
        or "direct_messages_topic" in message
        or bool(reply_to and reply_to.sender and reply_to.sender.id == str(me["id"])),
        group_id=message.get("media_group_id"),
        sent_at=message["date"],
    )


def _reply_to(message: Json) -> ReplyTo | None:
    quote = message.get("quote", {}).get("text")
    target = message.get("reply_to_message")
    if target is None or "forum_topic_created" in target:  # in a topic, all else "replies" to its creation
        if quote is None:
            return None
        elsewhere = message.get("external_reply", {})
        author = _origin_author(elsewhere.get("origin", {}))
        full = f"{elsewhere.get('chat', {}).get('id', '')}:{elsewhere.get('message_id', '')}"
        return ReplyTo(full, full, quote, _sender(author) if author else None, is_quote=True)
    return ReplyTo(
        id=str(target["message_id"]),
        id_full=f"{target['chat']['id']}:{target['message_id']}",
        body=quote or text_of(target) or None,
        sender=_author(target),
        is_quote=quote is not None,
    )


def _thread(message: Json) -> str | None:
    if message.get("is_topic_message"):  # without it, the thread id only names a chain of replies
        return str(message["message_thread_id"])
    if "direct_messages_topic" in message:
        return f"{DIRECT_TOPIC}{message['direct_messages_topic']['topic_id']}"
    return None


def _author(message: Json) -> Sender:
    # Beside `sender_chat`, `from` is a placeholder that all of Telegram shares.
    return _sender(message.get("sender_chat") or message.get("from") or message["chat"])


def _origin_author(origin: Json) -> Json | None:
    return origin.get("sender_user") or origin.get("sender_chat") or origin.get("chat")


def _origin_name(origin: Json) -> str:
    return origin.get("sender_user_name") or name_of(_origin_author(origin) or {}) or "someone"


# The extensions are `TelegramSender` and `TelegramChat` as stored. Building the models would double the
# cost of reading an update.
def _sender(who: Json) -> Sender:
    fields = {
        "language": who.get("language_code"),
        "is_premium": who.get("is_premium", False),
        "is_chat": "type" in who,
    }
    return Sender(
        id=str(who["id"]),
        name=name_of(who),
        username=who.get("username"),
        is_bot=who.get("is_bot", False),
        extensions={"telegram": fields},
    )


def _chat(chat: Json) -> Chat:
    fields = {"type": chat["type"], "username": chat.get("username"), "is_forum": chat.get("is_forum", False)}
    kind = _CHAT_KINDS.get(chat["type"], "group")
    return Chat(id=str(chat["id"]), kind=kind, name=name_of(chat), extensions={"telegram": fields})

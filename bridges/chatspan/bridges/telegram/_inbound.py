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
        return [_edit(body, me)]
    if kind == "callback_query":
        return [_button_press(body, me)]
    if kind == "message_reaction":
        return _reactions(body, update_id, me)
    raise Ignored(f"updates of the kind {kind} are not used")


def _edit(message: Json, me: Json) -> InboundEvent:
    event = _message(message, me)
    # Telegram also reports changes that are no edit. Those get the same id, and so count as repeats.
    checksum = zlib.crc32(event.content.encode(errors="replace"))
    event_id = f"{event.event_id}:{message.get('edit_date')}:{checksum}"
    return event.replace(kind="edit", event_id=event_id, group_id=None)


def _button_press(query: Json, me: Json) -> InboundEvent:
    message = query["message"]
    return InboundEvent(
        kind="action",
        event_id=f"{me['id']}:press:{query['id']}",
        message_id=str(message["message_id"]),
        sender=_sender(query["from"]),
        chat=_chat(message["chat"]),
        thread_id=_thread(message),
        content=query["data"],
        addressed=True,
    )


def _reactions(change: Json, update_id: int, me: Json) -> list[InboundEvent]:
    """An event for each reaction that was added. Telegram sends the whole list, before and after."""
    return [
        InboundEvent(
            kind="reaction",
            event_id=f"{me['id']}:reaction:{update_id}:{index}",
            message_id=str(change["message_id"]),
            sender=_sender(change.get("actor_chat") or change["user"]),
            chat=_chat(change["chat"]),
            content=reaction.get("emoji") or f"[{reaction['type']}]",
            sent_at=change["date"],
        )
        for index, reaction in enumerate(change["new_reaction"])
        if reaction not in change["old_reaction"]
    ]


def _message(message: Json, me: Json) -> InboundEvent:
    if not message["message_id"]:
        raise Ignored("it is seen by its sender only, and a reply would be seen by all")
    text = text_of(message)
    attachments = attachments_of(message)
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
    replies_to_me = bool(reply_to and reply_to.sender and reply_to.sender.id == str(me["id"]))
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
        addressed=addressed or replies_to_me or "direct_messages_topic" in message,
        group_id=message.get("media_group_id"),
        sent_at=message["date"],
    )


def _reply_to(message: Json) -> ReplyTo | None:
    quote = message.get("quote", {}).get("text")
    target = message.get("reply_to_message")
    if target is None or "forum_topic_created" in target:  # in a topic, all else "replies" to its creation
        if quote is None:
            return None
        # The quote is from a message in another chat or topic.
        external = message.get("external_reply", {})
        author = _origin_author(external.get("origin", {}))
        full_id = f"{external.get('chat', {}).get('id', '')}:{external.get('message_id', '')}"
        return ReplyTo(full_id, full_id, quote, _sender(author) if author else None, is_quote=True)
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
def _sender(user_or_chat: Json) -> Sender:
    fields = {
        "language": user_or_chat.get("language_code"),
        "is_premium": user_or_chat.get("is_premium", False),
        "is_chat": "type" in user_or_chat,
    }
    return Sender(
        id=str(user_or_chat["id"]),
        name=name_of(user_or_chat),
        username=user_or_chat.get("username"),
        is_bot=user_or_chat.get("is_bot", False),
        extensions={"telegram": fields},
    )


def _chat(chat: Json) -> Chat:
    fields = {"type": chat["type"], "username": chat.get("username"), "is_forum": chat.get("is_forum", False)}
    kind = _CHAT_KINDS.get(chat["type"], "group")
    return Chat(id=str(chat["id"]), kind=kind, name=name_of(chat), extensions={"telegram": fields})

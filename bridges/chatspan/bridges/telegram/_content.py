"""The words and files of a Telegram message."""

from typing import Any

from chatspan.sdk import Attachment, MediaKind

Json = dict[str, Any]

# An animation is also given as a document, so the first match decides.
_FILES: dict[str, tuple[MediaKind, str | None]] = {
    "photo": ("image", "image/jpeg"),
    "sticker": ("sticker", "image/webp"),
    "animation": ("video", "video/mp4"),
    "video": ("video", "video/mp4"),
    "video_note": ("video", "video/mp4"),
    "live_photo": ("video", "video/mp4"),
    "voice": ("voice", "audio/ogg"),
    "audio": ("audio", None),
    "document": ("document", None),
}
_UNREADABLE = ("story", "paid_media", "game", "invoice", "checklist", "giveaway")
_SPACE = " ".encode("utf-16-le")
_RICH_PARTS = ("label", "summary", "text", "alternative_text", "expression", "caption", "credit")


def text_of(message: Json) -> str:
    """What the message says, with a line of text standing for a place, a contact or a poll."""
    if text := message.get("text") or message.get("caption"):
        return str(text)
    match message:
        case {"rich_message": rich}:
            return _flatten(rich).strip()
        case {"location": {"latitude": latitude, "longitude": longitude}}:
            if venue := message.get("venue"):
                return f"[Location: {latitude}, {longitude}; {venue['title']}, {venue['address']}]"
            return f"[Location: {latitude}, {longitude}]"
        case {"contact": contact}:
            return f"[Contact: {name_of(contact)}, {contact['phone_number']}]"
        case {"poll": poll}:
            options = " / ".join(option["text"] for option in poll["options"])
            return f"[Poll: {poll['question']} ({options})]"
        case {"dice": dice}:
            return f"[{dice['emoji']} {dice['value']}]"
        case {"sticker": {"emoji": emoji}}:
            return str(emoji)
    return ""


def name_of(user_or_chat: Json) -> str | None:
    if "last_name" in user_or_chat:
        return f"{user_or_chat.get('first_name', '')} {user_or_chat['last_name']}".strip()
    return user_or_chat.get("first_name") or user_or_chat.get("title")


def attachments_of(message: Json) -> tuple[Attachment, ...]:
    if "text" in message:
        return ()
    for field, (kind, mime_type) in _FILES.items():
        if field in message:
            file = message[field][-1] if field == "photo" else message[field]  # sizes come smallest first
            if file.get("is_video") or file.get("is_animated"):
                mime_type = "video/webm" if file.get("is_video") else "application/x-tgsticker"
            mime_type = file.get("mime_type", mime_type)
            if kind == "document" and mime_type in ("image/jpeg", "image/png", "image/webp"):
                kind = "image"
            return (Attachment(kind, file["file_id"], file.get("file_name"), mime_type, file.get("file_size")),)
    return tuple(
        Attachment("document", unavailable=f"this bot cannot open a Telegram {field.replace('_', ' ')}")
        for field in _UNREADABLE
        if field in message
    )


def apply_entities(text: str, entities: list[Json], me: Json | None) -> tuple[str | None, bool]:
    """The text without the mentions of `me` and with hidden links spelt out, and whether it addresses `me`.

    The text is None for a command to another bot.
    """
    # Entities count UTF-16 units, so the work is done on that encoding, in which each unit is two bytes.
    encoded = text.encode("utf-16-le", "surrogatepass")
    handle = f"@{me['username']}".lower() if me else None
    replacements: list[tuple[int, int, str]] = []
    addressed = False
    for entity in entities:
        kind = entity["type"]
        start = entity["offset"] * 2
        end = start + entity["length"] * 2
        if kind == "text_link":
            replacements.append((end, end, f" ({entity['url']})"))
        elif me and kind in ("mention", "text_mention", "bot_command"):
            _, at_sign, name = _decode(encoded[start:end]).lower().partition("@")
            names_me = entity["user"]["id"] == me["id"] if kind == "text_mention" else at_sign + name == handle
            if names_me:
                addressed = True
                if kind == "bot_command":  # of "/help@bot", only "@bot" goes
                    start = end - 2 * len(at_sign + name)
                elif encoded[end : end + 2] == _SPACE:
                    end += 2
                replacements.append((start, end, ""))
            elif kind == "bot_command" and start == 0 and at_sign:
                return None, False

    pieces = []
    position = 0
    for start, end, replacement in sorted(replacements):
        pieces += [_decode(encoded[position:start]), replacement]
        position = max(position, end)
    text = "".join(pieces) + _decode(encoded[position:])
    return (text.strip() if addressed else text), addressed


def _decode(encoded: bytes) -> str:
    return encoded.decode("utf-16-le", "replace")


def _flatten(rich: Any) -> str:
    """A rich message as plain text: a line for each block, list item and table row."""
    if isinstance(rich, str):
        return rich
    if isinstance(rich, list):
        return "".join(map(_flatten, rich))
    lines = [" ".join(_flatten(rich[part]) for part in _RICH_PARTS if part in rich)]
    lines += [_flatten(block) for block in (*rich.get("blocks", ()), *rich.get("items", ()))]
    lines += [" | ".join(map(_flatten, row)) for row in rich.get("cells", ())]
    text = (" " if "label" in rich else "\n").join(filter(None, lines))
    return f"{text} ({rich['url']})" if "url" in rich else text

"""From a part to the parameters of a Bot API call."""

from collections.abc import Callable

from chatspan.sdk import Address, File, Key, MarkupRejected, Part, Rejected
from chatspan.sdk.markdown import Span, to_spans

from ._content import Json
from ._inbound import DIRECT_TOPIC

_PHOTO_BYTES = 10_000_000
_PHOTO_TYPES = ("image/jpeg", "image/png", "image/webp")


def number(id: str) -> int:
    try:
        return int(id)
    except ValueError:
        raise Rejected(f"{id!r} is not a Telegram id, which is a number") from None


def chat_id_of(id: str) -> int | str:
    return id if id.startswith("@") else number(id)


def chat_of(to: Address) -> Json:
    return {"chat_id": chat_id_of(to.chat_id)}


def topic_name(title: str) -> str:
    return " ".join(title.split())[:128] or "Topic"


def place_of(to: Address) -> Json:
    params, thread = chat_of(to), to.thread_id
    if thread and thread.startswith(DIRECT_TOPIC):
        params["direct_messages_topic_id"] = number(thread.removeprefix(DIRECT_TOPIC))
    elif thread and thread != "1":  # the General topic can only be reached by leaving it out
        params["message_thread_id"] = number(thread)
    return params


def envelope_of(to: Address, part: Part) -> Json:
    params = place_of(to)
    if part.quote_id:
        params["reply_parameters"] = {"message_id": number(part.quote_id), "allow_sending_without_reply": True}
    if part.silent:
        params["disable_notification"] = True
    return params


def words_of(part: Part, text_key: str = "text", entities_key: str = "entities") -> Json:
    text, spans = to_spans(part.tree)
    params: Json = {text_key: text}
    if spans:
        params[entities_key] = [_entity(span) for span in spans if not _is_email(span, text)]
    return params


def message_of(part: Part, link_previews: bool) -> Json:
    params = words_of(part)
    if not link_previews:
        params["link_preview_options"] = {"is_disabled": True}
    if part.keys:
        params["reply_markup"] = {"inline_keyboard": [[_button(key) for key in row] for row in part.keys]}
    return params


def media_types(part: Part) -> list[str]:
    """The Bot API's type for each file. A document groups only with documents."""
    types = [_media_type(file, alone=len(part.files) == 1, captioned=bool(part.text)) for file in part.files]
    return ["document"] * len(types) if "document" in types else types


def files_of(part: Part, types: list[str], upload: Callable[[bytes, str], object]) -> tuple[str, Json]:
    """The method that sends the files, and its parameters."""
    caption = words_of(part, "caption", "caption_entities") if part.text else {}
    sources = [file.url if file.data is None else upload(file.data, file.filename) for file in part.files]
    if len(sources) == 1:
        return f"send{types[0].title()}", {types[0]: sources[0], **caption}
    params: Json = {"media": []}
    for index, (type, source) in enumerate(zip(types, sources, strict=True)):
        if not isinstance(source, str):
            params[f"file{index}"], source = source, f"attach://file{index}"
        params["media"].append({"type": type, "media": source, **(caption if index == 0 else {})})
    return "sendMediaGroup", params


def _media_type(file: File, *, alone: bool, captioned: bool) -> str:
    if file.kind == "sticker" and alone and not captioned:
        return "sticker"
    if file.kind in ("image", "sticker"):
        if file.mime_type == "image/gif" and alone:
            return "animation"
        return "photo" if file.mime_type in _PHOTO_TYPES and len(file.data or b"") <= _PHOTO_BYTES else "document"
    return "audio" if file.kind == "voice" and not alone else file.kind


def _is_email(span: Span, text: str) -> bool:
    """Telegram has no mailto links, but itself links an address that is written out."""
    if not (span.url and span.url.lower().startswith("mailto:")):
        return False
    if span.url.partition(":")[2] not in text:
        raise MarkupRejected("Telegram cannot put an email address behind a label")
    return True


def _entity(span: Span) -> Json:
    entity: Json = {"type": span.kind, "offset": span.offset, "length": span.length}
    if span.url:
        entity.update(type="text_link", url=span.url)
    elif span.language:
        entity["language"] = span.language
    return entity


def _button(key: Key) -> Json:
    return {"text": key.label, **({"url": key.url} if key.url else {"callback_data": key.token})}

"""From a part to the parameters of a Bot API call."""

from collections.abc import Callable

from chatspan.sdk import Address, File, Key, MarkupRejected, Part, Rejected
from chatspan.sdk.markdown import Span, to_spans

from ._content import Json
from ._inbound import DIRECT_TOPIC

_PHOTO_BYTES = 10_000_000
_PHOTO_TYPES = ("image/jpeg", "image/png", "image/webp")


def numeric_id(id: str) -> int:
    try:
        return int(id)
    except ValueError:
        raise Rejected(f"{id!r} is not a Telegram id, which is a number") from None


def chat_id_param(id: str) -> int | str:
    return id if id.startswith("@") else numeric_id(id)


def chat_params(to: Address) -> Json:
    return {"chat_id": chat_id_param(to.chat_id)}


def topic_name(title: str) -> str:
    return " ".join(title.split())[:128] or "Topic"


def thread_params(to: Address) -> Json:
    params = chat_params(to)
    thread = to.thread_id
    if thread and thread.startswith(DIRECT_TOPIC):
        params["direct_messages_topic_id"] = numeric_id(thread.removeprefix(DIRECT_TOPIC))
    elif thread and thread != "1":  # the General topic can only be reached by leaving it out
        params["message_thread_id"] = numeric_id(thread)
    return params


def send_params(to: Address, part: Part) -> Json:
    """What every kind of new message has: where it goes, what it quotes, and whether it is silent."""
    params = thread_params(to)
    if part.quote_id:
        params["reply_parameters"] = {"message_id": numeric_id(part.quote_id), "allow_sending_without_reply": True}
    if part.silent:
        params["disable_notification"] = True
    return params


def text_params(part: Part, text_key: str = "text", entities_key: str = "entities") -> Json:
    text, spans = to_spans(part.tree)
    params: Json = {text_key: text}
    if spans:
        params[entities_key] = [_entity(span) for span in spans if not _is_email(span, text)]
    return params


def message_params(part: Part, link_previews: bool) -> Json:
    params = text_params(part)
    if not link_previews:
        params["link_preview_options"] = {"is_disabled": True}
    if part.keys:
        params["reply_markup"] = {"inline_keyboard": [[_button(key) for key in row] for row in part.keys]}
    return params


def media_types(part: Part) -> list[str]:
    """The Bot API's type for each file. A document groups only with documents."""
    types = [_media_type(file, alone=len(part.files) == 1, captioned=bool(part.text)) for file in part.files]
    return ["document"] * len(types) if "document" in types else types


def file_call(part: Part, types: list[str], upload: Callable[[bytes, str], object]) -> tuple[str, Json]:
    """The method that sends the files, and its parameters."""
    caption = text_params(part, "caption", "caption_entities") if part.text else {}
    sources = [file.url if file.data is None else upload(file.data, file.filename) for file in part.files]
    if len(sources) == 1:
        return f"send{types[0].title()}", {types[0]: sources[0], **caption}
    params: Json = {"media": []}
    for index, (media_type, source) in enumerate(zip(types, sources, strict=True)):
        if not isinstance(source, str):  # an upload is a field of its own, to which the album refers
            params[f"file{index}"] = source
            source = f"attach://file{index}"
        item = {"type": media_type, "media": source}
        params["media"].append(item | caption if index == 0 else item)
    return "sendMediaGroup", params


def _media_type(file: File, *, alone: bool, captioned: bool) -> str:
    if file.kind == "sticker" and alone and not captioned:
        return "sticker"
    if file.kind in ("image", "sticker"):
        if file.mime_type == "image/gif" and alone:
            return "animation"
        fits_a_photo = file.mime_type in _PHOTO_TYPES and len(file.data or b"") <= _PHOTO_BYTES
        return "photo" if fits_a_photo else "document"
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
    if key.url:
        return {"text": key.label, "url": key.url}
    return {"text": key.label, "callback_data": key.token}

"""The one place where events become text for a model. Nothing that a user types can pass for one of its tags."""

import html
import re
from collections.abc import Sequence

import msgspec

from chatspan.sdk import Chat, InboundEvent, Sender

MAX_QUOTE_CHARS = 2000
MAX_OVERHEARD_CHARS = 500
_MAX_ATTRIBUTE_CHARS = 500
_OUR_TAGS = re.compile(r"<(?=\s*+/?\s*+(?:message|quote|forward|attachment|sender|chat|overheard)\b)", re.IGNORECASE)


def as_text(text: str) -> str:
    """Only these tags are defused, so that code and other markup reach the model as they were typed."""
    return _OUR_TAGS.sub("&lt;", text) if "<" in text else text


def tag(name: str, attributes: dict[str, object], inside: str | None = None) -> str:
    """`inside` must have been through `as_text`."""
    listed = "".join(f' {key}="{_attribute(value)}"' for key, value in attributes.items() if value is not None)
    return f"<{name}{listed}/>" if inside is None else f"<{name}{listed}>{inside}</{name}>"


def describe(event: InboundEvent, attachments: Sequence[str] = ()) -> str:
    """One message. In a direct chat with nothing around it, that is just its text."""
    text = as_text(event.content)
    if event.forwarded_from:
        text = tag("forward", {"from": event.forwarded_from}, text)
    pieces = [text, *attachments]
    if (quoted := event.reply_to) and quoted.body:
        author = _who(quoted.sender) if quoted.sender else {}
        pieces.insert(0, tag("quote", author, as_text(quoted.body[:MAX_QUOTE_CHARS])))
    for name, holder in (("chat", event.chat), ("sender", event.sender)):
        if holder.for_model and (fields := _fields(holder)):
            pieces.insert(0, tag(name, fields))
    body = "\n".join(filter(None, pieces))
    return body if event.chat.kind == "direct" else tag("message", _who(event.sender), body)


def overheard_line(event: InboundEvent) -> str:
    files = "".join(tag("attachment", {"kind": attachment.kind}) for attachment in event.attachments[:10])
    return tag("message", _who(event.sender), as_text(event.content[:MAX_OVERHEARD_CHARS]) + files)


def with_overheard(prompt: str, lines: Sequence[str]) -> str:
    heard = tag("overheard", {"note": "said in this chat meanwhile, not to you"}, "\n".join(["", *lines, ""]))
    return f"{heard}\n{prompt}"


def _who(sender: Sender) -> dict[str, object]:
    return {"id": sender.id, "name": sender.name or sender.username}


def _fields(holder: Sender | Chat) -> dict[str, object]:
    paths = (path.partition(".") for path in holder.for_model)
    return {f"{key}.{name}": holder.extensions[key].get(name) for key, _, name in paths if key in holder.extensions}


def _attribute(value: object) -> str:
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return html.escape(" ".join(text[:_MAX_ATTRIBUTE_CHARS].split()))

"""From a request's body to an event."""

import codecs
from typing import Any

import msgspec

from chatspan.sdk import Attachment, Chat, InboundEvent, InvalidEvent, Record, ReplyTo, Sender, nearest

MAX_DEPTH = 32
_TOO_DEEP = f"The JSON is nested more than {MAX_DEPTH} levels deep. Flatten it."
_ID_KEYS = frozenset({"id", "message_id", "event_id", "thread_id", "group_id", "parent_ids", "roles"})
_NESTED_RECORDS: dict[str, type[Record]] = {
    "sender": Sender,
    "chat": Chat,
    "reply_to": ReplyTo,
    "attachments": Attachment,
}


def read_event(body: bytes) -> InboundEvent:
    """The event, or an `InvalidEvent` that names the field."""
    try:
        document = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
        _check_depth(document)
        return msgspec.convert(_normalize(document, InboundEvent, "$"), InboundEvent)
    except RecursionError:
        raise InvalidEvent(_TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidEvent(f"The body is not an event in UTF-8 JSON: {error}") from None


def _check_depth(value: object, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise InvalidEvent(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _normalize(value: Any, record_type: type[Record], path: str) -> Any:
    """Refuse a misspelt key, which would otherwise be lost in silence, and take whole numbers as ids."""
    if isinstance(value, list):
        return [_normalize(item, record_type, f"{path}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    normalized = {}
    for key, item in value.items():
        if key not in record_type.__struct_fields__:
            hint = nearest(key[:80], record_type.__struct_fields__)
            raise InvalidEvent(f"Unknown key `{path}.{key[:80]}`. {hint}")
        if key in _NESTED_RECORDS:
            item = _normalize(item, _NESTED_RECORDS[key], f"{path}.{key}")
        elif key in _ID_KEYS:
            item = [_as_id(one) for one in item] if isinstance(item, list) else _as_id(item)
        if item is not None:
            normalized[key] = item
    return normalized


def _as_id(value: object) -> object:
    return str(value) if type(value) is int else value

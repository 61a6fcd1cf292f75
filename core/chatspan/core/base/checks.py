"""Checking records where they enter the gateway. Nothing is checked again between its own stages."""

from typing import TypeVar

import msgspec

from chatspan.sdk import Reply, ReplyPayload

T = TypeVar("T")

MAX_REPLY_CHARS = 2_000_000
MALFORMED = (msgspec.MsgspecError, TypeError, ValueError, RecursionError)


def checked(value: T) -> T:
    """A well-typed copy that shares nothing with `value`. The error, one of `MALFORMED`, names the field."""
    return msgspec.json.decode(msgspec.json.encode(value), type=type(value))


def whole_characters(text: str) -> str:
    """Replace halves of surrogate pairs, which no encoding can carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_payload(reply: Reply) -> ReplyPayload:
    """A checked payload from what an agent or a plugin gave as a reply."""
    if not isinstance(reply, str | ReplyPayload):
        raise TypeError(f"a reply is a str or a ReplyPayload, not {type(reply).__name__}")
    payload = ReplyPayload(whole_characters(reply)) if isinstance(reply, str) else checked(reply)
    if len(payload.text) > MAX_REPLY_CHARS:
        raise ValueError(f"a reply holds at most {MAX_REPLY_CHARS:,} characters")
    return payload

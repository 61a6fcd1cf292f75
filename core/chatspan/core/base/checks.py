"""Checking records where they enter the gateway. Nothing is checked again between its own stages."""

import logging
from typing import TypeVar

import msgspec

from chatspan.sdk import Button, Media, Presentation, Reply, ReplyPayload

log = logging.getLogger("chatspan")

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
    if isinstance(reply, str):
        payload = ReplyPayload(whole_characters(reply))
    else:
        try:
            payload = checked(reply)
        except MALFORMED:
            payload = checked(_without_malformed_extras(reply))
    if len(payload.text) > MAX_REPLY_CHARS:
        raise ValueError(f"a reply holds at most {MAX_REPLY_CHARS:,} characters")
    return payload


def _without_malformed_extras(reply: ReplyPayload) -> ReplyPayload:
    """A malformed file or button becomes an empty one, which the chat is then told could not be sent."""
    if isinstance(reply.text, str):
        reply = reply.replace(text=whole_characters(reply.text))
    if isinstance(reply.media, tuple | list):
        reply = reply.replace(media=tuple(_checked_or(item, Media()) for item in reply.media))
    if isinstance(reply.presentation, Presentation):
        buttons = tuple(_checked_or(button, Button("")) for button in reply.presentation.buttons)
        reply = reply.replace(presentation=Presentation(buttons))
    return reply


def _checked_or(value: T, empty: T) -> T:
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=type(empty))
    except MALFORMED as error:
        log.warning("A reply's %s is malformed: %s", type(empty).__name__, error)
        return empty

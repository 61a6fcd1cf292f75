"""All the text in a payload that a chat can see, with its labels, names and URLs, and masking secrets in it."""

import asyncio
from collections.abc import Callable
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from chatspan.core.base.redaction import MASK, Secrets
from chatspan.sdk import Button, Dispatch, Media, Presentation, ReplyPayload, markdown
from chatspan.sdk._shown import LONG_TEXT, markup_joins_a_word, shown_text


def as_source(text: str) -> str:
    """Markdown that shows this text. The mask stays as it is, so that it can be read in the history."""
    return MASK.join(map(markdown.escape, text.split(MASK)))


def name_of(item: Media) -> str:
    try:
        path = item.path or urlsplit(item.url or "").path
    except ValueError:
        path = ""
    return item.filename or PurePosixPath(path).name or "file"


def extras_of(payload: ReplyPayload) -> list[str]:
    """Each distinct text that `with_extras` would change."""
    found: dict[str, str] = {}
    with_extras(payload, lambda text: found.setdefault(text, text))
    return list(found)


def with_extras(payload: ReplyPayload, change: Callable[[str], str]) -> ReplyPayload:
    """The payload with `change` applied to its buttons' labels and URLs, its files' names and URLs, and a reaction."""
    if payload.media:
        payload = payload.replace(media=tuple(_changed_media(item, change) for item in payload.media))
    if payload.presentation:
        buttons = tuple(_changed_button(button, change) for button in payload.presentation.buttons)
        payload = payload.replace(presentation=Presentation(buttons))
    how = payload.delivery
    # A reaction is written out where there is no text. Beside one, only letters in it could say anything.
    if how and how.react and (not payload.text or any(map(str.isalnum, how.react))):
        payload = payload.replace(delivery=how.replace(react=change(how.react)))
    return payload


def _changed_media(item: Media, change: Callable[[str], str]) -> Media:
    name = name_of(item)
    if (new_name := change(name)) != name:
        item = item.replace(filename=new_name or "file")
    return item.replace(url=change(item.url)) if item.url else item


def _changed_button(button: Button, change: Callable[[str], str]) -> Button:
    return button.replace(label=button.label and change(button.label), url=button.url and change(button.url))


async def without_secrets(message: Dispatch, secrets: Secrets) -> Dispatch:
    """The message with every known secret masked. Most hold none, and are returned as they are."""
    if not secrets.masks_text:
        return message
    for index, payload in enumerate(message.payloads):
        if len(payload.text) > LONG_TEXT:
            masked = await asyncio.to_thread(_masked, payload, secrets)
        else:
            masked = _masked(payload, secrets)
        if masked is not payload:
            message = message.replace(payloads=(*message.payloads[:index], masked, *message.payloads[index + 1 :]))
    return message


def _masked(payload: ReplyPayload, secrets: Secrets) -> ReplyPayload:
    if (text := _masked_source(payload.text, secrets)) is not payload.text:
        payload = payload.replace(text=text)
    if payload.spoken_text:
        payload = payload.replace(spoken_text=_masked_source(payload.spoken_text, secrets))
    if payload.presentation:  # a button's value is never shown, but it is stored
        buttons = (button.replace(value=secrets.scrub_text(button.value)) for button in payload.presentation.buttons)
        payload = payload.replace(presentation=Presentation(tuple(buttons)))
    if payload.media or payload.presentation or payload.delivery:
        payload = with_extras(payload, secrets.scrub_text)
    return payload


def _masked_source(source: str, secrets: Secrets) -> str:
    """`scrub_text` sees through escapes and emphasis. Entities, tags and links take the parser."""
    source = secrets.scrub_text(source)
    has_such_markup = "&" in source or "<" in source or "[" in source
    if has_such_markup and markup_joins_a_word(source):
        shown = shown_text(markdown.parse(source))
        if (masked := secrets.scrub_text(shown)) != shown:
            return as_source(masked)
    return source

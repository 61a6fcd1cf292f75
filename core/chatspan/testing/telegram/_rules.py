"""The platform's limits. Where Telegram silently drops or repairs something, the fake refuses it."""

import math
import time
from collections import defaultdict, deque
from itertools import combinations
from urllib.parse import urlsplit

from .._server import Json
from ._state import bad_request, too_many_requests

_CODE = {"code", "pre"}


def utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def check_text(text: str, entities: list[Json], limit: int) -> None:
    length = utf16_length(text)
    if length > limit:
        raise bad_request("message is too long" if limit > 1024 else "message caption is too long")
    if len(entities) > 100:
        raise bad_request("ENTITIES_TOO_LONG")
    for entity in entities:
        if not 0 <= entity["offset"] < entity["offset"] + entity["length"] <= length:
            raise bad_request("can't parse entities: an entity is empty or outside the text")
        if entity["type"] == "text_link" and not entity["url"].lower().startswith(("http", "tg:")):
            raise bad_request(f"entity URL '{entity['url']}' is invalid: unsupported URL protocol")
        if entity["type"] == "text_link" and not _is_public(entity["url"]):
            raise bad_request(f"entity URL '{entity['url']}' is invalid: Wrong HTTP URL")
    spans = sorted((e["offset"], -e["length"], e["type"] != "blockquote", e["type"]) for e in entities)
    for (start, size, _, outer), (inner_start, inner_size, _, inner) in combinations(spans, 2):
        if inner_start < start - size and (
            inner_start - inner_size > start - size
            or outer in _CODE
            or (inner in _CODE and outer != "blockquote")
            or inner == "blockquote"
            or inner == outer == "text_link"
        ):
            raise bad_request(f"can't parse entities: {inner} can't be inside {outer}")


def checked_buttons(params: Json) -> list[list[Json]]:
    rows: list[list[Json]] = params.get("reply_markup", {}).get("inline_keyboard", [])
    if any(len(row) > 8 for row in rows) or sum(map(len, rows)) > 100:
        raise bad_request("reply markup is too long")
    for button in (button for row in rows for button in row):
        if "url" not in button and not 1 <= len(button.get("callback_data", "").encode()) <= 64:
            raise bad_request("BUTTON_DATA_INVALID")
        if "url" in button and not _is_public(button["url"]):
            raise bad_request(f"inline keyboard button URL '{button['url']}' is invalid: Wrong HTTP URL")
    return rows


def _is_public(url: str) -> bool:
    """Telegram takes no web address whose host lacks a dot, such as localhost."""
    parts = urlsplit(url)
    return parts.scheme == "tg" or (parts.scheme in ("http", "https") and "." in (parts.hostname or ""))


class FloodControl:
    """Sliding windows: 1 a second in a chat, 20 a minute in a group, 30 a second in all.

    Telegram publishes no rate for drafts. Here a chat's drafts have a window of their own.
    """

    def __init__(self) -> None:
        self._times: defaultdict[object, deque[float]] = defaultdict(lambda: deque(maxlen=30))

    def admit(self, chat_id: int, *, draft: bool) -> None:
        now = time.monotonic()
        chat, overall = self._times[chat_id, draft], self._times[None]
        windows = [(chat, 1, 1), (overall, 30, 1), *([(chat, 20, 60)] if chat_id < 0 else [])]
        for times, count, seconds in windows:
            if len(times) >= count and (wait := times[-count] + seconds - now) > 0:
                raise too_many_requests(math.ceil(wait))
        chat.append(now)
        overall.append(now)

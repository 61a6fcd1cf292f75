"""Reading a stored row with no type assumed, so that one which the gateway cannot decode is still shown or erased."""

from typing import Any

import msgspec

from chatspan.core.base.checks import MALFORMED


def decoded(stored: bytes | str | None) -> Any:
    """What is no JSON is given as text."""
    try:
        return msgspec.json.decode(stored or b"null")
    except MALFORMED:
        return stored.decode(errors="replace") if isinstance(stored, bytes) else str(stored)


def field(content: Any, *path: str) -> Any:
    for name in path:
        content = content.get(name) if isinstance(content, dict) else None
    return content


def text_at(content: Any, *path: str) -> str | None:
    value = field(content, *path)
    return value if isinstance(value, str) else None

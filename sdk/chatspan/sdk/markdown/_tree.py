"""A formatted text: what the reader sees, and the tree of marks laid over it."""

import re
from collections.abc import Iterable
from typing import Literal

import msgspec

Unit = Literal["characters", "utf16", "bytes"]
Markup = Literal["plain", "markdown", "spans"]
Kind = Literal["bold", "italic", "strikethrough", "spoiler", "code", "pre", "link", "blockquote", "heading", "marker"]

_SURROGATE = re.compile("[\ud800-\udfff]")


class Mark(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A style over `text[start:end]`. `detail` is a link's URL, code's language or a heading's hashes."""

    kind: Kind
    start: int
    end: int
    detail: str = ""


class Node(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A formatted text. Make one with `parse` or `literal`, and read it with a `to_*` function.

    The marks are a tree in pre-order. No kind holds itself, so the number of kinds bounds the depth.
    """

    text: str = ""
    marks: tuple[Mark, ...] = ()


def literal(text: str) -> Node:
    """The text as it is, with nothing in it read as markup."""
    if not text.isascii() and _SURROGATE.search(text):  # half an emoji can be neither stored nor sent
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return Node(text)


def measure(text: str, unit: Unit) -> int:
    """The length of the text in code points, UTF-16 units or UTF-8 bytes."""
    if unit == "characters" or text.isascii():
        return len(text)
    if unit == "utf16":
        return len(text.encode("utf-16-le", "surrogatepass")) // 2
    return len(text.encode("utf-8", "surrogatepass"))


def clip(text: str, marks: Iterable[Mark], start: int, end: int) -> Node:
    """`text[start:end]` without trailing whitespace, under the marks that reach into it."""
    text = text[start:end].rstrip()
    end = start + len(text)
    kept = []
    for mark in marks:
        if start <= mark.start and mark.end <= end:
            kept.append(Mark(mark.kind, mark.start - start, mark.end - start, mark.detail) if start else mark)
        elif mark.start < end and mark.end > start:
            kept.append(Mark(mark.kind, max(mark.start, start) - start, min(mark.end, end) - start, mark.detail))
    return Node(text, tuple(kept))

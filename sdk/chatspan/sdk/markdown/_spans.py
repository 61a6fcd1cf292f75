"""A Node as bare text with a list of styled ranges."""

import re
from bisect import bisect_left
from typing import Literal

import msgspec

from chatspan.sdk.markdown._tree import Mark, Node, clip, measure

SpanKind = Literal["bold", "italic", "strikethrough", "spoiler", "code", "pre", "link", "blockquote"]

_TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")


class Span(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A styled range, in UTF-16 units. A link has a `url`, and a pre may have a `language`."""

    kind: SpanKind
    offset: int
    length: int
    url: str | None = None
    language: str | None = None


def to_spans(node: Node) -> tuple[str, list[Span]]:
    """The text and its spans, outermost first. Code holds no span and lies in none but a blockquote."""
    if not node.marks:
        return node.text.strip(), []
    node = clip(node.text, node.marks, 0, len(node.text)) if node.text[-1].isspace() else node
    text = node.text
    wide = [found.start() for found in _TWO_UNITS.finditer(text)] if measure(text, "utf16") > len(text) else []
    spans = []
    for kind, start, end, detail in sorted(span_ranges(node), key=lambda item: (item[1], -item[2])):
        if wide:
            start, end = start + bisect_left(wide, start), end + bisect_left(wide, end)
        url, language = (detail, None) if kind == "link" else (None, detail or None)
        spans.append(Span(kind, start, end - start, url, language))
    return text, spans


def span_ranges(node: Node) -> list[tuple[SpanKind, int, int, str]]:
    # A link must stay clickable and a spoiler hidden, so code in them yields. Other styles yield to code.
    marks: list[Mark] = []
    code: list[Mark] = []
    covered = 0
    for mark in node.marks:
        if mark.kind in ("link", "spoiler"):
            covered = max(covered, mark.end)
        elif mark.kind == "code":
            if mark.start < covered:
                continue
            code.append(mark)
        marks.append(mark)
    starts = [mark.start for mark in code]
    ranges: list[tuple[SpanKind, int, int, str]] = []
    for mark in marks:
        kind, start, detail = mark.kind, mark.start, mark.detail
        if kind == "marker":
            continue
        if kind == "heading":
            kind, detail = "bold", ""
        if code and kind in ("bold", "italic", "strikethrough"):
            for hole in code[bisect_left(starts, start) : bisect_left(starts, mark.end)]:
                ranges.append((kind, start, hole.start, ""))
                start = hole.end
        ranges.append((kind, start, mark.end, detail))
    return [item for item in ranges if node.text[item[1] : item[2]].strip()]

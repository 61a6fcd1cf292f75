"""A Node as bare text with a list of styled ranges."""

from bisect import bisect_left
from itertools import pairwise
from typing import Literal

import msgspec

from chatspan.sdk.markdown._tree import Mark, Node, clip, measure

SpanKind = Literal["bold", "italic", "strikethrough", "spoiler", "code", "pre", "link", "blockquote"]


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
    ranges = sorted(span_ranges(node), key=lambda item: (item[1], -item[2]))
    units = {0: 0}
    for before, at in pairwise(sorted({0, *(edge for item in ranges for edge in item[1:3])})):
        units[at] = units[before] + measure(text[before:at], "utf16")
    return text, [
        Span(
            kind,
            units[start],
            units[end] - units[start],
            detail if kind == "link" else None,
            detail if kind == "pre" and detail else None,
        )
        for kind, start, end, detail in ranges
    ]


def span_ranges(node: Node) -> list[tuple[SpanKind, int, int, str]]:
    # A link must stay clickable and a spoiler hidden, so code in them yields. Other styles yield to code.
    marks: list[Mark] = []
    covered = 0
    for mark in node.marks:
        if mark.kind in ("link", "spoiler"):
            covered = max(covered, mark.end)
        if mark.kind != "code" or mark.start >= covered:
            marks.append(mark)
    code = [mark for mark in marks if mark.kind == "code"]
    starts = [mark.start for mark in code]
    ranges: list[tuple[SpanKind, int, int, str]] = []
    for mark in marks:
        if mark.kind == "marker":
            continue
        kind = "bold" if mark.kind == "heading" else mark.kind
        start = mark.start
        if code and kind in ("bold", "italic", "strikethrough"):
            for hole in code[bisect_left(starts, start) : bisect_left(starts, mark.end)]:
                ranges.append((kind, start, hole.start, ""))
                start = hole.end
        ranges.append((kind, start, mark.end, mark.detail))
    return [item for item in ranges if node.text[item[1] : item[2]].strip()]

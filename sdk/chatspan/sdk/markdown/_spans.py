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
    # Marks count code points. Each character of two UTF-16 units moves the offsets after it on by one.
    wide_positions = []
    if measure(text, "utf16") > len(text):
        wide_positions = [found.start() for found in _TWO_UNITS.finditer(text)]
    spans = []
    for kind, start, end, detail in sorted(span_ranges(node), key=lambda item: (item[1], -item[2])):
        if wide_positions:
            start = start + bisect_left(wide_positions, start)
            end = end + bisect_left(wide_positions, end)
        if kind == "link":
            spans.append(Span(kind, start, end - start, detail))
        else:
            spans.append(Span(kind, start, end - start, None, detail or None))
    return text, spans


def span_ranges(node: Node) -> list[tuple[SpanKind, int, int, str]]:
    """Each span's kind, start, end and detail, in code points.

    Code cannot overlap another inline span. A link must stay clickable and a spoiler hidden, so code inside them
    loses its style. Any other style is cut into the ranges around the code.
    """
    marks: list[Mark] = []
    code: list[Mark] = []
    covered_until = 0
    for mark in node.marks:
        if mark.kind in ("link", "spoiler"):
            covered_until = max(covered_until, mark.end)
        elif mark.kind == "code":
            if mark.start < covered_until:
                continue
            code.append(mark)
        marks.append(mark)
    code_starts = [mark.start for mark in code]
    ranges: list[tuple[SpanKind, int, int, str]] = []
    for mark in marks:
        kind = mark.kind
        start = mark.start
        detail = mark.detail
        if kind == "marker":
            continue
        if kind == "heading":
            kind = "bold"
            detail = ""
        if code and kind in ("bold", "italic", "strikethrough"):
            for code_mark in code[bisect_left(code_starts, start) : bisect_left(code_starts, mark.end)]:
                ranges.append((kind, start, code_mark.start, ""))
                start = code_mark.end
        ranges.append((kind, start, mark.end, detail))
    return [(kind, start, end, detail) for kind, start, end, detail in ranges if node.text[start:end].strip()]

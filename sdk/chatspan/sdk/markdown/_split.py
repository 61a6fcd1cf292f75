"""Cutting a Node into parts that each fit a message."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator

import msgspec

from chatspan.sdk.markdown._render import min_markdown_overhead, to_markdown, to_plain
from chatspan.sdk.markdown._spans import span_ranges
from chatspan.sdk.markdown._tree import Mark, Markup, Node, Unit, clip, measure

_SMALLEST_LIMIT = 16
_GUESSES = 4
_HALF_FULL = 0.5  # a better boundary is not worth a part emptier than this
_VISIBLE = re.compile(r"\S")
_BLOCK = re.compile(r"\n[ \t]*\n")
_LINE = re.compile(r"\n")
_SENTENCE = re.compile(r"(?<=[.!?…])\s|(?<=[。！？])(?![」』）”。！？])")
_WORD = re.compile(r"[^\S\xa0\u202f]+")


class _Capacity(msgspec.Struct, frozen=True):
    """What one message can hold."""

    limit: int
    unit: Unit
    markup: Markup
    max_spans: int | None

    def fullness(self, part: Node) -> float:
        """How full this part makes a message. Above 1, it does not fit."""
        if self.markup != "spans":
            rendered = to_plain(part) if self.markup == "plain" else to_markdown(part)
            return measure(rendered, self.unit) / self.limit
        spans = len(span_ranges(part)) / self.max_spans if self.max_spans and part.marks else 0
        return max(measure(part.text, self.unit) / self.limit, spans)

    def latest_end(self, marks: list[Mark], start: int) -> int:
        """No part from `start` fits if it ends later. Unlike `fullness`, this renders nothing."""
        stop = start + self.limit
        if self.markup == "markdown":
            for mark in marks:
                if mark.start >= stop:
                    break
                stop = max(mark.start, stop - min_markdown_overhead(mark))
        elif self.markup == "spans" and self.max_spans:
            outermost = 0  # marks inside no other, each of which makes at least one span
            covered_until = 0
            for mark in marks:
                if mark.start >= covered_until and mark.kind != "marker":
                    outermost = outermost + 1
                    covered_until = mark.end
                    if outermost > self.max_spans:
                        return mark.start
        return stop


def split(
    node: Node, limit: int, *, unit: Unit = "characters", markup: Markup = "plain", max_spans: int | None = None
) -> list[Node]:
    """Parts whose rendering in `markup` is not blank and is within `limit` and `max_spans`.

    Only whitespace at the cuts is dropped. Each cut is the last good boundary that fits, so it stays
    where it is while the text grows.
    """
    if limit < _SMALLEST_LIMIT:
        raise ValueError(f"A limit of {limit} leaves no room for text: use {_SMALLEST_LIMIT} or more.")
    if max_spans is not None and max_spans < 1:
        raise ValueError(f"max_spans is {max_spans}: use 1 or more, or markup='plain' for no spans.")
    capacity = _Capacity(limit, unit, markup, max_spans)
    if len(node.text) <= limit and capacity.fullness(node) <= 1:
        return [node] if node.text.strip() else []
    return list(_parts(_spell_out_long_links(node, capacity), capacity))


def _spell_out_long_links(node: Node, capacity: _Capacity) -> Node:
    """Links are never cut, so one that cannot fit a part becomes its label and its target as text."""
    text = node.text
    long_links: list[Mark] = []
    pieces: list[str] = []
    added = [0]  # how much longer the text is after each of those links
    position = 0
    for mark in node.marks:
        # No character takes more than four units, however it is escaped and measured.
        if mark.kind != "link" or 4 * (mark.end - mark.start + len(mark.detail) + 4) <= capacity.limit:
            continue
        if capacity.fullness(link := clip(text, [mark], mark.start, mark.end)) > 1:
            long_links.append(mark)
            pieces += text[position : mark.start], to_plain(link)
            added.append(added[-1] + len(pieces[-1]) - len(link.text))
            position = mark.end
    if not long_links:
        return node
    ends = [mark.end for mark in long_links]
    dropped = set(long_links)

    def moved(offset: int) -> int:
        return offset + added[bisect_right(ends, offset)]

    kept = (mark for mark in node.marks if mark not in dropped)
    marks = [Mark(mark.kind, moved(mark.start), moved(mark.end), mark.detail) for mark in kept]
    return Node("".join(pieces) + text[position:], tuple(marks))


def _parts(node: Node, capacity: _Capacity) -> Iterator[Node]:
    text = node.text
    limit = capacity.limit
    end = 0
    next_mark = 0
    marks: list[Mark] = []  # those that reach into the next `limit` characters
    while visible := _VISIBLE.search(text, end):
        start = visible.start()
        while next_mark < len(node.marks) and node.marks[next_mark].start < start + limit:
            marks.append(node.marks[next_mark])
            next_mark += 1
        marks = [mark for mark in marks if mark.end > start]
        # A part starts at a visible character, except that a line of code keeps its indentation.
        line_start = text.rfind("\n", end, start) + 1
        indented = (line_start or not end) and start - line_start < limit // 2
        if indented and any(mark.kind == "pre" and mark.start <= line_start for mark in marks[:2]):
            start = line_start
        # Under a tiny limit the delimiters alone may not fit, and then the styles give way to the text.
        links = [mark for mark in marks if mark.kind == "link"]
        end, part = (
            _cut(text, marks, start, capacity)
            or _cut(text, links, visible.start(), capacity)
            or _cut(text, links, visible.start(), capacity, anywhere=True)
            or (visible.end(), Node(visible[0]))
        )
        yield part


def _cut(
    text: str, marks: list[Mark], start: int, capacity: _Capacity, *, anywhere: bool = False
) -> tuple[int, Node] | None:
    """The end of the best part that begins at `start`, and that part; None if nothing fits."""
    stop = min(capacity.latest_end(marks, start), len(text))
    starts = [mark.start for mark in marks]
    measured: dict[int, tuple[float, Node]] = {}

    def fullness_at(end: int) -> float:
        if end not in measured:
            part = clip(text, marks[: bisect_left(starts, end)], start, end)
            measured[end] = capacity.fullness(part), part
        return measured[end][0]

    # Nothing is cut out of a link, or parted from its list marker.
    forbidden: set[int] = set()
    for mark in marks:
        if mark.kind == "link":
            forbidden.update(range(mark.start + 1, mark.end))
        elif mark.kind == "marker":
            forbidden.add(mark.end)
    levels = [(list(range(start, stop + 1)), 0.0)] if anywhere else _boundaries(text, marks, start, stop)
    for boundaries, min_fullness in levels:
        ends = [end for end in boundaries if start < end <= stop and end not in forbidden]
        fitting = _count_fitting(ends, start, fullness_at)
        if not fitting:
            continue
        end = ends[fitting - 1]
        if min_fullness <= fullness_at(end) <= 1 and (part := measured[end][1]).text:
            return end, part
    return None


def _count_fitting(ends: list[int], start: int, fullness_at: Callable[[int], float]) -> int:
    """How many of these ascending ends give a part that fits.

    Each test renders a part, which is costly. Fullness is about proportional to length, so a few estimates mostly
    find the answer, and a binary search does the rest. The ends before `low` fit, and those from `high` on do not.
    """
    low = 0
    high = len(ends)
    estimated_end = math.inf
    for _ in range(_GUESSES):
        if low == high:
            break
        index = max(low, bisect_right(ends, estimated_end, low, high) - 1)
        fullness = fullness_at(ends[index])
        if fullness <= 1:
            low = index + 1
        else:
            high = index
        estimated_end = start + (ends[index] - start) / fullness if fullness else math.inf
    return bisect_right(ends, 1.0, low, high, key=fullness_at)


def _boundaries(text: str, marks: list[Mark], start: int, stop: int) -> Iterator[tuple[list[int], float]]:
    """Places to cut, best kind first, each with how full it must leave the part."""

    def find(pattern: re.Pattern[str]) -> list[int]:
        return [found.start() for found in pattern.finditer(text, start, stop + 2)]

    if not _VISIBLE.search(text, stop):
        yield [stop], 0
    code = [mark for mark in marks if mark.kind == "pre"]
    edges = [edge for mark in code for edge in (mark.start, mark.end)]
    headings = {mark.end for mark in marks if mark.kind == "heading"}
    # A blank line inside code ends no block, and a heading stays with what follows it.
    blocks = {position for position in find(_BLOCK) if bisect_right(edges, position) % 2 == 0}
    yield sorted(blocks.union(mark.end for mark in code) - headings), _HALF_FULL
    yield [position for position in find(_LINE) if position not in headings], _HALF_FULL
    yield find(_SENTENCE), _HALF_FULL
    yield find(_WORD), 0
    import regex  # the standard library does not know where a grapheme ends

    # Left to \X, each flag in a row would count all those before it.
    graphemes = regex.finditer(r"\p{RI}{2}(?=\p{RI})|\X", text[start : stop + 2])
    yield [start + found.end() for found in graphemes], 0

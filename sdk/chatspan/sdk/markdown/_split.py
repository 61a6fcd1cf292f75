"""Cutting a Node into parts that each fit a message."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator

import msgspec

from chatspan.sdk.markdown._render import least_markdown, to_markdown, to_plain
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


class _Room(msgspec.Struct, frozen=True):
    """What one message can hold."""

    limit: int
    unit: Unit
    markup: Markup
    max_spans: int | None

    def load(self, part: Node) -> float:
        """The share of the room that this part takes."""
        if self.markup != "spans":
            return measure(to_plain(part) if self.markup == "plain" else to_markdown(part), self.unit) / self.limit
        spans = len(span_ranges(part)) / self.max_spans if self.max_spans and part.marks else 0
        return max(measure(part.text, self.unit) / self.limit, spans)

    def reach(self, marks: list[Mark], start: int) -> int:
        """No part from `start` fits if it ends later. Unlike `load`, this renders nothing."""
        stop = start + self.limit
        if self.markup == "markdown":
            for mark in marks:
                if mark.start >= stop:
                    break
                stop = max(mark.start, stop - least_markdown(mark))
        elif self.markup == "spans" and self.max_spans:
            outermost, covered = 0, 0  # each of those makes a span or more
            for mark in marks:
                if mark.start >= covered and mark.kind != "marker":
                    outermost, covered = outermost + 1, mark.end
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
    room = _Room(limit, unit, markup, max_spans)
    if len(node.text) <= limit and room.load(node) <= 1:
        return [node] if node.text.strip() else []
    return list(_parts(_spell_out_long_links(node, room), room))


def _spell_out_long_links(node: Node, room: _Room) -> Node:
    """Links are never cut, so one that cannot fit a part becomes its label and its target as text."""
    text = node.text
    long: list[Mark] = []
    pieces: list[str] = []
    added, at = [0], 0
    for mark in node.marks:
        # No character takes more than four units, however it is escaped and measured.
        if mark.kind != "link" or 4 * (mark.end - mark.start + len(mark.detail) + 4) <= room.limit:
            continue
        if room.load(link := clip(text, [mark], mark.start, mark.end)) > 1:
            long.append(mark)
            pieces += text[at : mark.start], to_plain(link)
            added.append(added[-1] + len(pieces[-1]) - len(link.text))
            at = mark.end
    if not long:
        return node
    ends, dropped = [mark.end for mark in long], set(long)
    marks = [
        Mark(m.kind, m.start + added[bisect_right(ends, m.start)], m.end + added[bisect_right(ends, m.end)], m.detail)
        for m in node.marks
        if m not in dropped
    ]
    return Node("".join(pieces) + text[at:], tuple(marks))


def _parts(node: Node, room: _Room) -> Iterator[Node]:
    text, limit, end, seen = node.text, room.limit, 0, 0
    marks: list[Mark] = []  # those that reach into the next `limit` characters
    while visible := _VISIBLE.search(text, end):
        start = visible.start()
        while seen < len(node.marks) and node.marks[seen].start < start + limit:
            marks.append(node.marks[seen])
            seen += 1
        marks = [mark for mark in marks if mark.end > start]
        line = text.rfind("\n", end, start) + 1
        indented = (line or not end) and start - line < limit // 2
        if indented and any(mark.kind == "pre" and mark.start <= line for mark in marks[:2]):
            start = line
        # Under a tiny limit the delimiters alone may not fit, and then the styles give way to the text.
        links = [mark for mark in marks if mark.kind == "link"]
        end, part = (
            _cut(text, marks, start, room)
            or _cut(text, links, visible.start(), room)
            or _cut(text, links, visible.start(), room, anywhere=True)
            or (visible.end(), Node(visible[0]))
        )
        yield part


def _cut(text: str, marks: list[Mark], start: int, room: _Room, *, anywhere: bool = False) -> tuple[int, Node] | None:
    """The end of the best part that begins at `start`, and that part; None if nothing fits."""
    stop = min(room.reach(marks, start), len(text))
    starts = [mark.start for mark in marks]
    loads: dict[int, tuple[float, Node]] = {}

    def load_at(end: int) -> float:
        if end not in loads:
            part = clip(text, marks[: bisect_left(starts, end)], start, end)
            loads[end] = room.load(part), part
        return loads[end][0]

    # Nothing is cut out of a link, or parted from its list marker.
    barred: set[int] = set()
    for mark in marks:
        if mark.kind == "link":
            barred.update(range(mark.start + 1, mark.end))
        elif mark.kind == "marker":
            barred.add(mark.end)
    levels = [(list(range(start, stop + 1)), 0.0)] if anywhere else _boundaries(text, marks, start, stop)
    for boundaries, least in levels:
        ends = [end for end in boundaries if start < end <= stop and end not in barred]
        fitting = _count_fitting(ends, start, load_at)
        if fitting and least <= load_at(end := ends[fitting - 1]) <= 1 and loads[end][1].text:
            return end, loads[end][1]
    return None


def _count_fitting(ends: list[int], start: int, load_at: Callable[[int], float]) -> int:
    """Each look renders a part. Load is about proportional to length, so a few guesses mostly find the edge."""
    low, high, reach = 0, len(ends), math.inf
    for _ in range(_GUESSES):
        if low == high:
            break
        at = max(low, bisect_right(ends, reach, low, high) - 1)
        load = load_at(ends[at])
        low, high = (at + 1, high) if load <= 1 else (low, at)
        reach = start + (ends[at] - start) / load if load else math.inf
    return bisect_right(ends, 1.0, low, high, key=load_at)


def _boundaries(text: str, marks: list[Mark], start: int, stop: int) -> Iterator[tuple[list[int], float]]:
    """Places to cut, best kind first, each with how full it must leave the part."""

    def find(pattern: re.Pattern[str]) -> list[int]:
        return [found.start() for found in pattern.finditer(text, start, stop + 2)]

    if not _VISIBLE.search(text, stop):
        yield [stop], 0
    code = [mark for mark in marks if mark.kind == "pre"]
    edges = [edge for mark in code for edge in (mark.start, mark.end)]
    headings = {mark.end for mark in marks if mark.kind == "heading"}
    blocks = {at for at in find(_BLOCK) if bisect_right(edges, at) % 2 == 0}
    yield sorted(blocks.union(mark.end for mark in code) - headings), _HALF_FULL
    yield [at for at in find(_LINE) if at not in headings], _HALF_FULL
    yield find(_SENTENCE), _HALF_FULL
    yield find(_WORD), 0
    import regex  # the standard library does not know where a grapheme ends

    # Left to \X, each flag in a row would count all those before it.
    graphemes = regex.finditer(r"\p{RI}{2}(?=\p{RI})|\X", text[start : stop + 2])
    yield [start + found.end() for found in graphemes], 0

"""Tables laid out for chats, which have none."""

from itertools import zip_longest
from unicodedata import combining, east_asian_width

from chatspan.sdk.markdown._render import to_plain
from chatspan.sdk.markdown._tree import Mark, Node

_WIDEST = 40  # a longer cell does not widen its column, and a longer header is not repeated


def as_code(rows: list[list[Node]]) -> Node:
    """A code block with aligned columns."""
    cells = [[to_plain(cell) for cell in row] for row in rows]
    widths = [1] * max(map(len, cells))
    for row in cells:
        for column, width in enumerate(map(_width, row)):
            if widths[column] < width <= _WIDEST:
                widths[column] = width
    lines = [
        " | ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=False))
        for row in cells
    ]
    lines.insert(1, "-+-".join("-" * width for width in widths))
    text = "\n".join(line.rstrip() for line in lines)
    return Node(text, (Mark("pre", 0, len(text)),))


def as_list(rows: list[list[Node]]) -> Node:
    """A bullet for each row, with a `header: cell` line for each cell."""
    headers = [to_plain(cell) for cell in rows[0]]
    labels = [header if len(header) <= _WIDEST else "" for header in headers]
    used_headers: set[str] = set()
    pieces: list[Node] = []
    for row in rows[1:]:
        prefix = [Node("\n•", (Mark("marker", 1, 2),)), Node(" ")]
        for cell, label in zip_longest(row, labels[: len(row)], fillvalue=""):
            if isinstance(cell, Node) and cell.text:
                pieces += [*prefix, _bold(f"{label}:"), Node(" "), cell] if label else [*prefix, cell]
                used_headers.add(str(label))
                prefix = [Node("\n  ")]
    # A header that labels no cell would be lost, so such headers form a first line.
    if unused_headers := [header for header in headers if header and header not in used_headers]:
        pieces.insert(0, _bold(" | ".join(unused_headers)))
    elif pieces:  # the first bullet needs no line break before it
        pieces[0] = Node("•", (Mark("marker", 0, 1),))
    marks = []
    offset = 0
    for piece in pieces:
        marks += [Mark(mark.kind, offset + mark.start, offset + mark.end, mark.detail) for mark in piece.marks]
        offset += len(piece.text)
    return Node("".join(piece.text for piece in pieces), tuple(marks))


def _bold(text: str) -> Node:
    return Node(text, (Mark("bold", 0, len(text)),))


def _width(text: str) -> int:
    """Columns in a fixed-width font: two for a wide character, and none for a combining one."""
    if text.isascii():
        return len(text)
    return sum(2 if east_asian_width(char) in "WF" else not combining(char) for char in text)

"""The parser's events, and the repair of a text that a stream has only half written."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

_TABLES = 0b10
_STRIKETHROUGH = 0b1000
_PARSER_FILLS_AT_MOST = 1 << 18  # cells in one table; pulldown-cmark calls it MAX_AUTOCOMPLETED_CELLS
_FEW_CELLS = 10_000
_DELIMITER_ROW = re.compile(r"[ \t>|:]*+-[ \t|:-]*+")
_INLINE_TAGS = ("Emphasis", "Strong", "Strikethrough", "Link", "Image")
_HALF_LINK = re.compile(r"!?\[([^\[\]\n]*)\]\([^\s()]*\Z")
_HALF_FENCE = re.compile(r"\n[ >]*(?:`+|~+)\Z")
_DELIMITER = re.compile(rb"`+|(?<![\w*])\*{1,3}(?=[^\s*])|(?<![\w/])_{1,2}(?=[^\s_])|~~(?=[^\s~])|\|\|")


def read_events(text: str) -> Iterator[tuple[Any, Any]]:
    """Each event with its range in the text's UTF-8 bytes."""
    import pyromark

    options = _STRIKETHROUGH if _has_too_many_missing_cells(text) else _STRIKETHROUGH | _TABLES
    return pyromark.events_with_range(text, options=pyromark.Options(options))


def _has_too_many_missing_cells(text: str) -> bool:
    """Whether the text's tables have to stay as typed. The count errs on the high side.

    The parser fills each short row up to the width of its header, so a few kilobytes can make half a million
    events. At its own limit it stops without closing the table, and all that follows ends up inside it.
    """
    if (text.count("|") + 1) * text.count("\n") <= _FEW_CELLS:
        return False
    columns = 0
    in_this_table = 0
    in_all_tables = 0
    for line in text.split("\n"):
        if not line.strip(" \t"):
            columns = in_this_table = 0
            continue
        if columns:
            missing = max(0, columns - _count_cells(line))
            in_this_table += missing
            in_all_tables += missing
            if in_this_table >= _PARSER_FILLS_AT_MOST or in_all_tables > _FEW_CELLS + len(text):
                return True
        if "|" in line and _DELIMITER_ROW.fullmatch(line):
            columns = max(columns, _count_cells(line))
    return False


def _count_cells(line: str) -> int:
    inner = line.lstrip(" \t>").rstrip().removeprefix("|").removesuffix("|")
    return inner.count("|") - inner.count("\\|") + 1


def repair(text: str) -> str:
    """Close the styles left open in the last block, and hide markup that is still being typed."""
    # The last run of delimiters may be an opener or half a closer; if it was whole, it is put back below.
    trimmed = text.rstrip(text[-1]) if text.endswith(tuple("*_~`|\\")) else text
    earlier, newline, last_line = trimmed.rpartition("\n")
    trimmed = (earlier + newline + _HALF_LINK.sub(r"\1", last_line)).rstrip()
    plain_ranges, code_start = _scan_last_block(trimmed)
    if code_start is not None:
        if plain_ranges:  # the block has code in it, so only a closing fence that is half typed has to go
            return _HALF_FENCE.sub("", text)
        return trimmed.encode()[:code_start].decode()
    if text.rstrip(" ").endswith("\n\n"):  # the block is finished, so what it left open stays as typed
        return text
    return trimmed + _closing_delimiters(trimmed.encode(), plain_ranges)


def _scan_last_block(text: str) -> tuple[list[tuple[int, int]], int | None]:
    """The byte ranges of the last block's plain text, and the block's start if it is code.

    The parser takes a pair of delimiters as markup, so any delimiter that is left in plain text lacks its partner.
    """
    plain_ranges: list[tuple[int, int]] = []
    code_start = None
    for event, byte_range in read_events(text):
        if isinstance(event, str):
            continue
        if tag := event.get("Start"):
            name = tag if isinstance(tag, str) else next(iter(tag))
            if name not in _INLINE_TAGS:
                plain_ranges = []
                code_start = byte_range["start"] if name == "CodeBlock" else None
        elif "Text" in event:
            plain_ranges.append((byte_range["start"], byte_range["end"]))
    return plain_ranges, code_start


def _closing_delimiters(source: bytes, plain_ranges: list[tuple[int, int]]) -> str:
    """What closes the delimiters that are open in these ranges, the innermost first."""
    open_delimiters: list[bytes] = []
    edges = [edge for pair in plain_ranges for edge in pair]
    for found in _DELIMITER.finditer(source, plain_ranges[0][0] if plain_ranges else len(source)):
        start, end = found.span()
        is_plain = bisect_right(edges, start) % 2 == 1  # an odd number of edges lie before a point in a range
        if not is_plain or source.endswith(b"\\", 0, start):
            continue
        delimiter = found[0]
        is_spoiler = delimiter == b"||"  # the parser knows no spoilers, so their pairs are matched here
        if delimiter in open_delimiters:
            if is_spoiler:
                open_delimiters.remove(delimiter)
        elif not is_spoiler or source[end : end + 1].strip():
            open_delimiters.append(delimiter)
            if delimiter.startswith(b"`"):  # all that follows is code
                break
    return b"".join(reversed(open_delimiters)).decode()

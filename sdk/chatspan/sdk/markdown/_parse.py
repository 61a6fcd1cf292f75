"""Markdown to a Node.

The source is copied through, and only what the parser names as markup is taken out. So whatever has no
event of its own (blank lines, indentation, link definitions, HTML) stays as it was typed.
"""

import re
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from chatspan.sdk.markdown._events import read_events, repair
from chatspan.sdk.markdown._tables import as_code, as_list
from chatspan.sdk.markdown._tree import Kind, Mark, Node, clip, literal

_INLINE_MARKUP = re.compile(r"[*_`~|\[<&\\\r]")
_BLOCK_MARKUP = re.compile(r"\n(?: {4}| *[-+#>=:\t]| *\d+[.)])")
_WEB_URL = re.compile(r"(?:https?://[\w-]+(?:\.[\w-]+)+(?::\d+)?(?:[/?#]\S*)?|mailto:[^\s@]+@\S+)\Z", re.I)
_LANGUAGE = re.compile(r"[\w+#.-]{1,32}(?!\S)", re.ASCII)
_SPOILER = re.compile(r"(?<!\|)(\|\|)(?!\|)")
_QUOTE_START = re.compile(rb" *(?:>>?)(?:\s|\Z)")
_QUOTE_PREFIX = re.compile(rb"^[ \t]*> ?", re.MULTILINE)
_LIST_MARKER = re.compile(rb"[-+*]|\d+[.)]")
_HASHES = re.compile(rb"#{1,6}(?:[ \t]+|$)", re.MULTILINE)
# Two patterns, since one that starts with fixed text is searched for many times faster.
_URL = re.compile(rb"http(?<!\]\(http)s?://(?:(?!\*\*)[!#-;=?-Z^_a-z~])+")
_CUSTOM_EMOJI = re.compile(rb"<a?:\w+:\d+>")
_DUNDER = re.compile(rb"__[a-z][a-z_]*__")
# Elsewhere a backslash is more likely part of a path, a formula or a pattern than an escape.
_ESCAPE = re.compile(rb"\\[*_`~|#<>&!]|\\\[(?!\s)|(?<!\s)\\\]|(?<=\d)\\[.)]\s|(?<!\S)\\[-+]")
_STYLES: dict[str, tuple[Kind, int]] = {
    "Emphasis": ("italic", 1),
    "Strong": ("bold", 2),
    "Strikethrough": ("strikethrough", 2),
}


def parse(text: str, *, partial: bool = False, tables: Literal["code", "list"] = "code") -> Node:
    """Read Markdown. `partial` closes what a stream has left open; `tables` picks their layout."""
    node = literal(text)
    # Most messages hold no markup, and are spared the parser.
    if not _INLINE_MARKUP.search(text) and not _BLOCK_MARKUP.search("\n" + text):
        return Node(node.text.strip())
    text = node.text.replace("\r\n", "\n").replace("\r", "\n")
    parsed = _Reader(repair(text) if partial else text, tables).read()
    return parsed if parsed.text or partial else Node(text.strip())


class _SpoilerStart(NamedTuple):
    """A `||` that may open a spoiler."""

    piece: int
    mark: int
    """Where the spoiler's mark belongs among the marks."""
    parents: list[int]
    """The marks that were open. The closing `||` has to be inside the same ones."""


class _Reader:
    """One pass over the parser's events.

    The output is gathered in `pieces`. Text is copied from the source lazily: `cursor` is the first byte not yet dealt
    with, `_copy_source` copies from there, and moving `cursor` without copying drops markup.

    While reading, a mark's start and end are indexes into `pieces`, so that a piece can still be rewritten.
    `_pop_node` turns them into offsets in the text.
    """

    def __init__(self, text: str, tables: str) -> None:
        self.events = read_events(text)
        self.source = text.encode()
        self.tables = tables
        self.cursor = 0
        self.event_end = 0  # where the last event ended
        self.pieces: list[str] = []
        self.marks: list[Mark] = []
        self.open_marks: dict[Kind, int] = {}  # the index of each open mark
        self.open_spoiler: _SpoilerStart | None = None
        self.rows: list[list[Node]] = []
        self.literal_bytes: set[int] = set()  # those of URLs and custom emoji, in which nothing is markup
        for found in (*_URL.finditer(self.source), *_CUSTOM_EMOJI.finditer(self.source)):
            self.literal_bytes.update(range(*found.span()))

    def read(self) -> Node:
        stack: list[tuple[str, Any]] = []
        for event, byte_range in self.events:
            start = byte_range["start"]
            end = byte_range["end"]
            if isinstance(event, str):  # a line break or a rule
                pass
            elif "Text" in event:
                self._text(event["Text"], start, end)
            elif "Start" in event:
                tag = event["Start"]
                name, data = (tag, None) if isinstance(tag, str) else tag.popitem()
                stack.append((name, self._enter(name, data, start, end)))
                end = start
            elif "End" in event:
                name, state = stack.pop()
                if state is not None:
                    self._leave(name, state, end)
            elif "Code" in event:
                self._copy_source(start)
                self._add(event["Code"], "code" if event["Code"].strip() else None)
                self.cursor = end
            self.event_end = end
        self._copy_source(len(self.source))
        return self._pop_node(0, 0)

    def _enter(self, name: str, data: Any, start: int, end: int) -> Any:
        """Start an element. Returns what `_leave` needs, or None to let the element stand as typed."""
        if name in _STYLES:
            return self._enter_style(*_STYLES[name], start, end)
        if name in ("Link", "Image"):
            bracket = start + 1 if name == "Image" else start
            return self._enter_link(data, bracket, start)
        self.open_spoiler = None
        if name in ("TableHead", "TableRow"):
            self.rows.append([])
            return True
        if name == "TableCell":
            self.cursor = start
            return len(self.pieces), len(self.marks)
        if name == "Item":
            self._enter_item(start, end)
        elif name == "Heading":
            return self._enter_heading(data, start, end)
        elif name == "BlockQuote" and "blockquote" not in self.open_marks:
            return self._enter_quote(start)
        elif name in ("CodeBlock", "Table"):
            self._copy_source(start)
            if not self._unindent():
                self._add("\n")
            return self._enter_code(data, start) if name == "CodeBlock" else True
        return None

    def _enter_item(self, start: int, end: int) -> None:
        if not (marker := _LIST_MARKER.search(self.source, start, end)):
            return
        self._copy_source(marker.start())
        has_content = marker.end() < end and self.source[marker.end() : marker.end() + 1] != b"\n"
        if has_content:  # a lone "-" or "1984." stays as typed
            self._add("•" if len(marker[0]) == 1 else marker[0].decode(), "marker")
            self.cursor = marker.end()

    def _enter_heading(self, data: Any, start: int, end: int) -> bool | None:
        self._copy_source(start)
        hashes = _HASHES.match(self.source, start)  # an underlined heading has none
        if hashes and not self.source[hashes.end() : end].strip(b"# \t\n"):
            return None
        self.cursor = hashes.end() if hashes else start
        level = int(data["level"].removeprefix("H"))
        return self._open_mark("heading", "#" * level)

    def _enter_quote(self, start: int) -> bool | None:
        self._copy_source(start)
        if not (_QUOTE_START.match(self.source, start) and self._unindent()):
            return None  # ">5" is no quote, and a chat cannot start one in the middle of a line
        self.cursor = self.source.index(b">", start) + 1
        if self.source.startswith(b" ", self.cursor):
            self.cursor += 1
        return self._open_mark("blockquote")

    def _leave(self, name: str, state: Any, end: int) -> None:
        if name in _STYLES:
            kind, width = _STYLES[name]
            self._copy_source(end - width)
            self.cursor = end
            if state:
                self._close_mark(kind)
            return
        if name in ("Link", "Image"):
            self._leave_link(end, *state)
            return
        self.open_spoiler = None
        if name == "TableCell":
            self._copy_source(end)
            self.rows[-1].append(self._pop_node(*state))
            return
        if name in ("TableHead", "TableRow"):
            self._leave_row(end, is_header=name == "TableHead")
        elif name == "Table":
            self._add_node(as_code(self.rows) if self.tables == "code" else as_list(self.rows))
            self.rows = []
            self.cursor = 0  # set anew below, since a filled-in last cell moves it past the line break
        elif name == "CodeBlock":
            self._leave_code(end, *state)
        elif name == "BlockQuote":
            self._copy_source(end)
            self._close_mark("blockquote")
        else:
            self._copy_source(self.event_end)
            self._close_mark("heading")
        # The line break that ends a block is left for the next copy.
        if self.source.endswith(b"\n", 0, end):
            end -= 1
        self.cursor = max(self.cursor, end)

    def _leave_row(self, end: int, *, is_header: bool) -> None:
        row = self.rows[-1]
        # The parser drops the cells beyond the header's width. They are still in the source.
        if extra_cells := self.source[self.cursor : end].decode().strip("| \t\n"):
            row += [Node(cell.strip()) for cell in extra_cells.split("|")]
        while not is_header and len(row) > 2 and not (row[-1].text or row[-2].text):
            row.pop()  # short rows are filled up, which multiplies a wide table's size

    def _enter_style(self, kind: Kind, width: int, start: int, end: int) -> bool | None:
        """True if a mark was opened. False if the delimiters are only dropped, as the style is on already."""
        source = self.source
        if (
            start in self.literal_bytes
            or (kind == "italic" and source[start - 1 : start].isalnum())  # 2*3*4
            or (kind == "strikethrough" and not source.startswith(b"~~", start))
            or _DUNDER.fullmatch(source, start, end)
        ):
            return None
        self._copy_source(start)
        self.cursor = start + width
        if kind in self.open_marks or (kind == "bold" and "heading" in self.open_marks):
            return False
        return self._open_mark(kind)

    def _enter_link(self, data: dict[str, str], bracket: int, start: int) -> Any:
        url = data["dest_url"]
        link_type = data["link_type"]
        clickable = bool(_WEB_URL.match(url)) and "link" not in self.open_marks
        before = self.source[start - 1 : start]
        if not clickable and (link_type != "Inline" or not url or before.isalnum() or before in (b"]", b")")):
            return None  # vector<std::string>, handlers[name](event)
        self._copy_source(start)
        self.cursor = bracket + 1
        title = data["title"] if link_type == "Inline" else ""
        if clickable:
            self._open_mark("link", url)
        return url, title, clickable, len(self.pieces)

    def _leave_link(self, end: int, url: str, title: str, clickable: bool, first_piece: int) -> None:
        self._copy_source(self.event_end)
        has_label = any(self.pieces[index].strip() for index in reversed(range(first_piece, len(self.pieces))))
        if not has_label:
            self._add(url)
        elif not clickable:
            self._add(f" ({url})")
        if clickable:
            self._close_mark("link")
        if title:
            self._add(f' "{title}"')
        self.cursor = end

    def _enter_code(self, data: Any, start: int) -> tuple[int, int]:
        info = "" if data == "Indented" else data["Fenced"]
        language = _LANGUAGE.match(info)
        first_piece = len(self.pieces)
        if caption := info[language.end() if language else 0 :].strip():
            self._add(caption + "\n")
        self._open_mark("pre", language[0] if language else "")
        return first_piece, start

    def _leave_code(self, end: int, first_piece: int, start: int) -> None:
        mark = self.marks[self.open_marks["pre"]]
        code = "".join(self.pieces[mark.start :]).rstrip().lstrip("\n")
        self.pieces[mark.start :] = [code]
        self._close_mark("pre")
        if not code:  # an empty block stays as typed
            del self.pieces[first_piece:]
            del self.marks[-1]
            self.cursor = start
            self._copy_source(end)

    def _text(self, text: str, start: int, end: int) -> None:
        if "pre" in self.open_marks:
            self.pieces.append(text)
            return
        as_typed = text.encode() == self.source[start:end] and self.source[start - 1 : start] != b"\\"
        if as_typed and "||" not in text and "blockquote" not in self.open_marks:
            return  # the next copy takes it along
        # The parser leaves an escape's backslash out of its range. It is dropped only before real markup.
        escaped = start > self.cursor and _ESCAPE.match(self.source, start - 1)
        self._copy_source(start - 1 if escaped else start)
        self.cursor = end
        if "||" not in text or escaped:
            self.pieces.append(text)
            return
        position = start
        for piece in _SPOILER.split(text):
            if piece:
                self.pieces.append(piece)
            if piece == "||" and position not in self.literal_bytes:
                self._pair_spoiler(self.source[position - 1 : position], self.source[position + 2 : position + 3])
            position += len(piece.encode())

    def _pair_spoiler(self, before: bytes, after: bytes) -> None:
        """Pair up the `||` just added. CommonMark has no spoilers, and `a || b || c` is not one."""
        piece = len(self.pieces) - 1
        parents = list(self.open_marks.values())
        opening = self.open_spoiler
        if opening and before.strip() and opening.parents == parents:
            self.pieces[opening.piece] = ""
            self.pieces[piece] = ""
            self.marks.insert(opening.mark, Mark("spoiler", opening.piece, piece))
            self.open_spoiler = None
        elif after.strip() and not before.isalnum():
            self.open_spoiler = _SpoilerStart(piece, len(self.marks), parents)

    def _copy_source(self, end: int) -> None:
        """Pass the source through up to `end`, less the prefix of an open quote."""
        if end <= self.cursor:
            return
        if "blockquote" in self.open_marks:
            for prefix in _QUOTE_PREFIX.finditer(self.source, self.cursor, end):
                self.pieces.append(self.source[self.cursor : prefix.start()].decode())
                self.cursor = prefix.end()
        self.pieces.append(self.source[self.cursor : end].decode())
        self.cursor = end

    def _unindent(self) -> bool:
        """If the current line holds only indentation, drop that and return True."""
        for index in range(len(self.pieces) - 1, -1, -1):
            if kept := self.pieces[index].rstrip(" \t"):
                if kept.endswith("\n"):
                    # The pieces are emptied, not removed, since marks count them.
                    self.pieces[index:] = [kept] + [""] * (len(self.pieces) - index - 1)
                return kept.endswith("\n")
        return True

    def _add(self, text: str, kind: Kind | None = None) -> None:
        if kind:
            self.marks.append(Mark(kind, len(self.pieces), len(self.pieces) + 1))
        self.pieces.append(text)

    def _add_node(self, node: Node) -> None:
        """Add a finished node, cut into pieces wherever one of its marks starts or ends."""
        edges = sorted({0, len(node.text), *(edge for mark in node.marks for edge in (mark.start, mark.end))})
        piece_at = {edge: len(self.pieces) + index for index, edge in enumerate(edges)}
        self.pieces += [node.text[start:end] for start, end in pairwise(edges)]
        self.marks += [Mark(mark.kind, piece_at[mark.start], piece_at[mark.end], mark.detail) for mark in node.marks]

    def _open_mark(self, kind: Kind, detail: str = "") -> bool:
        self.open_marks[kind] = len(self.marks)
        self.marks.append(Mark(kind, len(self.pieces), 0, detail))
        return True

    def _close_mark(self, kind: Kind) -> None:
        index = self.open_marks.pop(kind)
        mark = self.marks[index]
        self.marks[index] = Mark(kind, mark.start, len(self.pieces), mark.detail)

    def _pop_node(self, first_piece: int, first_mark: int) -> Node:
        """Remove what was written from this piece and mark on, and return it with its edges trimmed."""
        pieces = self.pieces[first_piece:]
        del self.pieces[first_piece:]
        text = "".join(pieces)
        if first_mark == len(self.marks):
            return Node(text.strip())
        offsets = [0, *accumulate(map(len, pieces))]
        marks = []
        for mark in self.marks[first_mark:]:
            start = offsets[mark.start - first_piece]
            end = offsets[mark.end - first_piece]
            inner = text[start:end].rstrip()
            end = start + len(inner)
            if mark.kind not in ("pre", "blockquote"):
                start = end - len(inner.lstrip())
            if inner:
                marks.append(Mark(mark.kind, start, end, mark.detail))
        del self.marks[first_mark:]
        # Leading whitespace goes, unless it indents code. A code block at the start has at most a quote around it.
        code_starts = [mark.start for mark in marks[:2] if mark.kind == "pre"]
        start = min([len(text) - len(text.lstrip()), *code_starts])
        return clip(text, marks, start, len(text))

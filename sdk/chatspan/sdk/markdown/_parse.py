"""Markdown to a Node.

The source is copied through, and only what the parser names as markup is taken out. So whatever has no
event of its own (blank lines, indentation, link definitions, HTML) stays as it was typed.
"""

import re
from itertools import accumulate, pairwise
from typing import Any, Literal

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
    if not _INLINE_MARKUP.search(text) and not _BLOCK_MARKUP.search("\n" + text):
        return Node(node.text.strip())
    text = node.text.replace("\r\n", "\n").replace("\r", "\n")
    parsed = _Reader(repair(text) if partial else text, tables).read()
    return parsed if parsed.text or partial else Node(text.strip())


class _Reader:
    """One pass over the events. Until `_take`, marks count pieces, so a piece can still be rewritten."""

    def __init__(self, text: str, tables: str) -> None:
        self.events = read_events(text)
        self.source = text.encode()
        self.tables = tables
        self.cursor = 0  # the source before this byte has been dealt with
        self.reached = 0  # where the last event ended
        self.pieces: list[str] = []
        self.marks: list[Mark] = []
        self.open: dict[Kind, int] = {}  # the index of each open mark
        self.spoiler: tuple[int, int, list[int]] | None = None  # piece, mark and parents of an opening ||
        self.rows: list[list[Node]] = []
        self.addresses: set[int] = set()  # the bytes in which nothing is markup
        for found in (*_URL.finditer(self.source), *_CUSTOM_EMOJI.finditer(self.source)):
            self.addresses.update(range(*found.span()))

    def read(self) -> Node:
        stack: list[tuple[str, Any]] = []
        for event, place in self.events:
            start, end = place["start"], place["end"]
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
                self._copy(start)
                self._add(event["Code"], "code" if event["Code"].strip() else None)
                self.cursor = end
            self.reached = end
        self._copy(len(self.source))
        return self._take(0, 0)

    def _enter(self, name: str, data: Any, start: int, end: int) -> Any:
        """Start an element. Returns what `_leave` needs, or None to let the element stand as typed."""
        if name in _STYLES:
            return self._enter_style(*_STYLES[name], start, end)
        if name in ("Link", "Image"):
            return self._enter_link(data, start + (name == "Image"), start, end)
        self.spoiler = None
        if name in ("TableHead", "TableRow"):
            self.rows.append([])
            return True
        if name == "TableCell":
            self.cursor = start
            return len(self.pieces), len(self.marks)
        if name == "Item" and (marker := _LIST_MARKER.search(self.source, start, end)):
            self._copy(marker.start())
            if marker.end() < end and self.source[marker.end() : marker.end() + 1] != b"\n":
                self._add("•" if len(marker[0]) == 1 else marker[0].decode(), "marker")
                self.cursor = marker.end()
        elif name == "Heading":
            self._copy(start)
            hashes = _HASHES.match(self.source, start)
            if hashes and not self.source[hashes.end() : end].strip(b"# \t\n"):
                return None
            self.cursor = hashes.end() if hashes else start
            return self._begin("heading", "#" * int(data["level"][1]))
        elif name == "BlockQuote" and "blockquote" not in self.open:
            self._copy(start)
            if _QUOTE_START.match(self.source, start) and self._unindent():
                self.cursor = self.source.index(b">", start) + 1
                self.cursor += self.source.startswith(b" ", self.cursor)
                return self._begin("blockquote")
        elif name in ("CodeBlock", "Table"):
            self._copy(start)
            if not self._unindent():
                self._add("\n")
            return self._enter_code(data, start) if name == "CodeBlock" else True
        return None

    def _leave(self, name: str, state: Any, end: int) -> None:
        if name in _STYLES:
            kind, width = _STYLES[name]
            self._copy(end - width)
            self.cursor = end
            if state:
                self._finish(kind)
            return
        if name in ("Link", "Image"):
            self._leave_link(end, *state)
            return
        self.spoiler = None
        if name == "TableCell":
            self._copy(end)
            self.rows[-1].append(self._take(*state))
            return
        if name in ("TableHead", "TableRow"):
            surplus = self.source[self.cursor : end].decode().strip("| \t\n")
            row = self.rows[-1]
            row += [Node(cell.strip()) for cell in surplus.split("|") if surplus]
            while name == "TableRow" and len(row) > 2 and not (row[-1].text or row[-2].text):
                row.pop()  # short rows are filled up, which multiplies a wide table's size
        elif name == "Table":
            self._append(as_code(self.rows) if self.tables == "code" else as_list(self.rows))
            self.rows, self.cursor = [], 0  # a filled-in last cell takes the line break with it
        elif name == "CodeBlock":
            self._leave_code(end, *state)
        elif name == "BlockQuote":
            self._copy(end)
            self._finish("blockquote")
        else:
            self._copy(self.reached)
            self._finish("heading")
        # The line break that ends a block is left for the next copy.
        self.cursor = max(self.cursor, end - self.source.endswith(b"\n", 0, end))

    def _enter_style(self, kind: Kind, width: int, start: int, end: int) -> bool | None:
        source = self.source
        if (
            start in self.addresses
            or (kind == "italic" and source[start - 1 : start].isalnum())  # 2*3*4
            or (kind == "strikethrough" and not source.startswith(b"~~", start))
            or _DUNDER.fullmatch(source, start, end)
        ):
            return None
        self._copy(start)
        self.cursor = start + width
        if kind in self.open or (kind == "bold" and "heading" in self.open):
            return False
        return self._begin(kind)

    def _enter_link(self, data: dict[str, str], bracket: int, start: int, end: int) -> Any:
        url, style = data["dest_url"], data["link_type"]
        clickable = bool(_WEB_URL.match(url)) and "link" not in self.open
        before = self.source[start - 1 : start]
        if not clickable and (style != "Inline" or not url or before.isalnum() or before in (b"]", b")")):
            return None  # vector<std::string>, handlers[name](event)
        self._copy(start)
        self.cursor = bracket + 1
        title = data["title"] if style == "Inline" else ""
        return url, title, clickable and self._begin("link", url), len(self.pieces)

    def _leave_link(self, end: int, url: str, title: str, clickable: bool, first: int) -> None:
        self._copy(self.reached)
        if not any(self.pieces[at].strip() for at in reversed(range(first, len(self.pieces)))):
            self._add(url)
        elif not clickable:
            self._add(f" ({url})")
        if clickable:
            self._finish("link")
        if title:
            self._add(f' "{title}"')
        self.cursor = end

    def _enter_code(self, data: Any, start: int) -> tuple[int, int]:
        info = "" if data == "Indented" else data["Fenced"]
        language = _LANGUAGE.match(info)
        first = len(self.pieces)
        if caption := info[language.end() if language else 0 :].strip():
            self._add(caption + "\n")
        self._begin("pre", language[0] if language else "")
        return first, start

    def _leave_code(self, end: int, first: int, start: int) -> None:
        mark = self.marks[self.open["pre"]]
        code = "".join(self.pieces[mark.start :]).rstrip().lstrip("\n")
        self.pieces[mark.start :] = [code]
        self._finish("pre")
        if not code:
            del self.pieces[first:], self.marks[-1]
            self.cursor = start
            self._copy(end)

    def _text(self, text: str, start: int, end: int) -> None:
        if "pre" in self.open:
            self.pieces.append(text)
            return
        as_typed = text.encode() == self.source[start:end] and self.source[start - 1 : start] != b"\\"
        if as_typed and "||" not in text and "blockquote" not in self.open:
            return  # the next copy takes it along
        escaped = start > self.cursor and _ESCAPE.match(self.source, start - 1)
        self._copy(start - 1 if escaped else start)
        self.cursor = end
        if "||" not in text or escaped:
            self.pieces.append(text)
            return
        at = start
        for piece in _SPOILER.split(text):
            if piece:
                self.pieces.append(piece)
            if piece == "||" and at not in self.addresses:
                self._bars(self.source[at - 1 : at], self.source[at + 2 : at + 3])
            at += len(piece.encode())

    def _bars(self, before: bytes, after: bytes) -> None:
        """Pair up the `||` just added. CommonMark has no spoilers, and `a || b || c` is not one."""
        here, parents = len(self.pieces) - 1, list(self.open.values())
        if self.spoiler and before.strip() and self.spoiler[2] == parents:
            first, index, _ = self.spoiler
            self.pieces[first] = self.pieces[here] = ""
            self.marks.insert(index, Mark("spoiler", first, here))
            self.spoiler = None
        elif after.strip() and not before.isalnum():
            self.spoiler = here, len(self.marks), parents

    def _copy(self, end: int) -> None:
        """Pass the source through up to `end`, less the prefix of an open quote."""
        if end <= self.cursor:
            return
        if "blockquote" in self.open:
            for prefix in _QUOTE_PREFIX.finditer(self.source, self.cursor, end):
                self.pieces.append(self.source[self.cursor : prefix.start()].decode())
                self.cursor = prefix.end()
        self.pieces.append(self.source[self.cursor : end].decode())
        self.cursor = end

    def _unindent(self) -> bool:
        """If the current line holds only indentation, drop that and return True."""
        for at in range(len(self.pieces) - 1, -1, -1):
            if kept := self.pieces[at].rstrip(" \t"):
                if kept.endswith("\n"):
                    self.pieces[at:] = [kept] + [""] * (len(self.pieces) - at - 1)
                return kept.endswith("\n")
        return True

    def _add(self, text: str, kind: Kind | None = None) -> None:
        if kind:
            self.marks.append(Mark(kind, len(self.pieces), len(self.pieces) + 1))
        self.pieces.append(text)

    def _append(self, node: Node) -> None:
        edges = sorted({0, len(node.text), *(at for mark in node.marks for at in (mark.start, mark.end))})
        piece = {at: len(self.pieces) + index for index, at in enumerate(edges)}
        self.pieces += [node.text[start:end] for start, end in pairwise(edges)]
        self.marks += [Mark(m.kind, piece[m.start], piece[m.end], m.detail) for m in node.marks]

    def _begin(self, kind: Kind, detail: str = "") -> bool:
        self.open[kind] = len(self.marks)
        self.marks.append(Mark(kind, len(self.pieces), 0, detail))
        return True

    def _finish(self, kind: Kind) -> None:
        index = self.open.pop(kind)
        mark = self.marks[index]
        self.marks[index] = Mark(kind, mark.start, len(self.pieces), mark.detail)

    def _take(self, first_piece: int, first_mark: int) -> Node:
        """Remove what was written from this piece and mark on, and return it with its edges trimmed."""
        pieces = self.pieces[first_piece:]
        del self.pieces[first_piece:]
        text = "".join(pieces)
        if first_mark == len(self.marks):
            return Node(text.strip())
        offsets, marks = [0, *accumulate(map(len, pieces))], []
        for mark in self.marks[first_mark:]:
            start, end = offsets[mark.start - first_piece], offsets[mark.end - first_piece]
            inner = text[start:end].rstrip()
            end = start + len(inner)
            if mark.kind not in ("pre", "blockquote"):
                start = end - len(inner.lstrip())
            if inner:
                marks.append(Mark(mark.kind, start, end, mark.detail))
        del self.marks[first_mark:]
        start = min([len(text) - len(text.lstrip()), *(m.start for m in marks[:2] if m.kind == "pre")])
        return clip(text, marks, start, len(text))

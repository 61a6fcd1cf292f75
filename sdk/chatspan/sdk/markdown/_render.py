"""A Node as a string: plain text, or the Markdown that chat clients render."""

import re
from collections.abc import Callable, Sequence

from chatspan.sdk.markdown._tree import Kind, Mark, Node

_ZERO_WIDTH_SPACE = "\u200b"  # keeps two delimiters from reading as one; code has no other escape
_DELIMITERS = {"bold": "**", "italic": "*", "strikethrough": "~~", "spoiler": "||"}
_SHOWN_IN_PLAIN = ("link", "blockquote", "strikethrough", "spoiler")
# A quick look ahead of the slow pattern. It starts with one set of characters, which `re` can skip to.
_MAYBE_SPECIAL = re.compile(r"[*_`~|\\\]#>.:-](?:(?<![.:-])|(?<=\d\.)|(?<=:)//|(?<=-)[\s#])")
# What must stay working: a `token` in angle brackets, and a `url` with any punctuation that ends the text (`tail`).
# What must be escaped: an inline delimiter, and the character that would make a line a heading, quote or list (`lead`).
_SPECIAL = re.compile(
    r"""(?P<token><(?:https?://[^\s<>]+|a?:\w+:\d+|/[-\w ]{1,100}:\d+)>)
    | (?P<url>https?://[^\s<>]*[^\s<>.,:;!?"')\]])(?P<tail>[.,:;!?"')\]]*\Z)?
    | [*`] | (?<![A-Za-z0-9])_ | _(?![A-Za-z0-9]) | \\(?![A-Za-z0-9\s]) | (?<=\])\(
    | (?<=~)~ | ~(?=~|\Z) | (?<=\|)\| | \|(?=\||\Z)
    | (?:^|(?<=•))(?P<indent>[ ]*(?:\d{1,9}(?=\.[ ]))?)(?P<lead>(?<=\d)\.|(?=(?:\#{1,3}|-\#?|>|>>>)\s).)""",
    re.VERBOSE | re.MULTILINE,
)
_FENCE = re.compile("``(?=`)")
_BRACKET = re.compile(r"[\[\]]")
_UNSAFE_IN_URL = re.compile(r"[()<>\\*|`]")

_Escape = Callable[[str, int, int, tuple[Kind, ...]], str]
_Wrap = Callable[[str, Mark, str], str]


def to_plain(node: Node) -> str:
    """Text for a place with no formatting. Link targets, quotes, spoilers and deletions stay visible."""
    if not node.marks:
        return node.text
    marks = [mark for mark in node.marks if mark.kind in _SHOWN_IN_PLAIN]
    return _Writer(node.text, marks, _no_escape, _wrap_plain, "").write() if marks else node.text


def to_markdown(node: Node) -> str:
    """Chat Markdown. Text is escaped where it would read as markup; URLs and mentions are left working."""
    if not node.marks:
        return _escape(node.text, 0, len(node.text), ())
    return _Writer(node.text, node.marks, _escape, _wrap_markdown, "*`~|").write()


def min_markdown_overhead(mark: Mark) -> int:
    """The fewest characters that `to_markdown` adds for this mark."""
    kind = mark.kind
    detail = mark.detail
    if kind in _DELIMITERS:
        return 2 * len(_DELIMITERS[kind])
    if kind == "link":
        may_be_bare = len(detail) == mark.end - mark.start or detail.lower().startswith("mailto:")
        return 0 if may_be_bare else len("[]()") + len(detail)
    if kind == "pre":
        return len("```\n\n```") + len(detail)
    if kind == "heading":
        return min(len(detail) + 1, len("****"))
    return 0 if kind == "marker" else 2  # the backticks of code, or a quote's "> "


class _Writer:
    """One walk through the marks. `escape` writes the text between them, and `wrap` each one around its inside."""

    def __init__(self, text: str, marks: Sequence[Mark], escape: _Escape, wrap: _Wrap, delimiters: str) -> None:
        self.text = text
        self.escape = escape
        self.wrap = wrap
        self.delimiters = delimiters
        self.remaining = list(reversed(marks))  # the next mark is last, where it is cheap to remove

    def write(self) -> str:
        return self._write_range(0, len(self.text), ())

    def _write_range(self, position: int, end: int, parents: tuple[Kind, ...]) -> str:
        """Write the text up to `end`, using up the marks that start in it. `parents` are the kinds around it."""
        text = self.text
        remaining = self.remaining
        written = []
        while remaining and remaining[-1].start < end:
            mark = remaining.pop()
            if position < mark.start:
                written.append(self.escape(text, position, mark.start, parents))
            if mark.kind in ("code", "pre", "marker"):
                inner = text[mark.start : mark.end]
            else:
                inner = self._write_range(mark.start, mark.end, (*parents, mark.kind))
            piece = self.wrap(text, mark, inner)
            if written and piece[0] in self.delimiters and written[-1][-1] == piece[0]:
                piece = _ZERO_WIDTH_SPACE + piece
            written.append(piece)
            position = mark.end
        if position < end:
            written.append(self.escape(text, position, end, parents))
        return "".join(written)


def _no_escape(text: str, start: int, end: int, parents: tuple[Kind, ...]) -> str:
    return text[start:end]


def _wrap_plain(text: str, mark: Mark, inner: str) -> str:
    if mark.kind == "link":
        return inner if mark.detail in (inner, f"mailto:{inner}") else f"{inner} ({mark.detail})"
    if mark.kind == "blockquote":
        return "> " + inner.replace("\n", "\n> ")
    return _DELIMITERS[mark.kind] + inner + _DELIMITERS[mark.kind]


def _wrap_markdown(text: str, mark: Mark, inner: str) -> str:
    kind = mark.kind
    if kind in _DELIMITERS:
        return _DELIMITERS[kind] + inner + _DELIMITERS[kind]
    if kind == "marker":
        return "-" if inner == "•" else inner
    if kind == "code":
        if "`" not in inner:
            return f"`{inner}`"
        code = inner.replace("``", f"`{_ZERO_WIDTH_SPACE}`{_ZERO_WIDTH_SPACE}")
        return f"`` {code} ``"
    if kind == "pre":
        code = _FENCE.sub(f"``{_ZERO_WIDTH_SPACE}", inner)
        return f"```{mark.detail}\n{code}\n```"
    if kind == "link":
        return _markdown_link(text[mark.start : mark.end], inner, mark.detail)
    if kind == "blockquote":
        return _wrap_plain(text, mark, inner)
    # A heading. Clients show three levels, each on one line of its own. Any other becomes bold.
    starts_line = mark.start == 0 or text[mark.start - 1] == "\n"
    if starts_line and len(mark.detail) <= 3 and "\n" not in inner:
        return f"{mark.detail} {inner}"
    return f"**{inner}**"


def _markdown_link(label: str, written_label: str, target: str) -> str:
    if target.lower().startswith("mailto:"):  # clients link an address, but put none behind a label
        if target == f"mailto:{label}":
            return written_label
        return f"{written_label} ({_escape(target, 0, len(target), ())})"
    url = _UNSAFE_IN_URL.sub(_percent_encoded, target)
    if label == target:
        return f"<{url}>"
    if "://" in label:  # nor do they put one URL behind another
        return f"{written_label} (<{url}>)"
    return f"[{written_label}]({url})"


def _percent_encoded(found: re.Match[str]) -> str:
    return f"%{ord(found[0]):X}"


def _escape(text: str, start: int, end: int, parents: tuple[Kind, ...]) -> str:
    in_link = "link" in parents
    if not in_link and not _MAYBE_SPECIAL.search(text, start, end):
        return text[start:end]
    pieces: list[str] = []
    for found in _SPECIAL.finditer(text, start, end):
        piece = found[0]
        if found["lead"]:
            piece = f"{found['indent']}\\{found['lead']}"
        elif not found["url"] and not found["token"]:
            piece = "\\" + piece
        elif found["tail"] is not None and (parents or end < len(text)):
            piece = f"<{found['url']}>{found['tail']}"  # or the delimiter after it would join the URL
        pieces += text[start : found.start()], piece
        start = found.end()
    escaped = "".join(pieces) + text[start:end]
    return _BRACKET.sub(r"\\\g<0>", escaped) if in_link else escaped

"""A Node as a string: plain text, or the Markdown that chat clients render."""

import re
from collections.abc import Callable

from chatspan.sdk.markdown._tree import Mark, Node

_GAP = "\u200b"  # keeps two delimiters from reading as one; code has no other escape
_DELIMITERS = {"bold": "**", "heading": "**", "italic": "*", "strikethrough": "~~", "spoiler": "||"}
_MAYBE_SPECIAL = re.compile(r"[-*_`~|\\\]#>+]|\d\.|://")
_SPECIAL = re.compile(
    r"""(?P<token><(?:https?://[^\s<>]+|a?:\w+:\d+|/[-\w ]{1,100}:\d+)>)
    | (?P<url>https?://[^\s<>]*[^\s<>.,:;!?"')\]])(?P<tail>[.,:;!?"')\]]*\Z)?
    | [*`] | (?<![A-Za-z0-9])_ | _(?![A-Za-z0-9]) | \\(?![A-Za-z0-9\s]) | (?<=\])\(
    | (?<=~)~ | ~(?=~|\Z) | (?<=\|)\| | \|(?=\||\Z)
    | (?:^|(?<=•))(?P<indent>[ ]*(?:\d{1,9}(?=\.[ ]))?)(?P<lead>(?<=\d)\.|(?=(?:\#{1,3}|-\#?|>|>>>)\s).)""",
    re.VERBOSE | re.MULTILINE,
)
_BRACKET = re.compile(r"[\[\]]")
_URL_QUOTING = str.maketrans({char: f"%{ord(char):X}" for char in "()<>\\*|`"})

_Text = Callable[[str, int, int, list[Mark]], str]
_Wrap = Callable[[str, Mark, str], str]


def to_plain(node: Node) -> str:
    """Text for a place with no formatting. Link targets, quotes, spoilers and deletions stay visible."""
    if not node.marks:
        return node.text
    return _render(node, lambda text, start, end, _: text[start:end], _wrap_plain, "")


def to_markdown(node: Node) -> str:
    """Chat Markdown. Text is escaped where it would read as markup; URLs and mentions are left working."""
    if not node.marks:
        return _escape(node.text, 0, len(node.text), [])
    return _render(node, _escape, _wrap_markdown, "*`~|")


def _render(node: Node, write: _Text, wrap: _Wrap, delimiters: str) -> str:
    text, at = node.text, 0
    parents: list[Mark] = []
    written: list[list[str]] = [[]]

    def advance(end: int) -> None:
        nonlocal at
        if at < end:
            written[-1].append(write(text, at, end, parents))
            at = end

    for mark in (*node.marks, None):
        while parents and (mark is None or parents[-1].end <= mark.start):
            advance(parents[-1].end)
            piece = wrap(text, parents.pop(), "".join(written.pop()))
            if written[-1] and piece[0] in delimiters and written[-1][-1][-1] == piece[0]:
                piece = _GAP + piece
            written[-1].append(piece)
        advance(mark.start if mark else len(text))
        if mark:
            parents.append(mark)
            written.append([])
    return "".join(written[0])


def _wrap_plain(text: str, mark: Mark, inner: str) -> str:
    if mark.kind == "link":
        return inner if mark.detail in (inner, f"mailto:{inner}") else f"{inner} ({mark.detail})"
    if mark.kind == "blockquote":
        return "> " + inner.replace("\n", "\n> ")
    if mark.kind in ("strikethrough", "spoiler"):
        return _DELIMITERS[mark.kind] + inner + _DELIMITERS[mark.kind]
    return inner


def _wrap_markdown(text: str, mark: Mark, inner: str) -> str:
    kind = mark.kind
    if kind == "marker":
        return "-" if inner == "•" else inner
    if kind == "code":
        return f"`` {inner.replace('``', f'`{_GAP}`{_GAP}')} ``" if "`" in inner else f"`{inner}`"
    if kind == "pre":
        return f"```{mark.detail}\n{re.sub('``(?=`)', f'``{_GAP}', inner)}\n```"
    if kind == "link":
        label, url = text[mark.start : mark.end], mark.detail.translate(_URL_QUOTING)
        if mark.detail.lower().startswith("mailto:"):  # clients link an address, but do not mask one
            target = _escape(mark.detail, 0, len(mark.detail), [])
            return inner if mark.detail == f"mailto:{label}" else f"{inner} ({target})"
        if label == mark.detail:
            return f"<{url}>"
        return f"{inner} (<{url}>)" if "://" in label else f"[{inner}]({url})"  # nor one URL with another
    if kind == "blockquote":
        return _wrap_plain(text, mark, inner)
    starts_line = mark.start == 0 or text[mark.start - 1] == "\n"
    if kind == "heading" and starts_line and len(mark.detail) <= 3 and "\n" not in inner:
        return f"{mark.detail} {inner}"
    return _DELIMITERS[kind] + inner + _DELIMITERS[kind]


def _escape(text: str, start: int, end: int, parents: list[Mark]) -> str:
    if parents and parents[-1].kind in ("code", "pre", "marker"):
        return text[start:end]
    in_link = bool(parents) and any(mark.kind == "link" for mark in parents)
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

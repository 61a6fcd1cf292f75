"""Comparing Markdown with the text that a chat shows for it, to find words and phrases that the markup hides."""

import asyncio
import re

from . import markdown

LONG_TEXT = 50_000
"""A longer text is parsed in a thread, since parsing a book would hold up every other chat."""

_HAS_MARKUP = re.compile(r"[\\&<$*_~`|\[]").search
_HAS_ENTITY = re.compile(r"&#?\w+;").search
# An entity, or a link or tag that touches the text beside it. A link that stands alone cuts no word in two.
# Patterns that each begin with one literal character are searched several times faster than their union.
_JOINS_A_WORD = {
    "&": _HAS_ENTITY,
    **{opener: re.compile(re.escape(opener) + r"(?<=\S.)").search for opener in "[<"},
    **{closer: re.compile(re.escape(closer) + r"[^\w\s(]{0,8}\w").search for closer in ")]>"},
}
# Markup in the gap between two words, as in "Project **Falcon**" or "[top](https://example.com) secret".
_SPLITS_A_PHRASE = re.compile(r"\w(?: [*_~`|\[]{1,6}|(?:[*_~`|]{1,6}|\]\([^\s)]{0,2000}\)) [*_~`|\[]{0,6})\w").search
# What a guard's pattern would take for one thing: a key, an address or a number in groups of digits.
_WORD = re.compile(r"\w++(?:[^\w\s()\[\]|]++\w++|(?<=\d) \d\w*+)*+")


def shown_text(tree: markdown.Node) -> str:
    """The rendered text, and below it each link's target that is not part of that."""
    targets = dict.fromkeys(mark.detail for mark in tree.marks if mark.kind == "link")
    return "\n".join([tree.text, *(target for target in targets if target.removeprefix("mailto:") not in tree.text)])


class Rendering:
    """Finds out whether a guard that read a text's Markdown has seen what the chat will. It keeps its last answer."""

    _source = ""
    _shown = ""
    _hides_a_word = False

    async def if_it_differs(self, source: str, *, in_phrases: bool) -> str | None:
        """The text as the chat will show it, if that has a word, or a phrase, which the source does not spell out."""
        if not _HAS_MARKUP(source):
            return None
        if source != self._source:
            if len(source) > LONG_TEXT:
                await asyncio.to_thread(self._render, source)
            else:
                self._render(source)
        if self._hides_a_word or (in_phrases and self._shown != source and _SPLITS_A_PHRASE(source)):
            return self._shown
        return None

    def _render(self, source: str) -> None:
        self._source = source
        self._shown = shown_text(markdown.parse(source))
        self._hides_a_word = self._shown != source and _hides_a_word(source, self._shown)


def is_reworded(before: str, after: str) -> bool:
    """Fewer than half of its words are left, as after a translation."""
    if after is before:
        return False
    words = set(before.split())
    return len(words.intersection(after.split())) * 2 < len(words)


def _hides_a_word(source: str, shown: str) -> bool:
    if _HAS_ENTITY(source):
        return True
    # Finding words is slow. No word spans two lines, so the lines that rendering left alone need not be read.
    source_lines = set(map(str.strip, source.split("\n")))
    shown_lines = set(map(str.strip, shown.split("\n")))
    words = set(_WORD.findall("\n".join(shown_lines - source_lines)))
    # A list is numbered anew, so short numbers do not count.
    hidden = {word for word in words if not (word.isdigit() and len(word) < 4)}
    for lines in (source_lines - shown_lines, source_lines & shown_lines):
        hidden -= _written_words("\n".join(lines))
        if not hidden:
            return False
    return True


def _written_words(source: str) -> set[str]:
    words = set(_WORD.findall(source))
    if "_" in source:
        # Underscores around a plain word are emphasis. Around a key they defeat a pattern that starts with \b.
        words |= {bare for word in words if (bare := word.strip("_")).isalpha()}
    return words


def markup_joins_a_word(source: str) -> bool:
    for first_character, search in _JOINS_A_WORD.items():  # noqa: SIM110 (a generator takes twice as long)
        if first_character in source and search(source):
            return True
    return False

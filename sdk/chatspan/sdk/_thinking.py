"""Taking a model's thoughts out of text that arrives in pieces."""

import re
from collections.abc import Callable
from typing import Literal

Opening = Literal["answer", "thought"]
"""How a model's text begins. Some chat templates write `<think>` themselves, so the text begins inside a thought."""

OPEN, CLOSE = "<think>", "</think>"
_TAG = re.compile("</?think>")
_SENTENCE_GOES_ON = re.compile(r" [a-z]|[.,;:!?)\"'”’](?!\w)")
_LOOK_AHEAD = 2


class VisibleText:
    """A tag in code, or a single one that is a word of a sentence, is the answer's own text, and stays.

    Some chat templates write the opening tag themselves, so text can turn out to have been a thought.
    `on_text` then gets `None`. If that is `expected`, it gets nothing before the closing tag.
    """

    def __init__(self, on_text: Callable[[str | None], None] | None, expected: Opening | None = None) -> None:
        self.pieces: list[str] = []
        self.opening: Opening | None = None
        """How this text began, once that is certain."""
        self._on_text = on_text
        self._muted = expected == "thought"
        self._held = ""  # may be the beginning of a tag
        self._thought: list[str] | None = None
        self._mentioned = self._has_thought = False
        self._counted = self._fences = self._backticks = 0

    def feed(self, piece: str, *, last: bool = False) -> None:
        if not self._held and "<" not in piece:
            return self._add(piece)
        text, start = self._held + piece, 0
        for tag in _TAG.finditer(text):
            if not last and len(text) - tag.end() < _LOOK_AHEAD:
                end = tag.start()
                break
            self._add(text[start : tag.start()])
            start = tag.end()
            self._meet(tag[0], bool(_SENTENCE_GOES_ON.match(text, start)))
        else:
            end = text.rfind("<", start)
            if last or end < 0 or not (OPEN.startswith(text[end:]) or CLOSE.startswith(text[end:])):
                end = len(text)
        self._add(text[start:end])
        self._held = text[end:]

    def thoughts_come_apart(self) -> None:
        """The server has sent reasoning in a field of its own, so the text that follows is the answer."""
        if not self.pieces and self.opening is None:
            self.opening = "answer"
            self._muted = False

    def finish(self, *, truncated: bool, calls_tools: bool) -> str:
        if self._held:
            self.feed("", last=True)
        thought, self._thought = self._thought, None
        if thought is not None and self._mentioned and not truncated:
            self._add("".join([OPEN, *thought]))
        if truncated or calls_tools:  # either can come in the middle of a thought
            if self._muted:
                return ""
        elif self.pieces:
            self.opening = self.opening or "answer"
        return "".join(self.pieces)

    def _meet(self, tag: str, sentence_goes_on: bool) -> None:
        if self._thought is not None:
            if tag == CLOSE:
                if self._muted and self.pieces:  # the opening tag stood inside the thought
                    self.pieces = []
                    self._counted = self._fences = self._backticks = 0
                    self.opening = "thought"
                self._thought = None
                self._has_thought = True
                self._muted = False
            else:
                self._add(tag)
            return
        before = self.pieces[-1][-1] if self.pieces else "\n"
        is_word = sentence_goes_on and before in " (\"'“‘"
        # A thought may leave a code block open, which must not hide its end.
        ends_thought = tag == CLOSE and self._muted and before == "\n"
        if (self._in_code() and not ends_thought) or (tag == CLOSE and (is_word or self._has_thought)):
            self._add(tag)
        elif tag == OPEN:
            if not self.pieces:
                self.opening = self.opening or "answer"  # the model writes the tag itself
            self._thought, self._mentioned = [], is_word
        else:
            if self._on_text and self.pieces and not self._muted:
                self._on_text(None)
            self.opening = "thought"
            self._has_thought = True
            self._muted = False
            self.pieces = []
            self._counted = self._fences = self._backticks = 0

    def _in_code(self) -> bool:
        """A stray backtick counts only to the end of its line."""
        fresh, self._counted = "".join(self.pieces[self._counted :]), len(self.pieces)
        self._fences += fresh.count("```")
        _, new_line, line = fresh.rpartition("\n")
        self._backticks = line.replace("```", "").count("`") + (0 if new_line else self._backticks)
        return bool(self._fences % 2 or self._backticks % 2)

    def _add(self, text: str) -> None:
        if self._thought is not None:
            self._thought.append(text)
            return
        if not self.pieces:
            text = text.lstrip("\r\n") if text.strip() else ""
        if text:
            self.pieces.append(text)
            if self._on_text and not self._muted:
                self._on_text(text)

"""Taking `<think>` blocks out of text that arrives in pieces."""

OPEN, CLOSE = "<think>", "</think>"


class ThinkFilter:
    """A tag inside a code span or block is the answer's own text, and stays."""

    def __init__(self) -> None:
        self._held = ""  # may be the beginning of a tag
        self._thought: list[str] | None = None
        self._backticks = 0
        self._begun = False

    def feed(self, piece: str) -> str:
        """The text that is now certain to be visible."""
        if self._thought is None and not self._held and "<" not in piece:
            return self._show(piece)
        text, start, shown = self._held + piece, 0, []
        while True:
            tag = OPEN if self._thought is None else CLOSE
            end = text.find(tag, start)
            if found := end >= 0:
                self._held = ""
            else:
                end = text.rfind("<", start)
                if end < 0 or not tag.startswith(text[end:]):
                    end = len(text)
                self._held = text[end:]
            if self._thought is None:
                shown.append(self._show(text[start:end]))
            else:
                self._thought.append(text[start:end])
            if not found:
                return "".join(shown)
            if self._thought is None and self._backticks % 2:
                shown.append(OPEN)
            else:
                self._thought = [] if self._thought is None else None
            start = end + len(tag)

    def finish(self, *, truncated: bool) -> str:
        """What was held back. A tag that a whole answer mentions and never closes was no thought."""
        if self._thought is None:
            return self._held
        return "".join([OPEN, *self._thought, self._held]) if self._begun and not truncated else ""

    def _show(self, text: str) -> str:
        if not self._begun:
            text = text.lstrip("\r\n") if text.strip() else ""
            self._begun = bool(text)
        self._backticks += text.count("`")
        return text

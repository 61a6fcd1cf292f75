"""Putting someone's text into Markdown."""

import re

_MARKUP = re.compile(
    r"[*`~|\[<\\] | &(?=\#?\w+;) | (?<![^\W_])_ | _(?![^\W_]) "
    r"| (?<![^\r\n])[-+\#>=:\t ] | (?<=\d)[.)](?=\s|\Z)",
    re.VERBOSE,
)


def escape(text: str) -> str:
    """Markdown that shows the text as it was typed."""
    # Character references, because `parse` keeps a backslash wherever it may belong to a path or a formula.
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", text)

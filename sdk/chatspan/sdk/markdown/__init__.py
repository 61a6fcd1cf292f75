"""Markdown, parsed once, split by a platform's own measure and rendered in the markup it understands."""

from chatspan.sdk.markdown._escape import escape
from chatspan.sdk.markdown._parse import parse
from chatspan.sdk.markdown._render import to_markdown, to_plain
from chatspan.sdk.markdown._spans import Span, to_spans
from chatspan.sdk.markdown._split import split
from chatspan.sdk.markdown._tree import Markup, Node, Unit, literal, measure

__all__ = [
    "Markup",
    "Node",
    "Span",
    "Unit",
    "escape",
    "literal",
    "measure",
    "parse",
    "split",
    "to_markdown",
    "to_plain",
    "to_spans",
]

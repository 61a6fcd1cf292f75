"""A chat on standard input and output."""

from ._channel import Terminal, TerminalSettings

__all__ = ["Terminal", "TerminalSettings"]

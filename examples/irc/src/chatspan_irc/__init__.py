"""An IRC adapter for chatspan."""

from ._channel import Irc, IrcSettings

__all__ = ["Irc", "IrcSettings"]

"""A conformance driver for each adapter in the repository."""

from .discord import DiscordDriver
from .irc import IrcDriver
from .telegram import TelegramDriver
from .terminal import TerminalDriver
from .webhook import WebhookDriver

__all__ = ["DiscordDriver", "IrcDriver", "TelegramDriver", "TerminalDriver", "WebhookDriver"]

"""Discord, through its gateway socket and REST API."""

from ._channel import Discord
from ._fields import DiscordChat, DiscordSender
from ._settings import DiscordSettings

__all__ = ["Discord", "DiscordChat", "DiscordSender", "DiscordSettings"]

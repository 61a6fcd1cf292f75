"""The Telegram bridge."""

from ._channel import Telegram
from ._fields import TelegramChat, TelegramSender
from ._settings import TelegramSettings

__all__ = ["Telegram", "TelegramChat", "TelegramSender", "TelegramSettings"]

"""A strict Telegram Bot API server on loopback."""

from ._fake import FakeTelegram
from ._state import Message, Request

__all__ = ["FakeTelegram", "Message", "Request"]

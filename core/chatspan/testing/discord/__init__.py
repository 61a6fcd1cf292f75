"""A Discord on loopback: the REST API, the gateway socket and the CDN."""

from ._fake import FakeDiscord
from ._state import Message, Request

__all__ = ["FakeDiscord", "Message", "Request"]

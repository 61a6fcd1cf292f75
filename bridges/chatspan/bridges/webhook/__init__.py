"""Signed JSON over HTTP, in both directions."""

from ._channel import Webhook, WebhookSettings
from ._signing import sign, verify

__all__ = ["Webhook", "WebhookSettings", "sign", "verify"]

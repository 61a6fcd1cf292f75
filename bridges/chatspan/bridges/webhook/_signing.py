"""Signatures in the Standard Webhooks format: HMAC-SHA256 over the id, the time and the body."""

import base64
import hmac
import re
import time
from collections.abc import Mapping

TOLERANCE_SECONDS = 300


def signing_key(secret: str) -> bytes:
    """A secret that starts with `whsec_` is Base64, as that format's libraries expect."""
    if secret.startswith("whsec_"):
        return base64.b64decode(secret.removeprefix("whsec_") + "==")
    return secret.encode()


def sign(secret: str, id: str, body: bytes, *, at: float | None = None) -> dict[str, str]:
    """The headers that sign a request."""
    timestamp = str(int(time.time() if at is None else at))
    signature = _signature(secret, id, timestamp, body)
    return {"webhook-id": id, "webhook-timestamp": timestamp, "webhook-signature": signature}


def verify(secret: str, headers: Mapping[str, str], body: bytes) -> str:
    """Return the signature that holds, or raise `ValueError`. `headers` is looked up in lower case."""
    id = headers.get("webhook-id", "")
    timestamp = headers.get("webhook-timestamp", "")
    offered = headers.get("webhook-signature", "")  # several, with spaces between, while a secret is being replaced
    if not (id and timestamp and offered and (id + offered).isascii()):
        raise ValueError("Send the headers webhook-id, webhook-timestamp and webhook-signature, in ASCII.")
    if not re.fullmatch(r"[0-9]{1,15}", timestamp) or abs(int(timestamp) - time.time()) > TOLERANCE_SECONDS:
        raise ValueError(
            f"webhook-timestamp must be the time in whole seconds, within {TOLERANCE_SECONDS} of the receiver's clock."
        )
    expected = _signature(secret, id, timestamp, body)
    if not any(hmac.compare_digest(expected, signature) for signature in offered.split()):
        raise ValueError('The signature is wrong. Sign "<id>.<timestamp>.<body>" with the shared secret.')
    return expected


def _signature(secret: str, id: str, timestamp: str, body: bytes) -> str:
    digest = hmac.digest(signing_key(secret), f"{id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"

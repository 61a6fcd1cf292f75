"""What a server's refusal means for the caller."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime

from chatspan.sdk.models import ModelError

_OVERFLOW = (
    r"(?i)context_length_exceeded|exceed_context_size|maximum context length|prompt is too long"
    r"|exceeds? the (available )?context|exceeds the maximum number of tokens"
)
_WINDOW = r'"n_ctx":\s*(\d+)|maximum context length is (\d+)|> (\d+) maximum'
_HINTS = {401: "check `api_key`", 403: "check `api_key`", 404: "check `base_url` and the model's name"}


def refusal(status: int, body: bytes, header: Callable[[str], str] = lambda name: "") -> ModelError:
    """Servers agree on no shape for an error, so its text is searched. Status 200 is one within a stream."""
    text = " ".join(body.decode(errors="replace").split())
    if status == 200 and (code := re.search(r'"code":\s*"?([45]\d\d)\b', text)):
        status = int(code[1])
    hint = f" ({_HINTS[status]})" if status in _HINTS else ""
    message = f"{'an error in the stream' if status == 200 else f'HTTP {status}'}{hint}: {text}"
    if status != 429 and re.search(_OVERFLOW, text):
        window = re.search(_WINDOW, text)
        return ModelError(message, "overflow", window=int(window[window.lastindex or 0]) if window else None)
    if re.search(r"(?i)\bimage|\bvision|multi-?modal", text) and status in (400, 404, 415, 422, 500):
        return ModelError(message, "images")
    advice = header("x-should-retry")
    if advice == "false" or "insufficient_quota" in text:
        return ModelError(message)
    if advice == "true" or status in (200, 408, 409, 429) or status >= 500:
        return ModelError(message, may_pass=True, retry_after=_wait(header))
    return ModelError(message)


def _wait(header: Callable[[str], str]) -> float | None:
    with suppress(ValueError):
        return float(header("retry-after-ms")) / 1000
    with suppress(ValueError):
        return float(header("retry-after"))
    with suppress(ValueError):
        return parsedate_to_datetime(header("retry-after")).timestamp() - time.time()
    return None

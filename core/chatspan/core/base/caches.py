"""The bounded, expiring cache that the core uses."""

import time
from typing import Any

from cachetools import TTLCache


def expiring(entries: int, seconds: float) -> TTLCache[Any, Any]:
    # The clock is looked up at each use, so that a test can move it.
    return TTLCache(entries, seconds, timer=lambda: time.monotonic())

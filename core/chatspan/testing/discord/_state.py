"""What the fake remembers, and how it refuses."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from .._server import Json, Refusal

DM, CATEGORY, PUBLIC_THREAD, PRIVATE_THREAD = 1, 4, 11, 12
VIEW_CHANNEL = 1 << 10
MANAGE_MESSAGES = 1 << 13
TIMESTAMP = "2025-01-01T00:00:00+00:00"


class ApiError(Refusal):
    def __init__(self, status: int, code: int, message: str, **fields: Any):
        super().__init__(status, {"code": code, "message": message, **fields})


def invalid(why: str) -> ApiError:
    return ApiError(400, 50035, "Invalid Form Body", errors={"_errors": [{"message": why}]})


def rate_limited(seconds: float, everywhere: bool = False) -> ApiError:
    return ApiError(429, 0, "You are being rate limited.", retry_after=seconds, **{"global": everywhere})


@dataclass(slots=True)
class Request:
    """One call by the bot. Its `status` stays None if it got no answer."""

    name: str
    method: str
    path: str
    ids: dict[str, str]
    body: Any
    files: dict[str, bytes]
    time: float
    status: int | None = None


@dataclass(slots=True)
class Message:
    """A message of the bot as it shows now. `pings` holds each mention that notified someone."""

    id: str
    text: str = ""
    buttons: list[list[Json]] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    reply_to: str | None = None
    silent: bool = False
    pings: list[str] = field(default_factory=list)


@dataclass(slots=True)
class ChannelState:
    wire: Json
    ids: list[int] = field(default_factory=list)  # ascending, for paging
    history: dict[str, Json] = field(default_factory=dict)
    shown: dict[str, Message] = field(default_factory=dict)
    denied: set[str] = field(default_factory=set)
    pinned: list[str] = field(default_factory=list)
    reactions: list[tuple[str, str]] = field(default_factory=list)


class Window:
    """At most `count` requests in any `seconds`."""

    def __init__(self, count: int, seconds: float):
        self.count, self.seconds = count, seconds
        self._times: deque[float] = deque()

    def take(self, everywhere: bool = False) -> dict[str, str]:
        """Count a request or refuse it, and return the headers that say what is left."""
        now = time.monotonic()
        while self._times and self._times[0] <= now - self.seconds:
            self._times.popleft()
        if len(self._times) >= self.count:
            raise rate_limited(self._times[0] + self.seconds - now, everywhere)
        self._times.append(now)
        return bucket_headers(self.count, self.count - len(self._times), self._times[0] + self.seconds - now)


def bucket_headers(limit: int, remaining: int, reset_after: float) -> dict[str, str]:
    return {
        "X-RateLimit-Limit": str(limit),
        "X-RateLimit-Remaining": str(remaining),
        "X-RateLimit-Reset-After": f"{reset_after + 0.001:.3f}",
    }


class Snowflakes:
    """Rising ids that hold the time, as Discord's do."""

    def __init__(self) -> None:
        self._last = 0

    def __call__(self) -> str:
        self._last = max(self._last + 1, (int(time.time() * 1000) - 1420070400000) << 22)
        return str(self._last)

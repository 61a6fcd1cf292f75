"""When a new session may start. Discord resets the token of a bot that starts 1,000 in a day."""

import asyncio
import time
from collections.abc import Callable

from chatspan.sdk import Inbox

KEY = "logins_paid_until"
_QUICK_LOGINS = 20
_BUCKET_SECONDS = 5.5  # Discord wants five seconds between the logins of one bucket


class LoginLimiter:
    """Allows a burst of logins, and then one every `interval` seconds.

    Each login moves the time `counted_until` on by one interval, and a login waits while that time is more than a
    burst ahead of now. The time is stored under `KEY`, so that the logins of a crash loop are counted too.

    Discord also sorts the shards into `buckets`, by their number modulo that count.
    """

    def __init__(
        self, inbox: Inbox, now: Callable[[], float], counted_until: float, interval: float, shards: int, buckets: int
    ) -> None:
        self._inbox = inbox
        self._now = now
        self._interval = interval
        self._buckets = buckets
        self._burst_seconds = (_QUICK_LOGINS + shards - 1) * interval
        self._counted_until = min(counted_until, now() + self._burst_seconds)  # the clock may have been set back
        self._latest: dict[int, tuple[int, float]] = {}  # the shard and time of each bucket's last login
        self._lock = asyncio.Lock()

    async def wait_for_turn(self, shard: int) -> None:
        """Wait before connecting. An attempt that reaches no server is not counted."""
        async with self._lock:
            wait = self._counted_until + self._interval - self._burst_seconds - self._now()
            if wait > 0:
                self._inbox.trouble(f"logged in too often; waiting {wait:.0f} s so Discord keeps the token")
                await asyncio.sleep(wait)
            bucket = shard % self._buckets
            last_shard, last_time = self._latest.get(bucket, (shard, 0))
            if last_shard != shard:
                await asyncio.sleep(last_time + _BUCKET_SECONDS - time.monotonic())
            self._latest[bucket] = (shard, time.monotonic())

    async def record_login(self) -> None:
        """Count the login that is about to be sent."""
        if self._interval:
            self._counted_until = max(self._counted_until, self._now()) + self._interval
            await self._inbox.remember(KEY, str(self._counted_until))

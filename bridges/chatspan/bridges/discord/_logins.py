"""When a new session may start. Discord resets the token of a bot that starts 1,000 in a day."""

import asyncio
import time
from collections.abc import Callable

from chatspan.sdk import Inbox

KEY = "logins_paid_until"
_QUICK_LOGINS = 20


class Logins:
    """Each login costs `interval` seconds of credit. The debt is stored, so a crash loop runs it up too."""

    def __init__(
        self, inbox: Inbox, now: Callable[[], float], paid_until: float, interval: float, shards: int, lanes: int
    ) -> None:
        self._inbox, self._interval, self._lanes = inbox, interval, lanes
        self._now = now
        self._credit = (_QUICK_LOGINS + shards - 1) * interval
        self._paid_until = min(paid_until, self._now() + self._credit)  # the clock may have been set back
        self._latest: dict[int, tuple[int, float]] = {}  # the shard and time of each lane's last login
        self._lock = asyncio.Lock()

    async def wait_for_turn(self, shard: int) -> None:
        """Wait before connecting. An attempt that reaches no server costs nothing."""
        async with self._lock:
            if (wait := self._paid_until + self._interval - self._credit - self._now()) > 0:
                self._inbox.trouble(f"logged in too often; waiting {wait:.0f} s so Discord keeps the token")
                await asyncio.sleep(wait)
            last_shard, when = self._latest.get(shard % self._lanes, (shard, 0))
            if last_shard != shard:  # Discord wants the shards of one lane five seconds apart
                await asyncio.sleep(when + 5.5 - time.monotonic())
            self._latest[shard % self._lanes] = shard, time.monotonic()

    async def pay(self) -> None:
        """Record the login that is about to be sent."""
        if self._interval:
            self._paid_until = max(self._paid_until, self._now()) + self._interval
            await self._inbox.remember(KEY, str(self._paid_until))

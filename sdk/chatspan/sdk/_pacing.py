"""Keeping under a platform's rate limits. Final replies wait their turn; previews and typing take what is spare."""

import asyncio
from collections import deque
from collections.abc import Hashable

from chatspan.sdk import Limits, Rate

_TIMER_MARGIN_SECONDS = 0.002
"""uvloop's timers can fire a millisecond early."""


class _Window:
    """One rate limit, as `rate.count` slots.

    A send holds a slot from its start until `rate.seconds` after its end. The platform therefore never sees too
    many sends in one window, however the network delays them.
    """

    __slots__ = ("free", "key", "rate", "waiters")

    def __init__(self, key: Hashable, rate: Rate) -> None:
        self.key = key
        self.rate = rate
        self.free = rate.count
        self.waiters: deque[asyncio.Future[None]] = deque()


Slots = list[_Window]
"""The windows in which one send holds a slot. Pass it to `Pacer.release` when the send has ended."""


class Pacer:
    """The rate limits of one account. A window exists only while one of its slots is held."""

    def __init__(self) -> None:
        self._windows: dict[Hashable, _Window] = {}
        self._pauses: dict[str, float] = {}
        """When each chat's pause ends, by the event loop's clock."""

    async def take(self, limits: Limits, chat_id: str, direct: bool) -> Slots:
        """Wait for a slot in each window. The chat's come first, so a slow chat holds none of the account's."""
        slots: Slots = []
        try:
            for key, rate in _rates(limits, chat_id, direct):
                window = self._window(key, rate)
                if window.free:
                    window.free -= 1
                else:
                    await self._wait_for(window)
                slots.append(window)
        except BaseException:
            self.release(slots)
            raise
        return slots

    def take_spare(
        self, limits: Limits | None, chat_id: str, direct: bool, *, is_message: bool, nodes: int = 1
    ) -> Slots | None:
        """Take slots without waiting, or give `None`. Half of each window is kept for final replies.

        A call that posts no message, such as typing, counts only against the account's limit. Each node counts
        only its own sends, so it takes only its share of that limit.
        """
        if self.pause_left(chat_id):
            return None
        if limits is None:
            return []
        rates = _rates(limits, chat_id if is_message else None, direct)
        for key, rate in rates:
            window = self._windows.get(key)
            sharers = nodes if key == "account" else 1
            if window and (rate.count - window.free) * sharers * 2 >= rate.count:
                return None
        slots = [self._window(key, rate) for key, rate in rates]
        for window in slots:
            window.free -= 1
        return slots

    def release(self, slots: Slots) -> None:
        """The send has ended. Each of its slots becomes free one window's length from now."""
        for window in slots:
            asyncio.get_running_loop().call_later(window.rate.seconds + _TIMER_MARGIN_SECONDS, self._free, window)

    def pause(self, chat_id: str, seconds: float) -> None:
        """Send nothing in this chat for as long as the platform has asked."""
        now = asyncio.get_running_loop().time()
        self._pauses = {chat: end for chat, end in self._pauses.items() if end > now}
        self._pauses[chat_id] = max(now + seconds, self._pauses.get(chat_id, 0))

    def pause_left(self, chat_id: str) -> float:
        end = self._pauses.get(chat_id)
        return max(0, end - asyncio.get_running_loop().time()) if end else 0

    async def _wait_for(self, window: _Window) -> None:
        granted = asyncio.get_running_loop().create_future()
        window.waiters.append(granted)
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():  # The slot was granted just before the cancellation, so pass it on.
                self._free(window)
            raise

    def _window(self, key: Hashable, rate: Rate) -> _Window:
        return self._windows.get(key) or self._windows.setdefault(key, _Window(key, rate))

    def _free(self, window: _Window) -> None:
        """Hand the slot straight to the first waiter, so that a newcomer cannot overtake it."""
        while window.waiters:
            waiter = window.waiters.popleft()
            if not waiter.done():
                waiter.set_result(None)
                return
        window.free += 1
        if window.free == window.rate.count:
            del self._windows[window.key]


def _rates(limits: Limits, chat_id: str | None, direct: bool) -> list[tuple[Hashable, Rate]]:
    """The limits that apply, narrowest first, each with the key of its window."""
    rates: list[tuple[Hashable, Rate]] = []
    if chat_id and not direct and limits.per_group:
        rates.append((("group", chat_id), limits.per_group))
    if chat_id and limits.per_chat:
        rates.append((("chat", chat_id), limits.per_chat))
    if limits.per_account:
        rates.append(("account", limits.per_account))
    return rates

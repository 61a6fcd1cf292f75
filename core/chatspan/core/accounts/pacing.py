"""Keeping under a platform's rates. Final replies wait their turn; previews and typing take what is spare."""

import asyncio
from collections import deque
from collections.abc import Hashable

from chatspan.sdk import Limits, Rate


class _Window:
    """A send holds a place from its start until `seconds` after its end.

    So the platform never sees too many in a window, however the network delays them.
    """

    __slots__ = ("free", "key", "rate", "waiters")

    def __init__(self, key: Hashable, rate: Rate) -> None:
        self.key, self.rate, self.free = key, rate, rate.count
        self.waiters: deque[asyncio.Future[None]] = deque()


Places = list[_Window]


class Pacer:
    def __init__(self) -> None:
        self._windows: dict[Hashable, _Window] = {}
        self._pauses: dict[str, float] = {}
        """When each ends, by the event loop's clock."""

    async def take(self, limits: Limits, chat_id: str, direct: bool) -> Places:
        """Wait for a place in each window. The chat's come first, so a slow chat holds none of the account's."""
        places: Places = []
        try:
            for key, rate in _rates(limits, chat_id, direct):
                window = self._window(key, rate)
                if window.free:
                    window.free -= 1
                else:
                    await self._wait_for(window)
                places.append(window)
        except BaseException:
            self.give_back(places)
            raise
        return places

    def take_spare(
        self, limits: Limits | None, chat_id: str, direct: bool, *, is_message: bool, nodes: int = 1
    ) -> Places | None:
        """Places that no final reply will miss: half of each window is left to those."""
        if self.pause_left(chat_id):
            return None
        rates = [] if limits is None else _rates(limits, chat_id if is_message else None, direct)
        for key, rate in rates:
            sharers = nodes if key == "account" else 1
            if (window := self._windows.get(key)) and (rate.count - window.free) * sharers * 2 >= rate.count:
                return None
        places = [self._window(key, rate) for key, rate in rates]
        for window in places:
            window.free -= 1
        return places

    def give_back(self, places: Places) -> None:
        for window in places:  # uvloop's timers can be a millisecond early
            asyncio.get_running_loop().call_later(window.rate.seconds + 0.002, self._free, window)

    def pause(self, chat_id: str, seconds: float) -> None:
        """The platform has asked for it: nothing is sent in this chat until it is over."""
        now = asyncio.get_running_loop().time()
        self._pauses = {chat: end for chat, end in self._pauses.items() if end > now}
        self._pauses[chat_id] = max(now + seconds, self._pauses.get(chat_id, 0))

    def pause_left(self, chat_id: str) -> float:
        end = self._pauses.get(chat_id)
        return max(0, end - asyncio.get_running_loop().time()) if end else 0

    async def _wait_for(self, window: _Window) -> None:
        ticket = asyncio.get_running_loop().create_future()
        window.waiters.append(ticket)
        try:
            await ticket
        except asyncio.CancelledError:
            if not ticket.cancelled():  # the place had just been granted
                self._free(window)
            raise

    def _window(self, key: Hashable, rate: Rate) -> _Window:
        return self._windows.get(key) or self._windows.setdefault(key, _Window(key, rate))

    def _free(self, window: _Window) -> None:
        while window.waiters:
            if not (waiter := window.waiters.popleft()).done():
                waiter.set_result(None)
                return
        window.free += 1
        if window.free == window.rate.count:
            del self._windows[window.key]


def _rates(limits: Limits, chat_id: str | None, direct: bool) -> list[tuple[Hashable, Rate]]:
    rates = (
        (("group", chat_id), None if direct or not chat_id else limits.per_group),
        (("chat", chat_id), limits.per_chat if chat_id else None),
        ("account", limits.per_account),
    )
    return [(key, rate) for key, rate in rates if rate]

"""Waiting for a condition on the gateway's state, and the stages of its shutdown."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass


class Progress:
    """Whoever changes what someone may be waiting for calls `notify`, and each waiter tests its condition again.

    One signal serves all conditions. Few wait at any time, and with none waiting a call costs next to nothing.
    """

    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self._waiters = 0

    def notify(self) -> None:
        if self._waiters:
            self._changed.set()
            self._changed.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        self._waiters += 1
        try:
            while not condition():
                await self._changed.wait()
        finally:
            self._waiters -= 1


@dataclass(slots=True)
class Shutdown:
    """How far a stop has come."""

    closing: bool = False
    """No more turns are started. Those that run may still finish, and their replies are sent."""
    halted: bool = False
    """No more sends are started, since one that the exit cuts short could show twice."""

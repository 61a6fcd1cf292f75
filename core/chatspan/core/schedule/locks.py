"""Locks by name."""

import asyncio
from weakref import WeakValueDictionary


class Locks:
    """Hold one while counting and then adding under a limit, since a model may make many calls at once.

    A lock is forgotten once nobody holds it or waits for it.
    """

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def __getitem__(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

"""Row ids that a process makes by itself, so that no write has to be read back."""

import random
import time

_EPOCH = 1_735_689_600  # 2025-01-01; 51 bits of microseconds last until 2096
_TAG_BITS = 12
TAGS = 1 << _TAG_BITS
_LAST_TICK = (1 << 51) - (1 << 45)  # A clock beyond this is ignored, which leaves room to count on.


class Ids:
    """Rising ids: the time in microseconds, then a tag that sets this process apart from others.

    They order rows, and tell no time: after one wrong reading of the clock they stay ahead of it.
    """

    def __init__(self) -> None:
        self.tag = random.getrandbits(_TAG_BITS)
        self._tick = 0

    def next(self) -> int:
        tick = int((time.time() - _EPOCH) * 1e6)
        self._tick = tick if self._tick < tick < _LAST_TICK else self._tick + 1
        return self._tick << _TAG_BITS | self.tag

    def follow(self, seen: int) -> None:
        """Keep later ids above one made elsewhere, whatever the two clocks say."""
        self._tick = max(self._tick, seen >> _TAG_BITS)

"""The time, for decisions that one wrong reading of the system's clock must not sway.

The system's clock is compared with the monotonic one, which nobody can set. When it steps away, both times
are possible until the step has lasted for `DOUBT_SECONDS`. Meanwhile each function here gives the one that
keeps things for longer. There is one system clock, so the state is the process's and not a gateway's.

Choose the function by what a wrong answer would cost:

- `stamp` dates a row. Too early a date would have the row expire too soon, so it gives the later time.
- `earliest` and `has_passed` decide that something has expired. They go by the earlier time.
- `likeliest` plans ahead. It gives the time as it would be without the step.

For a duration within one process, such as a timeout, use `time.monotonic` instead.
"""

import asyncio
import sys
import time

DOUBT_SECONDS = 600
"""How long a step of the clock must last before it is believed."""
SETTLE_SECONDS = 3
"""A process that starts has nothing to compare the clock with, so it watches it for this long."""
_STEP_SECONDS = 60
"""A smaller difference is drift."""


class _Watch:
    """An offset is the system's time less the time that has gone by. It changes only when the clock is set.

    No timer runs. Each call of `read` works out the present offset, and compares it with the believed one.
    """

    def __init__(self) -> None:
        self.began = time.monotonic()
        self._slept = _seconds_asleep()
        self.offset = time.time() - self.began - self._slept
        """The offset that is believed."""
        self.confirmed = False
        """The offset has lasted, so it is not just what the clock happened to show at the start."""
        self._former_offset = self.offset
        """The offset before the last step that came to be believed."""
        self._doubted_offset: float | None = None
        """The offset since a step that is not yet believed. `_doubted_since` is when that step was first seen."""
        self._doubted_since = 0.0

    def read(self) -> tuple[float, float]:
        """What the clock shows, and what it would show without a step that is still in doubt."""
        shown = time.time()
        monotonic = time.monotonic()
        offset = shown - monotonic - self._slept
        if self.confirmed and self._doubted_offset is None and abs(offset - self.offset) < _STEP_SECONDS:
            self.offset = offset  # The usual case, which every stored row pays for.
            return shown, shown
        if not _agree(offset, self.offset):
            # A laptop that wakes has not had its clock set. Asking costs two more calls, so it is done only here.
            self._slept = _seconds_asleep()
        offset = shown - monotonic - self._slept
        if _agree(offset, self.offset) or _agree(offset, self._former_offset):
            # The clock runs evenly, or has been put right again. Taking its offset each time follows its drift.
            self.offset = offset
            self.confirmed = self.confirmed or monotonic - self.began >= SETTLE_SECONDS
            self._doubted_offset = None
        elif self._doubted_offset is None or not _agree(offset, self._doubted_offset):
            # It has stepped, or stepped again. The period of doubt starts here.
            self._doubted_offset = offset
            self._doubted_since = monotonic
        elif monotonic - self._doubted_since >= DOUBT_SECONDS:
            # The step has lasted, so it is believed. A step back to the old offset will be believed at once,
            # unless that offset was never confirmed and so was probably the wrong one.
            self._former_offset = self.offset if self.confirmed else offset
            self.offset = offset
            self._doubted_offset = None
        if self._doubted_offset is None:
            return shown, shown
        return shown, monotonic + self._slept + self.offset


def _seconds_asleep() -> float:
    """For how long the machine has been suspended, which Linux and macOS leave out of the monotonic time."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME) - time.clock_gettime(time.CLOCK_MONOTONIC)
    if sys.platform == "darwin":
        return time.clock_gettime(time.CLOCK_MONOTONIC_RAW) - time.clock_gettime(time.CLOCK_UPTIME_RAW)
    return 0


def _agree(one: float, other: float) -> bool:
    return abs(one - other) < _STEP_SECONDS


_watch = _Watch()


def stamp() -> float:
    """The time to store with a row. A clock that has just stepped back does not make the row look old."""
    return max(_watch.read())


def earliest() -> float:
    """The earliest that it can be now. Ages that lead to a loss are measured up to this."""
    return min(_watch.read())


def likeliest() -> float:
    """The time to plan from, as for "in an hour". A step in either direction is ignored while it is in doubt."""
    shown, expected = _watch.read()
    return expected if _watch.confirmed else shown


def is_certain() -> bool:
    """Whether the clock has run evenly for long enough to judge other readings by it."""
    shown, expected = _watch.read()
    return _watch.confirmed and shown == expected


async def has_passed(moment: float) -> bool:
    """Whether it is certainly later than `moment`. Just after the process's start, a yes takes a few seconds."""
    if earliest() <= moment:
        return False
    await settled()
    return earliest() > moment


async def settled() -> None:
    """Wait out the process's first seconds, and take the reading that confirms the clock if it ran evenly."""
    while (seconds := _seconds_to_settle()) > 0:
        await asyncio.sleep(seconds)
    _watch.read()


def _seconds_to_settle() -> float:
    return _watch.began + SETTLE_SECONDS - time.monotonic()

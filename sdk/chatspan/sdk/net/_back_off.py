"""How long to wait before trying again."""

import random

_MAX_DOUBLINGS = 16  # keeps the power finite however long an outage lasts


def back_off(failures: int, longest: float = 60, *, first: float = 0.25) -> float:
    """Seconds to wait after this many failures in a row: `first`, then twice as long each time, up to `longest`.

    Up to a fifth is taken off at random, so that those who failed together do not all return together.
    """
    doublings = min(failures - 1, _MAX_DOUBLINGS)
    return min(longest, first * 2.0**doublings) * random.uniform(0.8, 1)

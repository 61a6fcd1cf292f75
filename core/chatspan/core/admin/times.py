"""Times as an operator reads them, in a terminal or on a page."""

import time


def duration(seconds: float) -> str:
    """Such as "4.2 s" or "17 min"."""
    if 0 < seconds < 0.0001:
        return f"{seconds * 1000:.2f} ms"
    for unit, size, up_to in (("ms", 0.001, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800)):
        if seconds < up_to:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}"
    return f"{seconds / 86_400:.0f} d"


def ago(moment: float | None) -> str:
    """Such as "3 min ago" or "in 12 s"."""
    if moment is None:
        return "never"
    passed = time.time() - moment
    if abs(passed) < 1:
        return "just now"
    return (f"{duration(passed)} ago" if passed > 0 else f"in {duration(-passed)}").replace(".0 ", " ")


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))

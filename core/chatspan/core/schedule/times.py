"""The time as the schedule uses it: milliseconds since the epoch."""

from datetime import datetime

from chatspan.core.base import clock
from chatspan.sdk._due_times import zone


def now_ms() -> int:
    """The time to plan from. A reading that has just jumped is not believed."""
    return int(clock.likeliest() * 1000)


def written(moment: int, timezone: str) -> str:
    """The moment in ISO 8601, as that zone's clocks show it."""
    return datetime.fromtimestamp(moment / 1000, zone(timezone)).isoformat(timespec="seconds")


def is_within(hours: tuple[str, str] | None, timezone: str) -> bool:
    """The clock there shows a time from the first up to the second, which may lie past midnight. `None` is all day."""
    if hours is None:
        return True
    now = datetime.fromtimestamp(clock.likeliest(), zone(timezone)).strftime("%H:%M")
    start, end = (each.zfill(5) for each in hours)
    if start < end:
        return start <= now < end
    return now >= start or now < end

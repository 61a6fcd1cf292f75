"""When a schedule is next due. Times are milliseconds since the epoch."""

from datetime import datetime
from zoneinfo import ZoneInfo

from chatspan.core.base import clock
from chatspan.sdk import Schedule

MAX_INTERVAL_SECONDS = 10 * 366 * 86400


def now_ms() -> int:
    """The time to plan from. A reading that has just jumped is not believed."""
    return int(clock.likeliest() * 1000)


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'"{name[:80]}" is no time zone; write one such as "Europe/Berlin"') from None


def written(moment: int, timezone: str) -> str:
    """The moment in ISO 8601, as that zone's clocks show it."""
    return datetime.fromtimestamp(moment / 1000, zone(timezone)).isoformat(timespec="seconds")


def next_due(schedule: Schedule, after: int, last_due: int | None = None) -> int | None:
    """The first due time later than `after`, if any. A bad schedule raises `ValueError`, with an example."""
    tzinfo = zone(schedule.timezone)
    match schedule:
        case Schedule(cron=str(expression), every_seconds=None, at=None):
            return _next_match(expression, tzinfo, after)
        case Schedule(cron=None, every_seconds=int() | float() as seconds, at=None):
            if not 1 <= seconds <= MAX_INTERVAL_SECONDS:
                raise ValueError("an interval is from 1 second to 10 years, such as 3600 for every hour")
            step = int(seconds * 1000)
            start = last_due or after
            return start + ((after - start) // step + 1) * step  # A late run does not shift the later ones.
        case Schedule(cron=None, every_seconds=None, at=str(text)):
            due = _moment(text, tzinfo)
            return due if due > after else None
    raise ValueError(
        'a schedule is exactly one of cron ("0 9 * * mon-fri"), every_seconds (3600) and at ("2030-05-01T09:00")'
    )


def _next_match(expression: str, tzinfo: ZoneInfo, after: int) -> int:
    from cronsim import CronSim, CronSimError

    problem = "it never comes true"
    try:
        if len(expression.split()) != 5 or len(expression) > 500:
            raise CronSimError("it needs five fields")
        for match in CronSim(expression, datetime.fromtimestamp(after / 1000, tzinfo)):
            # In the hour that the clocks repeat, the first match may be one of its first round.
            if (due := int(match.timestamp() * 1000)) > after:
                return due
    except (CronSimError, ValueError) as error:
        problem = str(error).lower()
    raise ValueError(
        f'"{expression[:80]}" is no cron expression ({problem}); write minute, hour, day, month and weekday, '
        'such as "0 9 * * mon-fri"'
    )


def _moment(text: str, tzinfo: ZoneInfo) -> int:
    try:
        moment = datetime.fromisoformat(text.strip())
        moment = moment if moment.tzinfo else moment.replace(tzinfo=tzinfo)
        return int(moment.astimezone(tzinfo).timestamp() * 1000)
    except (ValueError, OverflowError):
        raise ValueError(f'"{text[:80]}" is no time; write one such as "2030-05-01T09:00"') from None


def is_within(hours: tuple[str, str] | None, timezone: str) -> bool:
    """The clock there shows a time from the first up to the second, which may lie past midnight. `None` is all day."""
    if hours is None:
        return True
    now = datetime.fromtimestamp(clock.likeliest(), zone(timezone)).strftime("%H:%M")
    start, end = (each.zfill(5) for each in hours)
    if start < end:
        return start <= now < end
    return now >= start or now < end

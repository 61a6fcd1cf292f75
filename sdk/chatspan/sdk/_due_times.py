"""Working out due times, for each of the three kinds of `Schedule`. Times are milliseconds since the epoch."""

from datetime import datetime
from zoneinfo import ZoneInfo

MAX_INTERVAL_SECONDS = 10 * 366 * 86400


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'"{name[:80]}" is no time zone; write one such as "Europe/Berlin"') from None


def next_interval(seconds: float, after: int, last_due: int | None) -> int:
    if not 1 <= seconds <= MAX_INTERVAL_SECONDS:
        raise ValueError("an interval is from 1 second to 10 years, such as 3600 for every hour")
    step = int(seconds * 1000)
    start = last_due or after
    return start + ((after - start) // step + 1) * step  # A late run does not shift the later ones.


def next_match(expression: str, tzinfo: ZoneInfo, after: int) -> int:
    from cronsim import CronSim, CronSimError  # Only a cron expression needs it.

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


def parse_time(text: str, tzinfo: ZoneInfo) -> int:
    try:
        moment = datetime.fromisoformat(text.strip())
        moment = moment if moment.tzinfo else moment.replace(tzinfo=tzinfo)
        return int(moment.astimezone(tzinfo).timestamp() * 1000)
    except (ValueError, OverflowError):
        raise ValueError(f'"{text[:80]}" is no time; write one such as "2030-05-01T09:00"') from None

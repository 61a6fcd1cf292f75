from datetime import datetime

import pytest

from chatspan.core.schedule.times import written
from chatspan.sdk import Schedule


def ms(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


@pytest.mark.parametrize("hour", range(24))
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "America/Santiago"])
def test_a_daily_job_is_due_once_on_every_day_of_a_year(zone, hour):
    schedule, days = Schedule(cron=f"15 {hour} * * *", timezone=zone), []
    due = ms("2030-01-01T00:00Z")
    for _ in range(365):
        due = schedule.next_due(due + 20)
        days.append(datetime.fromisoformat(written(due, zone)).toordinal())
    assert days == list(range(days[0], days[0] + 365))


def test_a_start_in_the_repeated_hour_does_not_run_the_day_again():
    schedule = Schedule(cron="30 2 * * *", timezone="Europe/Berlin")
    assert schedule.next_due(ms("2030-10-27T02:10+01:00")) == ms("2030-10-28T02:30+01:00")


def test_a_late_run_does_not_shift_an_interval():
    assert Schedule(every_seconds=60).next_due(after=1_000_000 + 605_000, last_due=1_000_000) == 1_660_000


@pytest.mark.parametrize("text", ["2030-05-01T09:00", " 2030-05-01 09:00:00 ", "2030-05-01T07:00Z"])
def test_one_time_is_read_in_its_zone_unless_it_names_an_offset(text):
    assert Schedule(at=text, timezone="Europe/Berlin").next_due(0) == ms("2030-05-01T07:00Z")


@pytest.mark.parametrize(
    ("fields", "example"),
    [
        ({"cron": "61 * * * *"}, "0 9 * * mon-fri"),
        ({"cron": "every day"}, "0 9 * * mon-fri"),
        ({"cron": ""}, "0 9 * * mon-fri"),
        ({"cron": "* * * * * *"}, "0 9 * * mon-fri"),
        ({"cron": "0 0 30 2 *"}, "0 9 * * mon-fri"),
        ({"cron": "*/0 * * * *"}, "0 9 * * mon-fri"),
        ({"cron": "² * * * *"}, "0 9 * * mon-fri"),
        ({"cron": "0 9 * * *", "timezone": "Mars/Olympus"}, "Europe/Berlin"),
        ({"cron": "0 9 * * *", "timezone": "Europe"}, "Europe/Berlin"),
        ({"cron": "0 9 * * *", "timezone": ""}, "Europe/Berlin"),
        ({"every_seconds": 0}, "3600"),
        ({"every_seconds": float("nan")}, "3600"),
        ({"every_seconds": 1e300}, "3600"),
        ({"at": "tomorrow"}, "2030-05-01T09:00"),
        ({"at": "9999-12-31T23:59-12:00"}, "2030-05-01T09:00"),
        ({}, "exactly one"),
        ({"cron": "0 9 * * *", "every_seconds": 5}, "exactly one"),
    ],
)
def test_a_bad_schedule_is_refused_with_an_example(fields, example):
    with pytest.raises(ValueError) as refusal:
        Schedule(**fields).next_due(ms("2030-01-01T00:00Z"))
    assert example in str(refusal.value)

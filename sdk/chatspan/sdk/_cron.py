"""Scheduled jobs, as plugins see and manage them."""

import time
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from ._due_times import next_interval, next_match, parse_time, zone
from ._record import Record
from ._reply import Address

DeliveryStatus = Literal["not-requested", "delivered", "not-delivered", "unknown"]

MAX_TEXT_CHARS = 20_000
MAX_NAME_CHARS = 200


class Schedule(Record, kw_only=True):
    """Exactly one of a `cron` expression, an interval, or one ISO 8601 time `at`."""

    cron: str | None = None
    every_seconds: float | None = None
    at: str | None = None
    timezone: str = "UTC"

    def next_due(self, after: int, last_due: int | None = None) -> int | None:
        """The first due time later than `after`, if any. Times are milliseconds since the epoch.

        An interval counts from `last_due`, or else from `after`. A bad schedule raises `ValueError`, with an example.
        """
        tzinfo = zone(self.timezone)
        match self:
            case Schedule(cron=str(expression), every_seconds=None, at=None):
                return next_match(expression, tzinfo, after)
            case Schedule(cron=None, every_seconds=int() | float() as seconds, at=None):
                return next_interval(seconds, after, last_due)
            case Schedule(cron=None, every_seconds=None, at=str(text)):
                due = parse_time(text, tzinfo)
                return due if due > after else None
        raise ValueError(
            'a schedule is exactly one of cron ("0 9 * * mon-fri"), every_seconds (3600) and at ("2030-05-01T09:00")'
        )


class JobState(Record, kw_only=True):
    next_run_at_ms: int | None = None
    last_run_at_ms: int | None = None
    last_run_status: Literal["ok", "error", "skipped"] | None = None
    last_error: str | None = None


class Job(Record, kw_only=True):
    """Runs an agent on `prompt`, or sends `message` as it is."""

    schedule: Schedule
    id: str = ""
    name: str = ""
    prompt: str | None = None
    message: str | None = None
    to: Address | None = None
    agent_id: str | None = None
    enabled: bool = True
    created_by: str | None = None
    """The id of the sender who made it in a chat. The gateway sets this, and `state`."""
    state: JobState = JobState()

    def check(self) -> None:
        """Raise `ValueError` if its schedule or text is wrong. Adding or changing a job does this too."""
        self.schedule.next_due(int(time.time() * 1000))
        text = self.prompt or self.message or ""
        if (self.prompt and self.message) or not text.strip():
            raise ValueError("a job has either a `prompt` for the agent or a `message` to send as it is")
        if self.message and self.to is None:
            raise ValueError("a job with a `message` needs a chat to send it `to`")
        if len(text) > MAX_TEXT_CHARS or len(self.name) > MAX_NAME_CHARS:
            raise ValueError(f"a job's text holds at most {MAX_TEXT_CHARS:,} characters, and its name {MAX_NAME_CHARS}")


class Cron(Protocol):
    """`ctx.cron`. In a sender's context it reaches only that sender's jobs, which deliver only to that chat.
    An owner also reaches everyone else's jobs that deliver to this chat.

    A bad schedule, an unknown job or one job too many raises `ValueError`.
    """

    async def list(self) -> Sequence[Job]: ...

    async def add(self, job: Job) -> Job: ...

    async def update(self, job_id: str, **changes: Any) -> Job: ...

    async def remove(self, job_id: str) -> None: ...

    async def run(self, job_id: str) -> None:
        """Queue one run now."""

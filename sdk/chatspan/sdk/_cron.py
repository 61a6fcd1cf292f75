"""Scheduled jobs, as plugins see and manage them."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from ._record import Record
from ._reply import Address

DeliveryStatus = Literal["not-requested", "delivered", "not-delivered", "unknown"]


class Schedule(Record, kw_only=True):
    """Exactly one of a `cron` expression, an interval, or one ISO 8601 time `at`."""

    cron: str | None = None
    every_seconds: float | None = None
    at: str | None = None
    timezone: str = "UTC"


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

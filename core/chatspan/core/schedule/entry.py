"""A row of the `jobs` table.

`spec` holds what was asked for, and changes only by an edit. The columns beside it are written by others, so that
none overwrites another's change: `due` and `run_id` by the timer, `last` by a run's report, and `roles` by the
messages of the job's maker.
"""

from typing import Any, Literal, TypeVar

import msgspec

from chatspan.core.base.checks import MALFORMED
from chatspan.core.store import Row
from chatspan.core.store.inbox import Task
from chatspan.sdk import Context, Job, JobState, Record, Requester, Schedule

T = TypeVar("T")

SETTINGS = "settings"
"""The holder of what the settings define."""
SELECT = "SELECT id, holder, spec, due, last, roles FROM jobs"


class Entry(Record):
    """A row of the table: a job, a heartbeat, or the deadline of a background command."""

    job: Job
    kind: Literal["cron", "heartbeat", "exec-event"] = "cron"
    holder: str = ""
    """Whose limit it counts toward: `SETTINGS`, "sender/ACCOUNT:ID", "exec", or "" for an operator's or a plugin's."""
    requester: Requester | None = None
    """Whose rights it runs with, if it was made in a chat. That person is called its maker."""
    as_owner: bool = False
    wakes: str | None = None
    """The session that it runs in, if it has none of its own."""
    revision: int = 0
    """Tells its runs from those of an earlier job with the same id and time."""
    failing_since: int | None = None
    """Of a background command's result that waits: when its maker's rights first could not be checked."""

    @classmethod
    def read(cls, row: Row) -> "Entry":
        """From `SELECT`. It never raises, so that a damaged row harms no other."""
        id, holder, spec, due, last, roles = row
        try:
            entry = msgspec.json.decode(spec, type=cls)
        except MALFORMED as error:
            state = JobState(last_run_status="error", last_error=f"its stored row cannot be read ({error})")
            return Unreadable(Job(id=id, schedule=Schedule(), state=state), holder=holder).due_at(due)
        if roles and entry.requester and (maker := entry.requester.sender):
            # Its maker keeps only those roles that they still had when last seen.
            kept = tuple(role for role in _decode_or(roles, tuple[str, ...], ()) if role in maker.roles)
            entry = entry.replace(requester=entry.requester.replace(sender=maker.replace(roles=kept)))
        state = _decode_or(last or b"{}", JobState, JobState())
        return entry.changed(state=state).due_at(due)

    @property
    def session_key(self) -> str:
        if self.kind == "cron":
            return f"@cron:{self.job.id}"
        return self.wakes or f"@{self.job.id}"  # a heartbeat's id is "heartbeat:AGENT"

    @property
    def spec(self) -> bytes:
        return msgspec.json.encode(self.changed(state=JobState()))

    @property
    def due(self) -> int | None:
        return self.job.state.next_run_at_ms

    def task(self, *, asked: bool = False) -> Task:
        """The inbox task for one run. `asked` says that someone asked for it, so it runs even if the job is paused."""
        facts = Context(job_id=self.job.id if self.kind == "cron" else None)
        return Task(self.kind, facts, data={"job": self.job.id, "revision": self.revision, "asked": asked})

    def changed(self, **changes: Any) -> "Entry":
        """A copy with these fields of its job changed."""
        return self.replace(job=self.job.replace(**changes))

    def due_at(self, due: int | None) -> "Entry":
        return self.changed(state=self.job.state.replace(next_run_at_ms=due))


class Unreadable(Entry):
    """Stands for a row that cannot be decoded, as after a downgrade. It can be listed and removed, but never runs."""


def _decode_or(stored: bytes, kind: type[T], fallback: T) -> T:
    try:
        return msgspec.json.decode(stored, type=kind)
    except MALFORMED:
        return fallback

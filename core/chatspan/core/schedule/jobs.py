"""Managing jobs. It needs only a store, so commands, plugins, the tool and the operator's page all use it."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from chatspan.sdk import (
    Context,
    CronChanged,
    DeliveryStatus,
    Job,
    JobState,
    Record,
    Requester,
    Schedule,
    hooks,
    nearest,
)

from ..checks import MALFORMED, checked
from ..inbound.work import Task, add_task
from ..store import Commit, Row, Store
from .times import next_due, now_ms, written

if TYPE_CHECKING:
    from ..runtime import Runtime

MAX_TEXT_CHARS = 20_000
MAX_NAME_CHARS = 200
LATE_MS = 60_000
"""A time that has only just passed still counts."""
SETTINGS = "settings"
"""The holder of what the settings define."""

COLUMNS = "jobs.spec, jobs.due, jobs.last"
IS_IDLE = "NOT EXISTS (SELECT 1 FROM inbox WHERE inbox.id = jobs.run_id AND inbox.state = 'open')"
DELETE = "DELETE FROM jobs WHERE id = ?"
_PUT = """INSERT INTO jobs (id, holder, spec, due) VALUES (?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET holder = excluded.holder, spec = excluded.spec, due = excluded.due"""
_EDIT = "UPDATE jobs SET spec = ? WHERE id = ?"
_RESCHEDULE = "UPDATE jobs SET due = ? WHERE id = ?"
_QUEUED = "UPDATE jobs SET run_id = ? WHERE id = ?"
_EDITABLE = ("schedule", "name", "prompt", "message", "to", "agent_id", "enabled")

Action = Literal["added", "updated", "removed", "started", "finished", "scheduled"]


class Entry(Record):
    """A row of the table: a job, a heartbeat, or the deadline of a background command."""

    job: Job
    kind: Literal["cron", "heartbeat", "exec-event"] = "cron"
    holder: str = ""
    """`SETTINGS`, or what it is counted toward."""
    requester: Requester | None = None
    as_owner: bool = False
    wakes: str | None = None
    """The session that it runs in, if it has none of its own."""
    revision: int = 0
    """Tells its runs from those of an earlier job with the same id and time."""

    @classmethod
    def read(cls, row: Row) -> "Entry":
        """From `COLUMNS`."""
        entry, last = (
            msgspec.json.decode(row[0], type=cls),
            msgspec.json.decode(row[2] or b"{}", type=JobState),
        )
        return entry.changed(state=last.replace(next_run_at_ms=row[1]))

    @property
    def session_key(self) -> str:
        return self.wakes or (f"@cron:{self.job.id}" if self.kind == "cron" else f"@{self.job.id}")

    @property
    def spec(self) -> bytes:
        return msgspec.json.encode(self.changed(state=JobState()))

    def changed(self, **changes: Any) -> "Entry":
        return self.replace(job=self.job.replace(**changes))

    def due_at(self, due: int | None) -> "Entry":
        return self.changed(state=self.job.state.replace(next_run_at_ms=due))


class Jobs:
    """All jobs, with an operator's rights. Whatever is wrong raises `ValueError`.

    Names are checked against `accounts` and `agents`, where those are given. A change reaches a running
    gateway, and its `cron_changed` handlers, through the store; `tells=False` says that there are none.
    """

    def __init__(
        self,
        store: Store,
        accounts: Collection[str] = (),
        agents: Collection[str] = (),
        *,
        tells: bool = True,
    ) -> None:
        self.store, self._accounts, self._agents, self._tells = store, accounts, agents, tells

    async def list(self) -> Sequence[Job]:
        """The soonest first."""
        return [entry.job for entry in await self.entries() if entry.kind == "cron"]

    async def get(self, job_id: str) -> Job:
        return (await self.entry(job_id)).job

    async def add(self, job: Job, *, as_owner: bool = False) -> Job:
        return await self.add_entry(Entry(job, as_owner=as_owner))

    async def update(self, job_id: str, **changes: Any) -> Job:
        return await self.update_entry(await self.entry(job_id), changes)

    async def remove(self, job_id: str) -> None:
        entry, commit = _not_from_settings(await self.entry(job_id)), self.store.commit()
        self.drop(commit, entry)
        await commit.apply()

    async def run(self, job_id: str) -> None:
        """Queue one run now, even of a disabled job. Its schedule stays as it is."""
        entry, commit = await self.entry(job_id), self.store.commit()
        if not await self.store.query(f"SELECT 1 FROM jobs WHERE id = ? AND {IS_IDLE}", job_id):
            raise ValueError(f"job {job_id} is running, or about to; try again when it has finished")
        task = Task("cron", Context(job_id=job_id), data={"job": job_id, "asked": True})
        await commit.add(_QUEUED, add_task(self.store, commit, entry.session_key, task), job_id).apply()

    async def entries(self, holder: str | None = None) -> Sequence[Entry]:
        where, params = ("", ()) if holder is None else ("WHERE holder = ?", (holder,))
        rows = await self.store.query(
            f"SELECT {COLUMNS} FROM jobs {where} ORDER BY due IS NULL, due, id", *params
        )
        return [Entry.read(row) for row in rows]

    async def find(self, id: str) -> Entry | None:
        rows = (
            await self.store.query(f"SELECT {COLUMNS} FROM jobs WHERE id = ?", id) if id.isprintable() else ()
        )
        return Entry.read(rows[0]) if rows else None

    async def entry(self, job_id: str) -> Entry:
        entry = await self.find(job_id)
        if entry is None or entry.kind != "cron":
            raise unknown_job(job_id)
        return entry

    async def add_entry(self, entry: Entry) -> Job:
        maker = entry.requester and entry.requester.sender
        job = self._valid(entry.job).replace(state=JobState(), created_by=maker.id if maker else None)
        job = job.replace(id=job.id or secrets.token_hex(6))
        if not re.fullmatch(r"[\w-]{1,64}", job.id):
            raise ValueError('a job\'s id is up to 64 letters, digits, - and _, such as "morning-digest"')
        if await self.find(job.id):
            raise ValueError(f"there is a job {job.id} already; edit it, or choose another id")
        entry = entry.replace(job=job, revision=self.store.ids.next()).due_at(_first_due(job))
        commit = self.store.commit()
        self.put(commit, entry, "added")
        await commit.apply()
        return entry.job

    async def update_entry(self, entry: Entry, changes: Mapping[str, Any]) -> Job:
        for name in changes.keys() - _EDITABLE:
            raise ValueError(f"a job's `{name}` cannot be changed. {nearest(name, _EDITABLE)}")
        old, commit = _not_from_settings(entry).job, self.store.commit()
        entry = entry.replace(job=self._valid(old.replace(**changes)))
        if entry.requester and entry.job.to != old.to:
            raise ValueError("a job that was made in a chat delivers only there")
        commit.add(_EDIT, entry.spec, old.id)
        moved = (entry.job.schedule, entry.job.enabled) != (old.schedule, old.enabled)
        if moved:
            entry = entry.due_at(due := _first_due(entry.job))
            self.store.announce(commit.add(_RESCHEDULE, due, old.id), "jobs")
        actions: tuple[Action, ...] = ("updated", "scheduled") if moved else ("updated",)
        self.tell(commit, entry, *actions)
        await commit.apply()
        return entry.job

    async def disable(self, entry: Entry) -> None:
        entry = entry.changed(enabled=False).due_at(None)
        commit = self.store.commit().add(_EDIT, entry.spec, entry.job.id).add(_RESCHEDULE, None, entry.job.id)
        self.tell(commit, entry, "updated")
        await commit.apply()

    def put(self, commit: Commit, entry: Entry, action: Action) -> None:
        commit.add(_PUT, entry.job.id, entry.holder, entry.spec, entry.job.state.next_run_at_ms)
        self.store.announce(commit, "jobs")
        self.tell(commit, entry, action, "scheduled")

    def drop(self, commit: Commit, entry: Entry) -> None:
        """Remove it, with the history of its runs."""
        commit.add(DELETE, entry.job.id)
        if entry.job.prompt:
            add_task(self.store, commit, entry.session_key, Task("delete"))
        self.tell(commit, entry, "removed")

    def tell(
        self,
        commit: Commit,
        entry: Entry,
        *actions: Action,
        status: DeliveryStatus | None = None,
        once: str | None = None,
    ) -> None:
        """Have `cron_changed` fire after this commit. One session holds them all, which keeps their order."""
        job = entry.job
        told = [action for action in actions if action != "scheduled" or job.state.next_run_at_ms]
        if told and self._tells and entry.kind == "cron":
            events = msgspec.to_builtins([CronChanged(action, job, status) for action in told])
            task = Task("cron_changed", Context(job_id=job.id), data={"events": events})
            add_task(self.store, commit, "@cron:", task, once)

    def _valid(self, job: Job) -> Job:
        try:
            job = checked(job)
        except MALFORMED as error:
            raise ValueError(str(error).replace("`$.", "`job.")) from None
        check(job)
        names = (
            ("account", job.to.account_id if job.to else None, self._accounts),
            ("agent", job.agent_id, self._agents),
        )
        for kind, name, known in names:
            if name is not None and known and name not in known:
                raise ValueError(f'there is no {kind} "{name}". {nearest(name, known)}')
        return job


def jobs_of(runtime: "Runtime") -> Jobs:
    setup = runtime.setup
    return Jobs(
        runtime.store, setup.channels, setup.agents, tells=hooks.cron_changed in setup.registry.handlers
    )


def check(job: Job) -> None:
    next_due(job.schedule, now_ms())
    text = job.prompt or job.message or ""
    if (job.prompt and job.message) or not text.strip():
        raise ValueError("a job has either a `prompt` for the agent or a `message` to send as it is")
    if job.message and job.to is None:
        raise ValueError("a job with a `message` needs a chat to send it `to`")
    if len(text) > MAX_TEXT_CHARS or len(job.name) > MAX_NAME_CHARS:
        raise ValueError(
            f"a job's text holds at most {MAX_TEXT_CHARS:,} characters, and its name {MAX_NAME_CHARS}"
        )


def edits(old: Schedule, given: Schedule, timezone: str | None, **fields: Any) -> dict[str, Any]:
    """The changes that a form asks for, in which `None` keeps a value."""
    changes = {name: value for name, value in fields.items() if value is not None}
    if changes.keys() & {"prompt", "message"}:
        changes = {"prompt": None, "message": None} | changes
    is_given = given != Schedule(timezone=given.timezone)
    return changes | {"schedule": (given if is_given else old).replace(timezone=timezone or old.timezone)}


def unknown_job(job_id: str) -> ValueError:
    return ValueError(f"there is no job {job_id[:80]!r}; list the jobs to see their ids")


def _first_due(job: Job) -> int | None:
    if not job.enabled:
        return None
    due = next_due(job.schedule, now_ms() - LATE_MS * bool(job.schedule.at))
    if due is None:
        raise ValueError(
            f'"{job.schedule.at}" has passed; it is now {written(now_ms(), job.schedule.timezone)}'
        )
    return due


def _not_from_settings(entry: Entry) -> Entry:
    if entry.holder == SETTINGS:
        raise ValueError(
            f"job {entry.job.id} comes from the settings; change [cron.jobs.{entry.job.id}] there"
        )
    return entry

"""Managing jobs. It needs only a store, so commands, plugins, the tool and the operator's page all use it."""

import re
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

from chatspan.core.base.checks import MALFORMED, checked
from chatspan.core.store import Commit, Store
from chatspan.core.store import sessions as sessions_table
from chatspan.core.store.inbox import Task, add_task
from chatspan.sdk import Address, Job, JobState, Schedule, nearest

from .entry import SETTINGS, Entry, Unreadable
from .job_table import IS_IDLE, JobTable
from .times import now_ms, written

LATE_MS = 60_000
"""A time that has only just passed still counts."""

_EDITABLE = ("schedule", "name", "prompt", "message", "to", "agent_id", "enabled")


class Jobs:
    """All jobs, with an operator's rights. Whatever is wrong raises `ValueError`.

    Names are checked against `accounts` and `agents`, where those are given. A change reaches a running gateway
    through the store. `has_listeners` is as for `JobTable`.
    """

    def __init__(
        self,
        store: Store,
        accounts: Collection[str] = (),
        agents: Collection[str] = (),
        has_listeners: Callable[[], bool] = lambda: True,
    ) -> None:
        self._store = store
        self._table = JobTable(store, has_listeners)
        self._accounts = accounts
        self._agents = agents

    async def list(self) -> Sequence[Job]:
        """The soonest first."""
        return [self._shown(entry) for entry in await self._candidates() if self._can_access(entry)]

    async def add(self, job: Job) -> Job:
        return await self.add_entry(self._store.commit(), Entry(job))

    async def update(self, job_id: str, **changes: Any) -> Job:
        for name in changes:
            if name not in _EDITABLE:
                raise ValueError(f"a job's `{name}` cannot be changed. {nearest(name, _EDITABLE)}")
        old = _readable(await self._changeable(job_id))
        commit = self._store.commit()
        entry = self._with_changes(old, changes)
        if entry.requester and entry.job.to != old.job.to:
            raise ValueError("a job that was made in a chat delivers only there")
        moved = (entry.job.schedule, entry.job.enabled) != (old.job.schedule, old.job.enabled)
        if moved:
            entry = entry.due_at(self._first_due(entry.job))
        self._table.edit(commit, entry, moved=moved)
        await commit.apply()
        return self._shown(entry)

    async def remove(self, job_id: str) -> None:
        entry = await self._changeable(job_id)
        commit = self._store.commit()
        self._table.drop(commit, entry)
        await commit.apply()

    async def run(self, job_id: str) -> None:
        """Queue one run now, even of a disabled job. Its schedule stays as it is."""
        entry = _readable(await self.entry(job_id))
        commit = self._store.commit()
        if not await self._store.query(f"SELECT 1 FROM jobs WHERE id = ? AND {IS_IDLE}", job_id):
            raise ValueError(f"job {job_id} is running, or about to; try again when it has finished")
        run_id = add_task(self._store, commit, entry.session_key, entry.task(asked=True))
        await commit.add("UPDATE jobs SET run_id = ? WHERE id = ?", run_id, job_id).apply()

    async def entry(self, job_id: str) -> Entry:
        entry = await self._table.find(job_id)
        if entry is None or not self._can_access(entry):
            raise ValueError(f"there is no job {job_id[:80]!r}; list the jobs to see their ids")
        return entry

    async def add_entry(self, commit: Commit, entry: Entry) -> Job:
        """Check a new job, give it its id and first due time, and store it with `commit`."""
        maker = entry.requester and entry.requester.sender
        job = self._validated(entry.job)
        id = job.id or secrets.token_hex(6)
        if not re.fullmatch(r"[\w-]{1,64}", id):
            raise ValueError('a job\'s id is up to 64 letters, digits, - and _, such as "morning-digest"')
        if await self._table.find(id):
            raise ValueError(f"there is a job {id} already; edit it, or choose another id")
        job = job.replace(id=id, state=JobState(), created_by=maker.id if maker else None)
        entry = entry.replace(job=job, revision=self._store.ids.next()).due_at(self._first_due(job))
        # A one-time job's session outlasts it for a while, and a new job with its id must not read that history.
        if await sessions_table.is_stored(self._store, entry.session_key):
            add_task(self._store, commit, entry.session_key, Task("delete"))
        self._table.put(commit, entry, "added")
        await commit.apply()
        return entry.job

    # `OwnJobs` overrides the next four, to keep to one person's rights.

    async def _candidates(self) -> Sequence[Entry]:
        return await self._table.entries(None)

    def _can_access(self, entry: Entry) -> bool:
        return entry.kind == "cron"

    def _shown(self, entry: Entry) -> Job:
        return entry.job

    def _with_changes(self, entry: Entry, changes: dict[str, Any]) -> Entry:
        return entry.replace(job=self._validated(entry.job.replace(**changes)))

    async def _changeable(self, job_id: str) -> Entry:
        entry = await self.entry(job_id)
        if entry.holder == SETTINGS:
            raise ValueError(f"job {job_id} comes from the settings; change [cron.jobs.{job_id}] there")
        return entry

    def _validated(self, job: Job) -> Job:
        try:
            job = checked(job)
        except MALFORMED as error:
            raise ValueError(str(error).replace("`$.", "`job.")) from None
        job.check()
        if job.to:
            _check_name("account", job.to.account_id, self._accounts)
        if job.agent_id is not None:
            _check_name("agent", job.agent_id, self._agents)
        return job

    def _first_due(self, job: Job) -> int | None:
        if not job.enabled:
            return None
        schedule = job.schedule
        now = now_ms()
        due = schedule.next_due(now - LATE_MS if schedule.at else now)
        if due is None:
            raise ValueError(f'"{schedule.at}" has passed; it is now {written(now, schedule.timezone)}')
        return due


def _check_name(kind: str, name: str, known: Collection[str]) -> None:
    if known and name not in known:
        raise ValueError(f'there is no {kind} "{name}". {nearest(name, known)}')


def _readable(entry: Entry) -> Entry:
    if isinstance(entry, Unreadable):
        raise ValueError(f"job {entry.job.id}: {entry.job.state.last_error}; remove it, and add it again")
    return entry


def from_form(old: Job, **form: Any) -> dict[str, Any]:
    """A job's fields from the flat ones of the command, the page and the tool. `None` keeps a value."""
    fields = {name: value for name, value in form.items() if value is not None}
    zone = fields.pop("timezone", None) or old.schedule.timezone
    thread = fields.pop("thread", None)
    when = {name: fields.pop(name) for name in ("cron", "every_seconds", "at") if name in fields}
    if thread and old.to and "to" not in fields:
        fields["to"] = old.to.replace(thread_id=thread)
    elif thread or "to" in fields:
        account, _, chat = fields.get("to", "").strip().partition(":")
        if not (account and chat):
            raise ValueError('write `to` as the account and the chat\'s id, such as "my-bot:42"')
        fields["to"] = Address(account, chat, thread)
    if fields.keys() & {"prompt", "message"}:
        # A job has only one of the two, so giving one clears the other.
        fields = {"prompt": None, "message": None} | fields
    schedule = Schedule(**when) if when else old.schedule
    return fields | {"schedule": schedule.replace(timezone=zone)}

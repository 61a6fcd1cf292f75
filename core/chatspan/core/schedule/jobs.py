"""Managing jobs. It needs only a store, so commands, plugins, the tool and the operator's page all use it."""

import re
import secrets
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from chatspan.core.base.checks import MALFORMED, checked
from chatspan.core.config.times import next_due, now_ms, written
from chatspan.core.inbound.item import Task, add_task
from chatspan.core.store import Commit, Store
from chatspan.sdk import (
    Address,
    Chat,
    Context,
    CronChanged,
    DeliveryStatus,
    Job,
    JobState,
    Schedule,
    Sender,
    hooks,
    nearest,
)

from .entry import SELECT, SETTINGS, Entry, Unreadable

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

MAX_TEXT_CHARS = 20_000
MAX_NAME_CHARS = 200
LATE_MS = 60_000
"""A time that has only just passed still counts."""

IS_IDLE = "NOT EXISTS (SELECT 1 FROM inbox WHERE inbox.id = jobs.run_id AND inbox.state = 'open')"
DELETE = "DELETE FROM jobs WHERE id = ?"
# `scheduled_at` is what the writer's clock said when it worked `due` out. It shows up a clock that was ahead.
_PUT = """INSERT INTO jobs (id, holder, spec, due, maker, scheduled_at) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id)
    DO UPDATE SET holder = excluded.holder, spec = excluded.spec, due = excluded.due, maker = excluded.maker,
        scheduled_at = excluded.scheduled_at"""
_SOONEST_FIRST = "ORDER BY due IS NULL, due, id"
_EDITABLE = ("schedule", "name", "prompt", "message", "to", "agent_id", "enabled")

Action = Literal["added", "updated", "removed", "started", "finished", "scheduled"]


class Jobs:
    """All jobs, with an operator's rights. Whatever is wrong raises `ValueError`.

    Names are checked against `accounts` and `agents`, where those are given. A change reaches a running
    gateway, and its `cron_changed` handlers, through the store; `has_listeners=False` says that there are none.
    """

    def __init__(
        self, store: Store, accounts: Collection[str] = (), agents: Collection[str] = (), has_listeners: bool = True
    ) -> None:
        self.store = store
        self._accounts = accounts
        self._agents = agents
        self._has_listeners = has_listeners

    async def list(self) -> Sequence[Job]:
        """The soonest first."""
        return [self._shown(entry) for entry in await self._candidates() if self._can_access(entry)]

    async def add(self, job: Job) -> Job:
        return await self.add_entry(self.store.commit(), Entry(job))

    async def update(self, job_id: str, **changes: Any) -> Job:
        for name in changes:
            if name not in _EDITABLE:
                raise ValueError(f"a job's `{name}` cannot be changed. {nearest(name, _EDITABLE)}")
        old = _readable(await self._changeable(job_id))
        commit = self.store.commit()
        entry = self._with_changes(old, changes)
        if entry.requester and entry.job.to != old.job.to:
            raise ValueError("a job that was made in a chat delivers only there")
        moved = (entry.job.schedule, entry.job.enabled) != (old.job.schedule, old.job.enabled)
        entry = entry.due_at(self._first_due(entry.job)) if moved else entry
        self.edit(commit, entry, moved=moved)
        await commit.apply()
        return self._shown(entry)

    async def remove(self, job_id: str) -> None:
        entry = await self._changeable(job_id)
        commit = self.store.commit()
        self.drop(commit, entry)
        await commit.apply()

    async def run(self, job_id: str) -> None:
        """Queue one run now, even of a disabled job. Its schedule stays as it is."""
        entry = _readable(await self.entry(job_id))
        commit = self.store.commit()
        if not await self.store.query(f"SELECT 1 FROM jobs WHERE id = ? AND {IS_IDLE}", job_id):
            raise ValueError(f"job {job_id} is running, or about to; try again when it has finished")
        run_id = add_task(self.store, commit, entry.session_key, entry.task(asked=True))
        await commit.add("UPDATE jobs SET run_id = ? WHERE id = ?", run_id, job_id).apply()

    async def entries(self, holder: str | None) -> Sequence[Entry]:
        """The rows of one holder, or with `None` all rows, heartbeats and background commands included."""
        if holder is None:
            rows = await self.store.query(f"{SELECT} {_SOONEST_FIRST}")
        else:
            rows = await self.store.query(f"{SELECT} WHERE holder = ? {_SOONEST_FIRST}", holder)
        return [Entry.read(row) for row in rows]

    async def find(self, id: str, revision: int | None = None) -> Entry | None:
        """With a `revision`, a later job that has taken the id does not count."""
        rows = await self.store.query(f"{SELECT} WHERE id = ?", id) if id.isprintable() else ()
        entry = Entry.read(rows[0]) if rows else None
        if entry is None or revision is None:
            return entry
        return entry if entry.revision == revision and not isinstance(entry, Unreadable) else None

    async def entry(self, job_id: str) -> Entry:
        entry = await self.find(job_id)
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
        if await self.find(id):
            raise ValueError(f"there is a job {id} already; edit it, or choose another id")
        job = job.replace(id=id, state=JobState(), created_by=maker.id if maker else None)
        entry = entry.replace(job=job, revision=self.store.ids.next()).due_at(self._first_due(job))
        # A one-time job's session outlasts it for a while, and a new job with its id must not read that history.
        if await self.store.query("SELECT 1 FROM sessions WHERE session_key = ?", entry.session_key):
            add_task(self.store, commit, entry.session_key, Task("delete"))
        self.put(commit, entry, "added")
        await commit.apply()
        return entry.job

    def put(self, commit: Commit, entry: Entry, action: Action) -> None:
        """Add the row, or replace the one with its id."""
        requester = entry.requester
        to = entry.job.to
        maker = None  # set only where there are roles to lose, so that the maker's messages can find the row
        if requester and requester.sender and requester.sender.roles and requester.chat and to:
            maker = member_key(to.account_id, requester.chat, requester.sender)
        commit.add(_PUT, entry.job.id, entry.holder, entry.spec, entry.due, maker, now_ms())
        self.store.announce(commit, "jobs")
        self.emit(commit, entry, action, "scheduled")

    def edit(self, commit: Commit, entry: Entry, *, moved: bool) -> None:
        """Store a changed job. Its due time is written only if it has `moved`, as the timer may be advancing it."""
        commit.add("UPDATE jobs SET spec = ? WHERE id = ?", entry.spec, entry.job.id)
        self.emit(commit, entry, "updated")
        if moved:
            commit.add("UPDATE jobs SET due = ?, scheduled_at = ? WHERE id = ?", entry.due, now_ms(), entry.job.id)
            self.store.announce(commit, "jobs")
            self.emit(commit, entry, "scheduled")

    def drop(self, commit: Commit, entry: Entry) -> None:
        """Remove it, with the history of its runs."""
        commit.add(DELETE, entry.job.id)
        if entry.job.prompt or isinstance(entry, Unreadable):
            add_task(self.store, commit, entry.session_key, Task("delete"))
        self.emit(commit, entry, "removed")

    def emit(
        self,
        commit: Commit,
        entry: Entry,
        *actions: Action,
        status: DeliveryStatus | None = None,
        once: str | None = None,
    ) -> None:
        """Have `cron_changed` fire after this commit. One session holds all such tasks, which keeps their order.

        Of several calls with the same `once`, from whichever nodes, only the first counts.
        """
        emitted = [action for action in actions if action != "scheduled" or entry.due]
        if emitted and self._has_listeners and entry.kind == "cron":
            events = [CronChanged(action, entry.job, status) for action in emitted]
            task = Task("cron_changed", Context(job_id=entry.job.id), data={"events": events})
            add_task(self.store, commit, "@cron:", task, once)

    # `OwnJobs` overrides the next four, to keep to one person's rights.

    async def _candidates(self) -> Sequence[Entry]:
        return await self.entries(None)

    def _can_access(self, entry: Entry) -> bool:
        return entry.kind == "cron"

    def _shown(self, entry: Entry) -> Job:
        return entry.job

    def _with_changes(self, entry: Entry, changes: dict[str, Any]) -> Entry:
        return entry.replace(job=self._validated(entry.job.replace(**changes)))

    async def _changeable(self, job_id: str) -> Entry:
        if (entry := await self.entry(job_id)).holder == SETTINGS:
            raise ValueError(f"job {job_id} comes from the settings; change [cron.jobs.{job_id}] there")
        return entry

    def _validated(self, job: Job) -> Job:
        try:
            job = checked(job)
        except MALFORMED as error:
            raise ValueError(str(error).replace("`$.", "`job.")) from None
        check(job)
        account_id = job.to.account_id if job.to else None
        named = ("account", account_id, self._accounts), ("agent", job.agent_id, self._agents)
        for kind, name, known in named:
            if name is not None and known and name not in known:
                raise ValueError(f'there is no {kind} "{name}". {nearest(name, known)}')
        return job

    def _first_due(self, job: Job) -> int | None:
        if not job.enabled:
            return None
        schedule = job.schedule
        now = now_ms()
        due = next_due(schedule, now - LATE_MS if schedule.at else now)
        if due is None:
            raise ValueError(f'"{schedule.at}" has passed; it is now {written(now, schedule.timezone)}')
        return due


def _readable(entry: Entry) -> Entry:
    if isinstance(entry, Unreadable):
        raise ValueError(f"job {entry.job.id}: {entry.job.state.last_error}; remove it, and add it again")
    return entry


def jobs_of(runtime: "Runtime") -> Jobs:
    setup = runtime.setup
    return Jobs(runtime.store, setup.channels, setup.agents, hooks.cron_changed in setup.registry.handlers)


def member_key(account_id: str, chat: Chat, sender: Sender) -> str:
    """A person within the outermost place around a chat, such as its server, where roles are given."""
    return msgspec.json.encode((account_id, (chat.id, *chat.parent_ids)[-1], sender.id)).decode()


def check(job: Job) -> None:
    """Raise `ValueError` if its schedule or text is wrong."""
    next_due(job.schedule, now_ms())
    text = job.prompt or job.message or ""
    if (job.prompt and job.message) or not text.strip():
        raise ValueError("a job has either a `prompt` for the agent or a `message` to send as it is")
    if job.message and job.to is None:
        raise ValueError("a job with a `message` needs a chat to send it `to`")
    if len(text) > MAX_TEXT_CHARS or len(job.name) > MAX_NAME_CHARS:
        raise ValueError(f"a job's text holds at most {MAX_TEXT_CHARS:,} characters, and its name {MAX_NAME_CHARS}")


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
    return fields | {"schedule": (Schedule(**when) if when else old.schedule).replace(timezone=zone)}

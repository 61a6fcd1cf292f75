"""Managing jobs. It needs only a store, so commands, plugins, the tool and the operator's page all use it."""

import re
import secrets
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import msgspec

from chatspan.core.checks import MALFORMED, checked
from chatspan.core.inbound.work import Task, add_task
from chatspan.core.store import Commit, Row, Store
from chatspan.sdk import (
    Address,
    Chat,
    Context,
    CronChanged,
    DeliveryStatus,
    Job,
    JobState,
    Record,
    Requester,
    Schedule,
    Sender,
    hooks,
    nearest,
)

from .times import next_due, now_ms, written

if TYPE_CHECKING:
    from chatspan.core.runtime import Runtime

T = TypeVar("T")

MAX_TEXT_CHARS = 20_000
MAX_NAME_CHARS = 200
LATE_MS = 60_000
"""A time that has only just passed still counts."""
SETTINGS = "settings"
"""The holder of what the settings define."""

SELECT = "SELECT id, holder, spec, due, last, roles FROM jobs"
IS_IDLE = "NOT EXISTS (SELECT 1 FROM inbox WHERE inbox.id = jobs.run_id AND inbox.state = 'open')"
DELETE = "DELETE FROM jobs WHERE id = ?"
# `scheduled_at` is what the writer's clock said when it worked `due` out. It shows up a clock that was ahead.
_PUT = """INSERT INTO jobs (id, holder, spec, due, maker, scheduled_at) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id)
    DO UPDATE SET holder = excluded.holder, spec = excluded.spec, due = excluded.due, maker = excluded.maker,
        scheduled_at = excluded.scheduled_at"""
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
        return entry.changed(state=_decode_or(last or b"{}", JobState, JobState())).due_at(due)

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
        """One run. It is `asked` for if no schedule starts it."""
        facts = Context(job_id=self.job.id if self.kind == "cron" else None)
        return Task(self.kind, facts, data={"job": self.job.id, "revision": self.revision, "asked": asked})

    def changed(self, **changes: Any) -> "Entry":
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


class Jobs:
    """All jobs, with an operator's rights. Whatever is wrong raises `ValueError`.

    Names are checked against `accounts` and `agents`, where those are given. A change reaches a running
    gateway, and its `cron_changed` handlers, through the store; `tells=False` says that there are none.
    """

    def __init__(
        self, store: Store, accounts: Collection[str] = (), agents: Collection[str] = (), tells: bool = True
    ) -> None:
        self.store, self._accounts, self._agents, self._tells = store, accounts, agents, tells

    async def list(self) -> Sequence[Job]:
        """The soonest first."""
        return [self._shown(entry) for entry in await self._candidates() if self._reaches(entry)]

    async def add(self, job: Job) -> Job:
        return await self.add_entry(self.store.commit(), Entry(job))

    async def update(self, job_id: str, **changes: Any) -> Job:
        for name in changes:
            if name not in _EDITABLE:
                raise ValueError(f"a job's `{name}` cannot be changed. {nearest(name, _EDITABLE)}")
        old = _readable(await self._changeable(job_id))
        commit = self.store.commit()
        entry = self._revised(old, changes)
        if entry.requester and entry.job.to != old.job.to:
            raise ValueError("a job that was made in a chat delivers only there")
        moved = (entry.job.schedule, entry.job.enabled) != (old.job.schedule, old.job.enabled)
        entry = entry.due_at(self._first_due(entry.job)) if moved else entry
        self.edit(commit, entry, moved=moved)
        await commit.apply()
        return self._shown(entry)

    async def remove(self, job_id: str) -> None:
        entry, commit = await self._changeable(job_id), self.store.commit()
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
        where, params = ("", ()) if holder is None else ("WHERE holder = ?", (holder,))
        rows = await self.store.query(f"{SELECT} {where} ORDER BY due IS NULL, due, id", *params)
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
        if entry is None or not self._reaches(entry):
            raise ValueError(f"there is no job {job_id[:80]!r}; list the jobs to see their ids")
        return entry

    async def add_entry(self, commit: Commit, entry: Entry) -> Job:
        maker, job = entry.requester and entry.requester.sender, self._valid(entry.job)
        id = job.id or secrets.token_hex(6)
        if not re.fullmatch(r"[\w-]{1,64}", id):
            raise ValueError('a job\'s id is up to 64 letters, digits, - and _, such as "morning-digest"')
        if await self.find(id):
            raise ValueError(f"there is a job {id} already; edit it, or choose another id")
        job = job.replace(id=id, state=JobState(), created_by=maker.id if maker else None)
        entry = entry.replace(job=job, revision=self.store.ids.next()).due_at(self._first_due(job))
        # A one-time job's session outlasts it for a while, and its namesake must not read that.
        if await self.store.query("SELECT 1 FROM sessions WHERE session_key = ?", entry.session_key):
            add_task(self.store, commit, entry.session_key, Task("delete"))
        self.put(commit, entry, "added")
        await commit.apply()
        return entry.job

    def put(self, commit: Commit, entry: Entry, action: Action) -> None:
        asker, to, maker = entry.requester, entry.job.to, None
        if asker and asker.sender and asker.sender.roles and asker.chat and to:
            maker = member_key(to.account_id, asker.chat, asker.sender)
        commit.add(_PUT, entry.job.id, entry.holder, entry.spec, entry.due, maker, now_ms())
        self.store.announce(commit, "jobs")
        self.tell(commit, entry, action, "scheduled")

    def edit(self, commit: Commit, entry: Entry, *, moved: bool) -> None:
        """Unless it has `moved`, its due time is left to the clock, which may just be advancing it."""
        commit.add("UPDATE jobs SET spec = ? WHERE id = ?", entry.spec, entry.job.id)
        self.tell(commit, entry, "updated")
        if moved:
            commit.add("UPDATE jobs SET due = ?, scheduled_at = ? WHERE id = ?", entry.due, now_ms(), entry.job.id)
            self.store.announce(commit, "jobs")
            self.tell(commit, entry, "scheduled")

    def drop(self, commit: Commit, entry: Entry) -> None:
        """Remove it, with the history of its runs."""
        commit.add(DELETE, entry.job.id)
        if entry.job.prompt or isinstance(entry, Unreadable):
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
        told = [action for action in actions if action != "scheduled" or entry.due]
        if told and self._tells and entry.kind == "cron":
            events = [CronChanged(action, entry.job, status) for action in told]
            task = Task("cron_changed", Context(job_id=entry.job.id), data={"events": events})
            add_task(self.store, commit, "@cron:", task, once)

    # `OwnJobs` overrides the next four, to keep to one person's rights.

    async def _candidates(self) -> Sequence[Entry]:
        return await self.entries(None)

    def _reaches(self, entry: Entry) -> bool:
        return entry.kind == "cron"

    def _shown(self, entry: Entry) -> Job:
        return entry.job

    def _revised(self, entry: Entry, changes: dict[str, Any]) -> Entry:
        return entry.replace(job=self._valid(entry.job.replace(**changes)))

    async def _changeable(self, job_id: str) -> Entry:
        if (entry := await self.entry(job_id)).holder == SETTINGS:
            raise ValueError(f"job {job_id} comes from the settings; change [cron.jobs.{job_id}] there")
        return entry

    def _valid(self, job: Job) -> Job:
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
        schedule, now = job.schedule, now_ms()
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
    zone, thread = fields.pop("timezone", None) or old.schedule.timezone, fields.pop("thread", None)
    when = {name: fields.pop(name) for name in ("cron", "every_seconds", "at") if name in fields}
    if thread and old.to and "to" not in fields:
        fields["to"] = old.to.replace(thread_id=thread)
    elif thread or "to" in fields:
        account, _, chat = fields.get("to", "").strip().partition(":")
        if not (account and chat):
            raise ValueError('write `to` as the account and the chat\'s id, such as "my-bot:42"')
        fields["to"] = Address(account, chat, thread)
    if fields.keys() & {"prompt", "message"}:
        fields = {"prompt": None, "message": None} | fields
    return fields | {"schedule": (Schedule(**when) if when else old.schedule).replace(timezone=zone)}

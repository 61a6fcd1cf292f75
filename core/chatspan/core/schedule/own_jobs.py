"""`ctx.cron`. Where a person stands behind the context, it has that person's rights and no more."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from chatspan.core.accounts.account import Accounts
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Store
from chatspan.sdk import Context, Job

from .entry import Entry
from .jobs import Jobs
from .locks import Locks
from .rights import Rights
from .times import now_ms

MIN_INTERVAL_SECONDS = 60
_TOO_OFTEN = f"a job that is made in a chat runs at most every {MIN_INTERVAL_SECONDS} seconds"


class OwnJobs(Jobs):
    """A person reaches the jobs that they made, and an owner also all others that deliver to this chat."""

    def __init__(
        self,
        ctx: Context,
        *,
        store: Store,
        accounts: Accounts,
        agents: Collection[str],
        has_listeners: Callable[[], bool],
        rights: Rights,
        locks: Locks,
        jobs_per_sender: int,
    ) -> None:
        super().__init__(store, accounts, agents, has_listeners)
        self._accounts_by_id = accounts
        self._rights = rights
        self._locks = locks
        self._jobs_per_sender = jobs_per_sender
        person = ctx.on_behalf_of
        self._ctx = ctx
        self._holder = f"sender/{ctx.account_id}:{person.id}" if person else None
        """The person's key in the table. With nobody behind the context, it has an operator's rights."""
        self._is_unattended = bool(person and ctx.requester)
        """No message started this run. Such runs could set off one another without a pause."""

    async def add(self, job: Job) -> Job:
        ctx = self._ctx
        if not isinstance(job, Job):
            raise ValueError(f"cron.add takes a Job, not {type(job).__name__}")
        # An event that is handled again after a crash gets the same id, and so does not add its job twice.
        once = Scope.of(ctx).once_key(ctx, "job")
        if once and not job.id:
            job = job.replace(id=hashlib.sha256(once.encode()).hexdigest()[:12])
            if earlier := await self._table.find(job.id):
                return earlier.job
        if self._holder is None:
            return await super().add(job)
        job = self._validated(job.replace(to=job.to or ctx.address, agent_id=job.agent_id or ctx.agent_id))
        self._check_chat_limits(job, job.agent_id)
        if job.to is None or job.to != ctx.address:
            raise ValueError("a job that is made in a chat delivers only there")
        async with self._locks[self._holder]:
            held = await self._table.entries(self._holder)
            commit = self._store.commit()
            if len(held) >= self._jobs_per_sender:
                failed = [each for each in held if each.job.enabled and not each.due and each.job.state.last_error]
                if not failed:
                    raise ValueError(f"one person may have {self._jobs_per_sender} jobs; remove one first")
                self._table.drop(commit, failed[0])  # it will never run again by itself, so it makes room
            entry = Entry(job, holder=self._holder, requester=self._rights.requester_of(ctx))
            return await self.add_entry(commit, entry)

    async def run(self, job_id: str) -> None:
        self._rights.need_gateway()
        if self._is_unattended:
            raise ValueError(f"{_TOO_OFTEN}, unless a person asks for a run")
        await super().run(job_id)

    async def _candidates(self) -> Sequence[Entry]:
        return await self._table.entries(None if self._ctx.is_owner else self._holder)

    def _can_access(self, entry: Entry) -> bool:
        if not super()._can_access(entry):
            return False
        if self._holder is None:
            return True
        if entry.holder == self._holder:
            # A group must not learn of the jobs that one of its members made elsewhere.
            return self._is_direct() or self._delivers_here(entry.job)
        return self._ctx.is_owner and self._delivers_here(entry.job)

    def _shown(self, entry: Entry) -> Job:
        """What an owner is shown in a group, the group may read. So text that was written elsewhere is left out.

        That is the text of an operator's job, and of one made in another thread, which may be private.
        """
        if self._holder in (None, entry.holder) or self._is_direct():
            return entry.job
        here = self._ctx.address
        if entry.requester and entry.job.to and here and entry.job.to.thread_id == here.thread_id:
            return entry.job
        return entry.job.replace(prompt=None, message=None)

    def _is_direct(self) -> bool:
        return self._ctx.chat is not None and self._ctx.chat.kind == "direct"

    def _delivers_here(self, job: Job) -> bool:
        here = self._ctx.address
        if not (job.to and here and job.to.account_id == here.account_id):
            return False
        current = self._accounts_by_id[here.account_id].current_address  # a group's id may have changed
        return current(job.to).chat_id == current(here).chat_id

    def _with_changes(self, entry: Entry, changes: dict[str, Any]) -> Entry:
        revised = super()._with_changes(entry, changes)
        if self._holder is None:
            return revised
        if revised.requester is None:
            # No person's limits bind an operator's job, so nothing said in a chat may give it new orders.
            if not changes.keys() <= {"name", "schedule", "enabled"}:
                raise ValueError("from a chat, only the name, schedule and `enabled` of an operator's job can change")
            if revised.job.schedule != entry.job.schedule:
                self._check_chat_limits(revised.job, self._ctx.agent_id)
            return revised
        self._check_chat_limits(revised.job, changes.get("agent_id", self._ctx.agent_id))
        if "prompt" in changes:
            # The job keeps only the tools that its editor has. Otherwise a run with few could instruct one with more.
            editor = self._rights.requester_of(self._ctx)
            narrowed = revised.requester.replace(
                tools=tuple(name for name in editor.tools if name in revised.requester.tools),
                heard_others=editor.heard_others or revised.requester.heard_others,
            )
            revised = revised.replace(requester=narrowed)
        return revised

    def _first_due(self, job: Job) -> int | None:
        due = super()._first_due(job)
        if due and self._is_unattended:
            return max(due, now_ms() + MIN_INTERVAL_SECONDS * 1000)
        return due

    def _check_chat_limits(self, job: Job, agent_id: str | None) -> None:
        if agent_id != self._ctx.agent_id:
            raise ValueError("a job that is made in a chat runs that chat's agent")
        if (job.schedule.every_seconds or MIN_INTERVAL_SECONDS) < MIN_INTERVAL_SECONDS:
            raise ValueError(_TOO_OFTEN)

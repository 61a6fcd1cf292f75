"""`ctx.cron`. Where a person stands behind the context, it has that person's rights and no more."""

import hashlib
from typing import TYPE_CHECKING, Any

from chatspan.core.scope import Scope
from chatspan.sdk import Context, Job, hooks

from .jobs import Entry, Jobs
from .runs import need_gateway, requester_of
from .times import now_ms

if TYPE_CHECKING:
    from chatspan.core.runtime import Runtime

MIN_INTERVAL_SECONDS = 60
_TOO_OFTEN = f"a job that is made in a chat runs at most every {MIN_INTERVAL_SECONDS} seconds"


class OwnJobs(Jobs):
    def __init__(self, runtime: "Runtime", ctx: Context) -> None:
        setup, person = runtime.setup, ctx.on_behalf_of
        tells = hooks.cron_changed in setup.registry.handlers
        super().__init__(runtime.store, setup.channels, setup.agents, tells)
        self._runtime, self._ctx = runtime, ctx
        self._holder = f"sender/{ctx.account_id}:{person.id}" if person else None
        self._is_unattended = bool(person and ctx.requester)
        """No message started this run. Such runs could set off one another without a pause."""

    async def add(self, job: Job) -> Job:
        ctx, limit = self._ctx, self._runtime.setup.config.cron.jobs_per_sender
        if not isinstance(job, Job):
            raise ValueError(f"cron.add takes a Job, not {type(job).__name__}")
        if (once := Scope.of(ctx).once_key(ctx, "job")) and not job.id:
            job = job.replace(id=hashlib.sha256(once.encode()).hexdigest()[:12])
            if earlier := await self.find(job.id):
                return earlier.job
        if self._holder is None:
            return await super().add(job)
        job = self._valid(job.replace(to=job.to or ctx.address, agent_id=job.agent_id or ctx.agent_id))
        self._confine(job, job.agent_id)
        if job.to is None or job.to != ctx.address:
            raise ValueError("a job that is made in a chat delivers only there")
        async with self._runtime.schedule.one_at_a_time(self._holder):
            held, commit = await self.entries(self._holder), self.store.commit()
            if len(held) >= limit:
                failed = [each for each in held if each.job.enabled and not each.due and each.job.state.last_error]
                if not failed:
                    raise ValueError(f"one person may have {limit} jobs; remove one first")
                self.drop(commit, failed[0])  # it will never run again by itself, so it gives way
            return await self.add_entry(commit, Entry(job, holder=self._holder, requester=requester_of(ctx)))

    async def run(self, job_id: str) -> None:
        need_gateway(self._runtime)
        if self._is_unattended:
            raise ValueError(f"{_TOO_OFTEN}, unless a person asks for a run")
        await super().run(job_id)

    def _reaches(self, entry: Entry) -> bool:
        """A group must not learn of the jobs that one of its members made elsewhere."""
        ctx = self._ctx
        if self._holder is None:
            return super()._reaches(entry)
        if entry.holder != self._holder or not (entry.job.to and ctx.address):
            return False
        current = self._runtime.accounts[ctx.address.account_id].current_address
        is_direct = ctx.chat is not None and ctx.chat.kind == "direct"
        return is_direct or current(entry.job.to).chat_id == current(ctx.address).chat_id

    def _revised(self, entry: Entry, changes: dict[str, Any]) -> Entry:
        entry = super()._revised(entry, changes)
        if self._holder and entry.requester:
            self._confine(entry.job, changes.get("agent_id", self._ctx.agent_id))
            if "prompt" in changes:  # or a run with few tools could write orders for one with more
                tools = tuple(name for name in requester_of(self._ctx).tools if name in entry.requester.tools)
                entry = entry.replace(requester=entry.requester.replace(tools=tools))
        return entry

    def _first_due(self, job: Job) -> int | None:
        due = super()._first_due(job)
        return max(due, now_ms() + MIN_INTERVAL_SECONDS * 1000) if due and self._is_unattended else due

    def _confine(self, job: Job, agent_id: str | None) -> None:
        if agent_id != self._ctx.agent_id:
            raise ValueError("a job that is made in a chat runs that chat's agent")
        if (job.schedule.every_seconds or MIN_INTERVAL_SECONDS) < MIN_INTERVAL_SECONDS:
            raise ValueError(_TOO_OFTEN)

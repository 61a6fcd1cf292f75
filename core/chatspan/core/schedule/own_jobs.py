"""`ctx.cron`. Where a person stands behind the context, it has that person's rights and no more."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from chatspan.sdk import Context, Job

from ..scope import Scope
from .jobs import Entry, jobs_of, unknown_job
from .runs import need_gateway, requester_of

if TYPE_CHECKING:
    from ..runtime import Runtime

MIN_INTERVAL_SECONDS = 60


class OwnJobs:
    def __init__(self, runtime: "Runtime", ctx: Context) -> None:
        self._runtime, self._ctx, self._jobs = runtime, ctx, jobs_of(runtime)
        person = ctx.on_behalf_of
        self._holder = f"sender/{ctx.account_id}:{person.id}" if person else None

    async def list(self) -> Sequence[Job]:
        return [entry.job for entry in await self._jobs.entries(self._holder) if self._reaches(entry)]

    async def add(self, job: Job) -> Job:
        ctx, jobs = self._ctx, self._jobs
        if not isinstance(job, Job):
            raise ValueError(f"cron.add takes a Job, not {type(job).__name__}")
        if (once := Scope.of(ctx).once_key(ctx, "job")) and not job.id:
            job = job.replace(id=hashlib.sha256(once.encode()).hexdigest()[:12])
            if earlier := await jobs.find(job.id):
                return earlier.job
        if self._holder is None:
            return await jobs.add(job)
        job = self._confined(job.replace(to=job.to or ctx.address, agent_id=job.agent_id or ctx.agent_id))
        if job.to is None or job.to != ctx.address:
            raise ValueError("a job that is made in a chat delivers only there")
        entry, limit = (
            Entry(job, holder=self._holder, requester=requester_of(ctx)),
            self._runtime.setup.config.cron.jobs_per_sender,
        )
        async with self._runtime.schedule.one_at_a_time(self._holder):
            if len(await jobs.entries(self._holder)) >= limit:
                raise ValueError(f"one person may have {limit} jobs; remove one first")
            return await jobs.add_entry(entry)

    async def update(self, job_id: str, **changes: Any) -> Job:
        entry = await self._entry(job_id)
        if self._holder and entry.requester:
            self._confined(
                entry.job.replace(
                    agent_id=changes.get("agent_id", self._ctx.agent_id),
                    schedule=changes.get("schedule", entry.job.schedule),
                )
            )
            if "prompt" in changes:  # or a run with few tools could write orders for one with more
                tools = tuple(name for name in requester_of(self._ctx).tools if name in entry.requester.tools)
                entry = entry.replace(requester=entry.requester.replace(tools=tools))
        return await self._jobs.update_entry(entry, changes)

    async def remove(self, job_id: str) -> None:
        await self._jobs.remove((await self._entry(job_id)).job.id)

    async def run(self, job_id: str) -> None:
        need_gateway(self._runtime)
        await self._jobs.run((await self._entry(job_id)).job.id)

    async def _entry(self, job_id: str) -> Entry:
        entry = await self._jobs.entry(job_id)
        if not self._reaches(entry):
            raise unknown_job(job_id)
        return entry

    def _reaches(self, entry: Entry) -> bool:
        """A group must not learn of the jobs that one of its members made elsewhere."""
        ctx = self._ctx
        if entry.kind != "cron" or self._holder is None:
            return entry.kind == "cron"
        if entry.holder != self._holder or not (entry.job.to and ctx.address):
            return False
        current = self._runtime.accounts[ctx.address.account_id].current_address
        is_direct = ctx.chat is not None and ctx.chat.kind == "direct"
        return is_direct or current(entry.job.to).chat_id == current(ctx.address).chat_id

    def _confined(self, job: Job) -> Job:
        if job.agent_id != self._ctx.agent_id:
            raise ValueError("a job that is made in a chat runs that chat's agent")
        seconds = getattr(job.schedule, "every_seconds", None)
        if isinstance(seconds, int | float) and seconds < MIN_INTERVAL_SECONDS:
            raise ValueError(
                f"a job that is made in a chat runs at most every {MIN_INTERVAL_SECONDS} seconds"
            )
        return job

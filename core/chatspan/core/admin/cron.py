"""Scheduled jobs, with the flat parameters of a form."""

from typing import TYPE_CHECKING, Any

from chatspan.sdk import Address, Job, Schedule

from ..schedule.jobs import Jobs, edits
from . import Done

if TYPE_CHECKING:
    from ..runtime import Runtime


async def listing(runtime: "Runtime") -> list[Job]:
    return list(await _jobs(runtime).list())


async def save(
    runtime: "Runtime",
    is_new: bool,
    id: str = "",
    name: str | None = None,
    cron: str | None = None,
    every_seconds: float | None = None,
    at: str | None = None,
    timezone: str | None = None,
    prompt: str | None = None,
    message: str | None = None,
    to: str | None = None,
    thread: str | None = None,
    agent_id: str | None = None,
    enabled: bool | None = None,
) -> Job:
    """Add a job, or change what is given and keep the rest. `to` is "account:chat"."""
    account, _, chat = (to or "").strip().partition(":")
    if (to or thread) and not (account and chat):
        raise ValueError('to: write the account and the chat\'s id, as "account:chat".')
    address = Address(account, chat, thread) if to else None
    jobs, zone = _jobs(runtime), timezone or runtime.setup.config.cron.timezone
    schedule = Schedule(cron=cron, every_seconds=every_seconds, at=at, timezone=zone)
    fields: dict[str, Any] = {"name": name, "prompt": prompt, "message": message, "to": address}
    fields |= {"agent_id": agent_id, "enabled": enabled}
    if is_new:
        return await jobs.add(Job(id=id, **edits(schedule, schedule, timezone, **fields)))
    return await jobs.update(id, **edits((await jobs.get(id)).schedule, schedule, timezone, **fields))


async def run(runtime: "Runtime", id: str) -> Done:
    await _jobs(runtime).run(id)
    return Done(f"Queued a run of job {id}.")


async def remove(runtime: "Runtime", id: str) -> Done:
    await _jobs(runtime).remove(id)
    return Done(f"Removed job {id}.")


def _jobs(runtime: "Runtime") -> Jobs:
    return Jobs(runtime.store, runtime.accounts, runtime.setup.agents)

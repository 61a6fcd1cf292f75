"""Scheduled jobs, with the flat parameters of a form."""

from typing import TYPE_CHECKING

from chatspan.core.schedule.jobs import Jobs, from_form, jobs_of
from chatspan.core.store import Store
from chatspan.sdk import Job, Schedule

from . import Done

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime


async def listing(store: Store) -> list[Job]:
    return list(await Jobs(store).list())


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
    jobs, form = jobs_of(runtime), {"name": name, "prompt": prompt, "message": message, "agent_id": agent_id}
    form |= {"cron": cron, "at": at, "timezone": timezone, "to": to or None, "thread": thread}
    blank = Job(schedule=Schedule(timezone=runtime.setup.config.cron.timezone))
    old = blank if is_new else (await jobs.entry(id)).job
    fields = from_form(old, every_seconds=every_seconds, enabled=enabled, **form)
    return await (jobs.add(Job(id=id, **fields)) if is_new else jobs.update(id, **fields))


async def run(store: Store, id: str) -> Done:
    await Jobs(store).run(id)
    return Done(f"Queued a run of job {id}.")


async def remove(store: Store, id: str) -> Done:
    await Jobs(store).remove(id)
    return Done(f"Removed job {id}.")

"""Scheduled jobs, with the flat parameters of a form."""

from collections.abc import Callable

from chatspan.core.base.current import Current
from chatspan.core.config import Config
from chatspan.core.schedule.jobs import Jobs, from_form
from chatspan.core.store import Store
from chatspan.sdk import Job, Schedule

from . import Done


async def listing(store: Store) -> list[Job]:
    return list(await Jobs(store).list())


async def save(
    current_jobs: Callable[[], Jobs],
    config: Current[Config],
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
    jobs = current_jobs()
    blank = Job(schedule=Schedule(timezone=config.value.cron.timezone))
    fields = from_form(
        blank if is_new else (await jobs.entry(id)).job,
        name=name,
        cron=cron,
        every_seconds=every_seconds,
        at=at,
        timezone=timezone,
        prompt=prompt,
        message=message,
        to=to or None,
        thread=thread,
        agent_id=agent_id,
        enabled=enabled,
    )
    if is_new:
        return await jobs.add(Job(id=id, **fields))
    return await jobs.update(id, **fields)


async def run(store: Store, id: str) -> Done:
    await Jobs(store).run(id)
    return Done(f"Queued a run of job {id}.")


async def remove(store: Store, id: str) -> Done:
    await Jobs(store).remove(id)
    return Done(f"Removed job {id}.")

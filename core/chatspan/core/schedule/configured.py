"""The jobs and heartbeats that the settings define. They are copied into the table, where the timer finds them."""

import logging
from collections.abc import Iterator

from chatspan.core.config import Config
from chatspan.core.store import Store
from chatspan.sdk import Job, Schedule

from .entry import SETTINGS, Entry, Unreadable
from .job_table import JobTable
from .times import now_ms

log = logging.getLogger("chatspan")


async def sync(store: Store, table: JobTable, config: Config) -> None:
    """Add, change and remove the rows that the settings define. An unchanged schedule keeps its due time."""
    commit = store.commit()
    stored = {entry.job.id: entry for entry in await table.entries(SETTINGS)}
    for entry in _entries_in(config):
        job = entry.job
        old = stored.pop(job.id, None)
        if isinstance(old, Unreadable):
            old = None
        if old and old.spec == entry.spec:
            continue
        if old:
            entry = entry.changed(state=old.job.state)
        if not old or (old.job.schedule, old.job.enabled) != (job.schedule, job.enabled):
            entry = entry.due_at(job.schedule.next_due(now_ms()) if job.enabled else None)
            if job.enabled and not entry.due:
                log.warning("cron.jobs.%s: its time has passed, so it will not run.", job.id)
        table.put(commit, entry, "updated" if old else "added")
    for entry in stored.values():
        table.drop(commit, entry)
    await commit.apply()


def _entries_in(config: Config) -> Iterator[Entry]:
    for id, each in config.cron.jobs.items():
        yield Entry(each.job(id, config.cron.timezone), holder=SETTINGS, as_owner=each.as_owner)
    for agent_id, heartbeat in config.heartbeat.items():
        schedule = Schedule(every_seconds=heartbeat.every_minutes * 60)
        job = Job(id=f"heartbeat:{agent_id}", schedule=schedule, prompt=heartbeat.prompt, agent_id=agent_id)
        yield Entry(job, "heartbeat", SETTINGS)

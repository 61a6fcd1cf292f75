"""One timer for all jobs. They stay in the store, and only those that are due are read."""

import asyncio
import logging
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from chatspan.core.caches import expiring
from chatspan.core.inbound.work import Work, add_task
from chatspan.core.outbound.parcel import Parcel
from chatspan.core.store import Commit
from chatspan.core.telemetry.trace import Trace
from chatspan.sdk import InboundEvent, Job, Schedule

from . import reports
from .jobs import IS_IDLE, SELECT, SETTINGS, Entry, jobs_of, member_key
from .times import next_due, now_ms

if TYPE_CHECKING:
    from chatspan.core.runtime import Runtime

log = logging.getLogger("chatspan")

LONGEST_SLEEP_SECONDS = 60
"""Timers stand still while a machine sleeps, and another node may have died with a job half done."""
AT_ONCE = 200

# A job never overlaps itself: while its last run is unfinished, it stays due.
_DUE = f"{SELECT} WHERE due <= ? AND {IS_IDLE} ORDER BY due LIMIT {AT_ONCE}"
_NEXT = "SELECT MIN(due) FROM jobs WHERE due > ?"
_ADVANCE = "UPDATE jobs SET due = ?, run_id = ? WHERE id = ? AND due = ?"
_NOTE_ROLES = "UPDATE jobs SET roles = ? WHERE maker = ?"


class Clock:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._timer: asyncio.TimerHandle | None = None
        self._looking = False
        self._stale = False
        """Something may have changed since the running look read the store."""
        self._sweep_at = 0
        self._roles_noted = expiring(10_000, LONGEST_SLEEP_SECONDS)
        runtime.on_seen.append(self._seen)
        runtime.on_finished.append(self._finished)
        runtime.on_delivered.append(self._delivered)

    async def open(self) -> None:
        await self.follow_settings()
        if not self._runtime.store.shared:
            await self._runtime.schedule.commands.give_up_all()

    def look(self) -> None:
        """Start what is due, and set the timer for what comes next."""
        self._stale = True
        if not (self._looking or self._runtime.closing):
            self._looking = True
            self._runtime.background.spawn(self._look())

    async def follow_settings(self) -> None:
        jobs, commit = jobs_of(self._runtime), self._runtime.store.commit()
        stored = {entry.job.id: entry for entry in await jobs.entries(SETTINGS)}
        for entry in self._defined():
            old, job = stored.pop(entry.job.id, None), entry.job
            if old and old.spec == entry.spec:
                continue
            entry = entry.changed(state=old.job.state) if old else entry
            if not old or (old.job.schedule, old.job.enabled) != (job.schedule, job.enabled):
                entry = entry.due_at(next_due(job.schedule, now_ms()) if job.enabled else None)
                if job.enabled and not entry.due:
                    log.warning("cron.jobs.%s: its time has passed, so it will not run.", job.id)
            jobs.put(commit, entry, "updated" if old else "added")
        for entry in stored.values():
            jobs.drop(commit, entry)
        await commit.apply()

    def _defined(self) -> Iterator[Entry]:
        config = self._runtime.setup.config
        for id, each in config.cron.jobs.items():
            yield Entry(each.job(id, config.cron.timezone), holder=SETTINGS, as_owner=each.as_owner)
        for agent_id, beat in config.heartbeat.items():
            schedule = Schedule(every_seconds=beat.every_minutes * 60)
            job = Job(id=f"heartbeat:{agent_id}", schedule=schedule, prompt=beat.prompt, agent_id=agent_id)
            yield Entry(job, "heartbeat", SETTINGS)

    async def _look(self) -> None:
        runtime, wait = self._runtime, float(LONGEST_SLEEP_SECONDS)
        try:
            while self._stale and not runtime.closing:
                await runtime.until(lambda: runtime.has_room() or runtime.closing)
                self._stale, now = False, now_ms()
                self._roles_noted.clear()  # there may be a new job
                await self._start_due(now)
                await runtime.schedule.commands.cancel_ended()
                if now >= self._sweep_at:
                    self._sweep_at = now + LONGEST_SLEEP_SECONDS * 1000
                    await reports.close(runtime)  # those that a stop or a crash left behind
                ((due,),) = await runtime.store.query(_NEXT, now)
                until_due = (due - now_ms() + 1) / 1000 if due else math.inf
                wait = min(until_due, LONGEST_SLEEP_SECONDS)
        finally:
            self._looking = False
            if self._timer:
                self._timer.cancel()
            self._timer = None if runtime.closing else runtime.store.loop.call_later(wait, self.look)

    async def _start_due(self, now: int) -> None:
        store = self._runtime.store
        commit, rows = store.commit(), await store.query(_DUE, now)
        for row in rows:
            self._start(commit, Entry.read(row), now)
        if rows:
            await commit.apply()
        self._stale |= len(rows) == AT_ONCE

    def _start(self, commit: Commit, entry: Entry, now: int) -> None:
        """Every node may do this for the same due time: `once` and the condition let one of them count."""
        runtime, id, due = self._runtime, entry.job.id, entry.due
        if entry.kind == "exec-event":
            runtime.schedule.commands.report(commit, entry)
            return
        try:
            following = next_due(entry.job.schedule, now, due)  # from now, so that missed runs count as one
        except ValueError as error:
            log.error("Job %s will not run again: %s", id, error)
            following = None
        once = f"{id}/{entry.revision}/{due}"
        run_id = add_task(runtime.store, commit, entry.session_key, entry.task(), once)
        commit.add(_ADVANCE, following, run_id, id, due)
        jobs_of(runtime).tell(commit, entry.due_at(following), "scheduled", once=once)

    def _seen(self, account_id: str, event: InboundEvent, commit: Commit) -> None:
        """Note the sender's roles on their jobs. Only a message is sure to tell them."""
        if event.kind == "message":
            key, roles = member_key(account_id, event.chat, event.sender), event.sender.roles
            if self._roles_noted.get(key) != roles:
                self._roles_noted[key] = roles
                commit.add(_NOTE_ROLES, msgspec.json.encode(roles), key)

    def _finished(self, work: Work, outcome: str) -> None:
        if work.session_key.startswith(("@cron:", "@heartbeat:")):
            self.look()

    def _delivered(self, id: int, parcel: Parcel, trace: Trace, error: str | None) -> None:
        if parcel.ctx.trigger == "cron" and (run_id := int(parcel.ctx.run_id or 0)):
            self._runtime.in_background(reports.close(self._runtime, run_id, run_id))

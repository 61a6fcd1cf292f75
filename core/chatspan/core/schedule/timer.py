"""One timer for all jobs. They stay in the store, and only those that are due are read.

The system's clock can be wrong for a moment, here or in a command that writes a job. So a job starts only once it
is due by the earliest that it can be now, and a due time that a wrong clock has written is worked out again.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from chatspan.core.base import clock
from chatspan.core.base.caches import expiring
from chatspan.core.base.trace import Trace
from chatspan.core.config.times import next_due, now_ms
from chatspan.core.inbound.item import InboxItem, add_task
from chatspan.core.outbound.item import OutboxItem
from chatspan.core.store import Commit
from chatspan.sdk import InboundEvent, Job, Schedule

from . import reports
from .entry import SELECT, SETTINGS, Entry, Unreadable
from .jobs import IS_IDLE, LATE_MS, jobs_of, member_key

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

log = logging.getLogger("chatspan")

LONGEST_SLEEP_SECONDS = 60
"""Timers stand still while a machine sleeps, and another node may have died with a job half done."""
BATCH_SIZE = 200
CLOCKS_DIFFER_MS = 600_000
"""Two machines' clocks may be this far apart before one of them counts as wrong."""
UNREADABLE_RETRY_MS = 3_600_000

# A job never overlaps itself: while its last run is unfinished, it stays due.
_DUE = f"{SELECT} WHERE due <= ? AND {IS_IDLE} ORDER BY due LIMIT {BATCH_SIZE}"
_NEXT = "SELECT MIN(due) FROM jobs WHERE due > ?"
_STILL_DUE = "SELECT id FROM jobs WHERE due <= ?"
_SCHEDULED_AHEAD = f"{SELECT} WHERE scheduled_at > ? LIMIT {BATCH_SIZE}"
# Each of these has a condition, so that it does nothing if another node or an edit came first.
_ADVANCE = "UPDATE jobs SET due = ?, scheduled_at = ?, run_id = ? WHERE id = ? AND due = ?"
_MOVE = "UPDATE jobs SET due = ?, scheduled_at = ? WHERE id = ? AND due = ?"
_PULL_BACK = "UPDATE jobs SET due = ?, scheduled_at = ? WHERE id = ? AND scheduled_at > ?"
_STORE_ROLES = "UPDATE jobs SET roles = ? WHERE maker = ?"


class Timer:
    def __init__(self, runtime: "Runtime", started_until: int) -> None:
        self._runtime = runtime
        self._next_poll: asyncio.TimerHandle | None = None
        self._polling = False
        self._poll_again = False
        """Something may have changed since the running poll read the store."""
        self._sweep_at = 0.0
        self._started_until = started_until
        self._busy_jobs: set[str] = set()
        """All that was due at `_started_until` has been started, but for these, whose last run was still going."""
        self._stored_roles = expiring(10_000, LONGEST_SLEEP_SECONDS)
        runtime.on_seen.append(self._on_event_seen)
        runtime.on_finished.append(self._on_run_finished)
        runtime.on_delivered.append(self._on_delivered)

    async def open(self) -> None:
        await self.sync_with_settings()
        if not self._runtime.store.shared:
            await self._runtime.schedule.commands.mark_all_lost()

    def poll(self) -> None:
        """Start what is due, and set the timer for what comes next."""
        # Only one poll runs at a time. If one is running, this makes it go round once more.
        self._poll_again = True
        if not (self._polling or self._runtime.closing):
            self._polling = True
            self._runtime.background.spawn(self._poll())

    async def sync_with_settings(self) -> None:
        """Add, change and remove the rows that the settings define. An unchanged schedule keeps its due time."""
        jobs = jobs_of(self._runtime)
        commit = self._runtime.store.commit()
        stored = {entry.job.id: entry for entry in await jobs.entries(SETTINGS)}
        for entry in self._entries_in_settings():
            job = entry.job
            old = stored.pop(job.id, None)
            if isinstance(old, Unreadable):
                old = None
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

    def _entries_in_settings(self) -> Iterator[Entry]:
        config = self._runtime.setup.config
        for id, each in config.cron.jobs.items():
            yield Entry(each.job(id, config.cron.timezone), holder=SETTINGS, as_owner=each.as_owner)
        for agent_id, beat in config.heartbeat.items():
            schedule = Schedule(every_seconds=beat.every_minutes * 60)
            job = Job(id=f"heartbeat:{agent_id}", schedule=schedule, prompt=beat.prompt, agent_id=agent_id)
            yield Entry(job, "heartbeat", SETTINGS)

    async def _poll(self) -> None:
        runtime = self._runtime
        wait = float(LONGEST_SLEEP_SECONDS)
        try:
            while self._poll_again and not runtime.closing:
                await runtime.until(lambda: runtime.has_room() or runtime.closing)
                self._poll_again = False
                self._stored_roles.clear()  # there may be a new job
                if clock.is_certain():
                    await self._pull_back(now_ms())
                now = _earliest_ms()
                await self._start_due(now)
                await runtime.schedule.commands.cancel_ended()
                if time.monotonic() >= self._sweep_at:
                    self._sweep_at = time.monotonic() + LONGEST_SLEEP_SECONDS
                    await reports.close(runtime)  # those that a stop or a crash left behind
                wait = await self._seconds_to_sleep(now)
        finally:
            self._polling = False
            if self._next_poll:
                self._next_poll.cancel()
            self._next_poll = None if runtime.closing else runtime.store.loop.call_later(wait, self.poll)

    async def _seconds_to_sleep(self, now: int) -> float:
        # While the clock is in doubt, `now` may be far too early. Look again as soon as it may have recovered.
        longest = LONGEST_SLEEP_SECONDS if clock.is_certain() else clock.SETTLE_SECONDS
        ((due,),) = await self._runtime.store.query(_NEXT, now)
        return float(min((due - _earliest_ms() + 1) / 1000, longest) if due else longest)

    async def _pull_back(self, now: int) -> None:
        """Work out again the due times that were written by a clock that was ahead."""
        store = self._runtime.store
        limit = now + CLOCKS_DIFFER_MS
        commit = store.commit()
        rows = await store.query(_SCHEDULED_AHEAD, limit)
        for entry in map(Entry.read, rows):
            due = entry.due
            if entry.kind != "exec-event" and not isinstance(entry, Unreadable):
                due = min(filter(None, (due, _following(entry.due_at(None), now))), default=None)
            commit.add(_PULL_BACK, due, now, entry.job.id, limit)
            if due != entry.due:
                self._emit_rescheduled(commit, entry, due)
        if rows:
            await commit.apply()
        self._poll_again |= len(rows) == BATCH_SIZE

    async def _start_due(self, now: int) -> None:
        store = self._runtime.store
        entries = [Entry.read(row) for row in await store.query(_DUE, now)]
        # Long overdue jobs mean that the gateway was down, or that it has started while the clock is ahead.
        overdue = any(entry.kind != "exec-event" and (entry.due or 0) < now - LATE_MS for entry in entries)
        if overdue and not await clock.has_passed((now - LATE_MS) / 1000):
            self._poll_again = True
            return
        if entries:
            commit = store.commit()
            for entry in entries:
                self._start(commit, entry, now)
            await commit.apply()
        if len(entries) == BATCH_SIZE:
            self._poll_again = True
        else:
            self._busy_jobs = {id for (id,) in await store.query(_STILL_DUE, now)}
            self._started_until = now

    def _start(self, commit: Commit, entry: Entry, now: int) -> None:
        """Every node may do this for the same due time: `once` and the condition let one of them count."""
        runtime = self._runtime
        id = entry.job.id
        if isinstance(entry, Unreadable):
            # It keeps a due time, so that it runs once a version that can read it is back.
            log.error("Job %s cannot run: %s", id, entry.job.state.last_error)
            commit.add(_MOVE, now + UNREADABLE_RETRY_MS, now, id, entry.due)
        elif entry.kind == "exec-event":
            runtime.schedule.commands.report(commit, entry)
        elif self._was_scheduled_behind(entry, now):
            due = _following(entry.due_at(None), now)
            commit.add(_MOVE, due, now, id, entry.due)
            self._emit_rescheduled(commit, entry, due)
        else:
            following = _following(entry, now)
            once = f"{id}/{entry.revision}/{entry.due}"
            run_id = add_task(runtime.store, commit, entry.session_key, entry.task(), once)
            commit.add(_ADVANCE, following, now if following else None, run_id, id, entry.due)
            jobs_of(runtime).emit(commit, entry.due_at(following), "scheduled", once=once)

    def _was_scheduled_behind(self, entry: Entry, now: int) -> bool:
        """It has turned up since the last poll, but was due long before it. Only a clock that is behind writes that."""
        if entry.job.schedule.at or entry.job.id in self._busy_jobs:
            return False
        return (entry.due or 0) < min(self._started_until, now) - CLOCKS_DIFFER_MS

    def _emit_rescheduled(self, commit: Commit, entry: Entry, due: int | None) -> None:
        log.warning("Job %s was scheduled by a clock that was wrong, and is scheduled again.", entry.job.id)
        once = f"moved/{entry.job.id}/{entry.revision}/{entry.due}"
        jobs_of(self._runtime).emit(commit, entry.due_at(due), "scheduled", once=once)

    def _on_event_seen(self, account_id: str, event: InboundEvent, commit: Commit) -> None:
        """Store the sender's roles with their jobs. Other kinds of event may come without roles."""
        if event.kind == "message":
            key = member_key(account_id, event.chat, event.sender)
            roles = event.sender.roles
            if self._stored_roles.get(key) != roles:
                self._stored_roles[key] = roles
                commit.add(_STORE_ROLES, msgspec.json.encode(roles), key)

    def _on_run_finished(self, work: InboxItem, outcome: str) -> None:
        """A job that came due again while it was running can start now."""
        if work.session_key.startswith(("@cron:", "@heartbeat:")):
            self.poll()

    def _on_delivered(self, id: int, parcel: OutboxItem, trace: Trace, error: str | None) -> None:
        if parcel.ctx.trigger == "cron" and (run_id := int(parcel.ctx.run_id or 0)):
            self._runtime.in_background(reports.close(self._runtime, run_id, run_id))


def _earliest_ms() -> int:
    return int(clock.earliest() * 1000)


def _following(entry: Entry, now: int) -> int | None:
    """Its next due time. That is counted from now, so that missed runs are made up as one."""
    if not entry.job.enabled:
        return None
    try:
        return next_due(entry.job.schedule, now, entry.due)
    except ValueError as error:
        log.error("Job %s will not run again: %s", entry.job.id, error)
        return None

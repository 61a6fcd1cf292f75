"""One timer for all jobs. They stay in the store, and only those that are due are read.

The system's clock can be wrong for a moment, here or in a command that writes a job. So a job starts only once it
is due by the earliest that it can be now, and a due time that a wrong clock has written is worked out again.
"""

import asyncio
import logging
import time

from chatspan.core.base import clock
from chatspan.core.base.outcomes import Outcome
from chatspan.core.base.progress import Progress, Shutdown
from chatspan.core.base.tasks import BackgroundTasks
from chatspan.core.inbound.backlog import Backlog
from chatspan.core.inbound.item import InboxItem
from chatspan.core.store import Commit, Store
from chatspan.core.store.inbox import add_task

from .background import Commands
from .entry import SELECT, Entry, Unreadable
from .job_table import IS_IDLE, JobTable
from .jobs import LATE_MS
from .reports import Reports
from .roles import MakerRoles
from .times import now_ms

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


class Timer:
    """Queues the runs of due jobs. Every node has one, and the store lets only one of them start each run."""

    def __init__(
        self,
        *,
        store: Store,
        table: JobTable,
        commands: Commands,
        reports: Reports,
        roles: MakerRoles,
        backlog: Backlog,
        progress: Progress,
        shutdown: Shutdown,
        background: BackgroundTasks,
    ) -> None:
        self._store = store
        self._table = table
        self._commands = commands
        self._reports = reports
        self._roles = roles
        self._backlog = backlog
        self._progress = progress
        self._shutdown = shutdown
        self._background = background
        self._next_poll: asyncio.TimerHandle | None = None
        self._polling = False
        self._poll_again = False
        """Something may have changed since the running poll read the store."""
        self._sweep_at = 0.0
        self._started_until = 0
        self._busy_jobs: set[str] = set()
        """All that was due at `_started_until` has been started, but for these, whose last run was still going."""

    def found_no_jobs(self) -> None:
        """The table is empty, which counts as a poll that has started all that was due."""
        self._started_until = _earliest_ms()

    def on_finished(self, item: InboxItem, outcome: Outcome) -> None:
        """A job that came due again while it was running can start now."""
        if item.session_key.startswith(("@cron:", "@heartbeat:")):
            self.poll()

    def poll(self) -> None:
        """Start what is due, and set the timer for what comes next."""
        # Only one poll runs at a time. If one is running, this makes it go round once more.
        self._poll_again = True
        if not (self._polling or self._shutdown.closing):
            self._polling = True
            self._background.spawn(self._poll())

    async def _poll(self) -> None:
        wait = float(LONGEST_SLEEP_SECONDS)
        try:
            while self._poll_again and not self._shutdown.closing:
                await self._progress.until(lambda: self._backlog.has_room() or self._shutdown.closing)
                self._poll_again = False
                self._roles.forget()  # there may be a new job
                if clock.is_certain():
                    await self._pull_back(now_ms())
                now = _earliest_ms()
                await self._start_due(now)
                await self._commands.cancel_ended()
                if time.monotonic() >= self._sweep_at:
                    self._sweep_at = time.monotonic() + LONGEST_SLEEP_SECONDS
                    await self._reports.close()  # those that a stop or a crash left behind
                wait = await self._seconds_to_sleep(now)
        finally:
            self._polling = False
            if self._next_poll:
                self._next_poll.cancel()
            if not self._shutdown.closing:
                self._next_poll = self._store.loop.call_later(wait, self.poll)

    async def _seconds_to_sleep(self, now: int) -> float:
        # While the clock is in doubt, `now` may be far too early. Look again as soon as it may have recovered.
        longest = LONGEST_SLEEP_SECONDS if clock.is_certain() else clock.SETTLE_SECONDS
        ((due,),) = await self._store.query(_NEXT, now)
        if not due:
            return longest
        return float(min((due - _earliest_ms() + 1) / 1000, longest))

    async def _pull_back(self, now: int) -> None:
        """Work out again the due times that were written by a clock that was ahead."""
        limit = now + CLOCKS_DIFFER_MS
        commit = self._store.commit()
        rows = await self._store.query(_SCHEDULED_AHEAD, limit)
        for entry in map(Entry.read, rows):
            due = entry.due
            if entry.kind != "exec-event" and not isinstance(entry, Unreadable):
                from_now = _following(entry.due_at(None), now)
                due = min((each for each in (due, from_now) if each), default=None)
            commit.add(_PULL_BACK, due, now, entry.job.id, limit)
            if due != entry.due:
                self._emit_rescheduled(commit, entry, due)
        if rows:
            await commit.apply()
        if len(rows) == BATCH_SIZE:
            self._poll_again = True

    async def _start_due(self, now: int) -> None:
        entries = [Entry.read(row) for row in await self._store.query(_DUE, now)]
        # Long overdue jobs mean that the gateway was down, or that it has started while the clock is ahead.
        overdue = any(entry.kind != "exec-event" and (entry.due or 0) < now - LATE_MS for entry in entries)
        if overdue and not await clock.has_passed((now - LATE_MS) / 1000):
            self._poll_again = True
            return
        if entries:
            commit = self._store.commit()
            for entry in entries:
                self._start(commit, entry, now)
            await commit.apply()
        if len(entries) == BATCH_SIZE:
            self._poll_again = True
        else:
            self._busy_jobs = {id for (id,) in await self._store.query(_STILL_DUE, now)}
            self._started_until = now

    def _start(self, commit: Commit, entry: Entry, now: int) -> None:
        """Every node may do this for the same due time: `once` and the condition let one of them count."""
        id = entry.job.id
        if isinstance(entry, Unreadable):
            # It keeps a due time, so that it runs once a version that can read it is back.
            log.error("Job %s cannot run: %s", id, entry.job.state.last_error)
            commit.add(_MOVE, now + UNREADABLE_RETRY_MS, now, id, entry.due)
        elif entry.kind == "exec-event":
            self._commands.report(commit, entry)
        elif self._was_scheduled_behind(entry, now):
            due = _following(entry.due_at(None), now)
            commit.add(_MOVE, due, now, id, entry.due)
            self._emit_rescheduled(commit, entry, due)
        else:
            following = _following(entry, now)
            once = f"{id}/{entry.revision}/{entry.due}"
            run_id = add_task(self._store, commit, entry.session_key, entry.task(), once)
            commit.add(_ADVANCE, following, now if following else None, run_id, id, entry.due)
            self._table.emit(commit, entry.due_at(following), "scheduled", once=once)

    def _was_scheduled_behind(self, entry: Entry, now: int) -> bool:
        """It has turned up since the last poll, but was due long before it. Only a clock that is behind writes that."""
        if entry.job.schedule.at or entry.job.id in self._busy_jobs:
            return False
        return (entry.due or 0) < min(self._started_until, now) - CLOCKS_DIFFER_MS

    def _emit_rescheduled(self, commit: Commit, entry: Entry, due: int | None) -> None:
        log.warning("Job %s was scheduled by a clock that was wrong, and is scheduled again.", entry.job.id)
        once = f"moved/{entry.job.id}/{entry.revision}/{entry.due}"
        self._table.emit(commit, entry.due_at(due), "scheduled", once=once)


def _earliest_ms() -> int:
    return int(clock.earliest() * 1000)


def _following(entry: Entry, now: int) -> int | None:
    """Its next due time. That is counted from now, so that missed runs are made up as one."""
    if not entry.job.enabled:
        return None
    try:
        return entry.job.schedule.next_due(now, entry.due)
    except ValueError as error:
        log.error("Job %s will not run again: %s", entry.job.id, error)
        return None

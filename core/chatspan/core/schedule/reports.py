"""The end of a job's run. Its report waits in the store until the delivery of what it sent has ended."""

import logging

import msgspec

from chatspan.core.base.checks import MALFORMED
from chatspan.core.base.tasks import BackgroundTasks
from chatspan.core.outbound.guards import Sent
from chatspan.core.outbound.outbox import Delivered
from chatspan.core.store import Commit, Store
from chatspan.core.store import outbox as outbox_table
from chatspan.sdk import DeliveryStatus, Record

from .entry import SETTINGS, Entry
from .job_table import Action, JobTable

log = logging.getLogger("chatspan")

DELETE = "DELETE FROM job_reports WHERE run_id = ?"
_ADD = "INSERT INTO job_reports (run_id, awaits, report) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_IS_WAITING = outbox_table.exists("job_reports.awaits", "outbox.state = 'open'")
_READY = f"SELECT run_id, report FROM job_reports WHERE run_id BETWEEN ? AND ? AND NOT {_IS_WAITING} ORDER BY run_id"
_USED_UP = "FROM jobs WHERE id = ? AND due IS NULL AND run_id = ?"


class Report(Record):
    entry: Entry
    """With the state that the run left."""
    delivery_ids: tuple[int, ...]
    withheld: bool
    """Something should have been sent, but a hook held it back or the run was lost."""


class Reports:
    """A report is stored with the commit that ends its run. Any node may close it, also after a restart."""

    def __init__(self, store: Store, table: JobTable, background: BackgroundTasks) -> None:
        self._store = store
        self._table = table
        self._background = background

    def add(self, commit: Commit, run_id: int, entry: Entry, sent: Sent | None = None, *, lost: bool = False) -> None:
        """`lost` says that the run never came to send what it should have."""
        ids = tuple(map(int, sent.delivery_ids)) if sent else ()
        if sent and sent.refused and not entry.job.state.last_error:
            entry = entry.changed(state=entry.job.state.replace(last_error=sent.refused[0][1]))
        withheld = lost or bool(sent and (sent.suppressed or not ids))
        # A chat's messages are sent in order, so once the last one has ended, all have.
        awaits = ids[-1] if ids else None
        commit.add(_ADD, run_id, awaits, msgspec.json.encode(Report(entry, ids, withheld)))
        commit.then(self._close_soon, run_id)

    def on_delivered(self, delivered: Delivered) -> None:
        ctx = delivered.item.ctx
        if ctx.trigger == "cron" and ctx.run_id:
            self._close_soon(int(ctx.run_id))

    async def close(self, first_run: int = 0, last_run: int = 2**63 - 1) -> None:
        """Record the end of each of these runs whose messages have been delivered, or have become dead letters."""
        for run_id, stored in await self._store.query(_READY, first_run, last_run):
            try:
                report = msgspec.json.decode(stored, type=Report)
            except MALFORMED as error:
                log.error("The report of run %s cannot be read, so its end is not recorded: %s", run_id, error)
                await self._store.write(DELETE, run_id)
            else:
                await self._record(run_id, report)

    def _close_soon(self, run_id: int) -> None:
        self._background.start(self.close(run_id, run_id))

    async def _record(self, run_id: int, report: Report) -> None:
        ran = report.entry.job
        status, delivery_error = await self._delivery_of(report)
        state = ran.state.replace(last_error=ran.state.last_error or delivery_error)

        # The job may have been edited or removed since the run began.
        current = await self._table.find(ran.id, report.entry.revision)
        entry = (current or report.entry).changed(state=state).due_at(current.due if current else None)
        commit = self._store.commit()
        commit.add(DELETE, run_id)
        if current:
            commit.add("UPDATE jobs SET last = ? WHERE id = ?", msgspec.json.encode(state), ran.id)
        actions: list[Action] = ["finished"]
        # A one-time job that went wrong is kept, so that it can be seen and run again.
        is_done = not entry.due and entry.job.enabled and entry.holder != SETTINGS and not state.last_error
        if is_done and await self._store.query(f"SELECT 1 {_USED_UP}", ran.id, run_id):
            commit.add(f"DELETE {_USED_UP}", ran.id, run_id)
            actions.append("removed")
        # The key holds the time, since a dead letter that is retried finishes a second time.
        self._table.emit(commit, entry, *actions, status=status, once=f"finished{run_id}/{state.last_run_at_ms}")
        await commit.apply()

    async def _delivery_of(self, report: Report) -> tuple[DeliveryStatus, str | None]:
        """What became of the run's messages, and the error of the first that failed."""
        failures = []
        for id in report.delivery_ids:
            if failure := await outbox_table.failure_of(self._store, id):
                failures.append(failure)
        if failures:
            first_error, _ = failures[0]
            may_have_arrived = any(doubt_since for _, doubt_since in failures)
            return "unknown" if may_have_arrived else "not-delivered", first_error
        if report.withheld:
            return "not-delivered", None
        return "delivered" if report.delivery_ids else "not-requested", None

"""The end of a job's run. Its report waits in the store until the delivery of what it sent has ended."""

import logging
from typing import TYPE_CHECKING

import msgspec

from chatspan.core.base.checks import MALFORMED
from chatspan.core.inbound.item import InboxItem
from chatspan.core.outbound.dispatch import Sent
from chatspan.core.store import Commit
from chatspan.sdk import DeliveryStatus, Record

from .entry import SETTINGS, Entry
from .jobs import Action, jobs_of

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

log = logging.getLogger("chatspan")

_ADD = "INSERT INTO job_reports (run_id, awaits, report) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_READY = """SELECT run_id, report FROM job_reports WHERE run_id BETWEEN ? AND ?
    AND NOT EXISTS (SELECT 1 FROM outbox WHERE outbox.id = job_reports.awaits AND outbox.state = 'open')
    ORDER BY run_id"""
_DELETE = "DELETE FROM job_reports WHERE run_id = ?"
_FAILED = "SELECT error, doubt_since FROM outbox WHERE id = ? AND state = 'dead'"
_USED_UP = "FROM jobs WHERE id = ? AND due IS NULL AND run_id = ?"


class Report(Record):
    entry: Entry
    """With the state that the run left."""
    delivery_ids: tuple[int, ...]
    withheld: bool
    """Something should have been sent, but a hook held it back or the run was lost."""


def add(work: InboxItem, commit: Commit, entry: Entry, sent: Sent | None = None, *, lost: bool = False) -> None:
    """`lost` says that the run never came to send what it should have."""
    runtime = work.scope.runtime
    ids = tuple(map(int, sent.delivery_ids)) if sent else ()
    if sent and sent.refused and not entry.job.state.last_error:
        entry = entry.changed(state=entry.job.state.replace(last_error=sent.refused[0][1]))
    report = Report(entry, ids, lost or bool(sent and (sent.suppressed or not ids)))
    # A chat's messages are sent in order, so once the last one has ended, all have.
    commit.add(_ADD, work.id, ids[-1] if ids else None, msgspec.json.encode(report))
    commit.then(lambda: runtime.in_background(close(runtime, work.id, work.id)))


async def close(runtime: "Runtime", first_run: int = 0, last_run: int = 2**63 - 1) -> None:
    """Record the end of each of these runs whose messages have been delivered, or have become dead letters."""
    for run_id, stored in await runtime.store.query(_READY, first_run, last_run):
        try:
            report = msgspec.json.decode(stored, type=Report)
        except MALFORMED as error:
            log.error("The report of run %s cannot be read, so its end is not recorded: %s", run_id, error)
            await runtime.store.write(_DELETE, run_id)
        else:
            await _close(runtime, run_id, report)


async def _close(runtime: "Runtime", run_id: int, report: Report) -> None:
    store = runtime.store
    jobs = jobs_of(runtime)
    ran = report.entry.job
    failures = [row for id in report.delivery_ids for row in await store.query(_FAILED, id)]
    status: DeliveryStatus = "delivered" if report.delivery_ids else "not-requested"
    if failures or report.withheld:
        status = "unknown" if any(doubt_since for _, doubt_since in failures) else "not-delivered"
    state = ran.state.replace(last_error=ran.state.last_error or next((error for error, _ in failures), None))

    # The job may have been edited or removed since the run began.
    current = await jobs.find(ran.id, report.entry.revision)
    commit = store.commit()
    entry = (current or report.entry).changed(state=state).due_at(current.due if current else None)
    commit.add(_DELETE, run_id)
    if current:
        commit.add("UPDATE jobs SET last = ? WHERE id = ?", msgspec.json.encode(state), ran.id)
    actions: list[Action] = ["finished"]
    # A one-time job that went wrong is kept, so that it can be seen and run again.
    is_done = not entry.due and entry.job.enabled and entry.holder != SETTINGS and not state.last_error
    if is_done and await store.query(f"SELECT 1 {_USED_UP}", ran.id, run_id):
        commit.add(f"DELETE {_USED_UP}", ran.id, run_id)
        actions.append("removed")
    # The key holds the time, since a dead letter that is retried finishes a second time.
    jobs.emit(commit, entry, *actions, status=status, once=f"finished{run_id}/{state.last_run_at_ms}")
    await commit.apply()

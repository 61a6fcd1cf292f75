"""The end of a job's run. Its report waits in the store until the outbox has the last word on what it sent."""

from typing import TYPE_CHECKING

import msgspec

from chatspan.sdk import DeliveryStatus, JobState, Record

from ..outbound.dispatch import Sent
from ..store import Commit
from .jobs import SETTINGS, Entry, jobs_of

if TYPE_CHECKING:
    from ..runtime import Runtime

_ADD = "INSERT INTO job_reports VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_READY = """SELECT run_id, report FROM job_reports
    WHERE NOT EXISTS (SELECT 1 FROM outbox WHERE outbox.id = job_reports.awaits AND outbox.state = 'open')"""
_FAILED = "SELECT error FROM outbox WHERE id = ? AND state = 'dead'"
_DELETE = "DELETE FROM job_reports WHERE run_id = ?"
_SAVE = "UPDATE jobs SET last = ? WHERE id = ?"
_SPENT = "FROM jobs WHERE id = ? AND due IS NULL AND run_id = ?"


class Report(Record):
    entry: Entry
    state: JobState
    delivery_ids: tuple[int, ...]
    withheld: bool


def add(
    runtime: "Runtime", commit: Commit, run_id: int, entry: Entry, state: JobState, sent: Sent | None
) -> None:
    ids = tuple(map(int, sent.delivery_ids)) if sent else ()
    if sent and sent.refused and not state.last_error:
        state = state.replace(last_error=sent.refused[0][1])
    report = Report(entry, state, ids, bool(sent and (sent.suppressed or not ids)))
    # A chat's messages end in order, so the last one speaks for all.
    commit.add(_ADD, run_id, ids[-1] if ids else None, msgspec.json.encode(report))
    commit.then(lambda: runtime.in_background(close(runtime, run_id)))


async def close(runtime: "Runtime", run_id: int) -> None:
    for row in await runtime.store.query(f"{_READY} AND run_id = ?", run_id):
        await _close(runtime, *row)


async def close_all(runtime: "Runtime") -> None:
    """Those that a stop or a crash left behind."""
    for row in await runtime.store.query(f"{_READY} ORDER BY run_id"):
        await _close(runtime, *row)


async def _close(runtime: "Runtime", run_id: int, stored: bytes) -> None:
    store, jobs, report = runtime.store, jobs_of(runtime), msgspec.json.decode(stored, type=Report)
    errors = [error for id in report.delivery_ids for (error,) in await store.query(_FAILED, id)]
    status: DeliveryStatus = "delivered" if report.delivery_ids else "not-requested"
    if errors or report.withheld:
        status = "unknown" if any("may have arrived" in error for error in errors) else "not-delivered"
    state = report.state.replace(last_error=report.state.last_error or next(iter(errors), None))

    current, commit = await jobs.find(report.entry.job.id), store.commit().add(_DELETE, run_id)
    due = current.job.state.next_run_at_ms if current else None
    entry = (current or report.entry).changed(state=state).due_at(due)
    commit.add(_SAVE, msgspec.json.encode(state), entry.job.id)
    # A one-time job that went wrong is kept, so that it can be seen and run again.
    may_go = due is None and entry.job.enabled and entry.holder != SETTINGS and not state.last_error
    if may_go and await store.query(f"SELECT 1 {_SPENT}", entry.job.id, run_id):
        commit.add(f"DELETE {_SPENT}", entry.job.id, run_id)
        jobs.tell(commit, entry, "finished", "removed", status=status, once=f"finished{run_id}")
    else:
        jobs.tell(commit, entry, "finished", status=status, once=f"finished{run_id}")
    await commit.apply()

"""The runs of jobs and heartbeats. Each has a session of its own, so none holds up or interrupts a chat."""

import logging
from typing import Literal

from chatspan.core.agent.run import Run
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.inbound.item import InboxItem
from chatspan.core.inbound.session import Session
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.outbound.guards import Sent
from chatspan.core.outbound.history_notes import HistoryNotes
from chatspan.core.store import Commit, Store
from chatspan.core.store.inbox import Task
from chatspan.core.store.journal import Journal
from chatspan.sdk import Address, Context, Dispatch, JobState, ReplyPayload

from .entry import SETTINGS, Entry
from .job_table import JobTable
from .reports import Reports
from .rights import NOT_CHECKED, OVER_ALLOWANCE, Rights, retry_at
from .runs import Runs, problem_of
from .silence import MAY_BE_SILENT, drop_silence
from .times import is_within, now_ms

log = logging.getLogger("chatspan")

REMEMBERED_TOKENS = 4000
"""A run sees this much of the runs before it, which keeps its cost level."""
_GONE = "the job was removed or disabled"
# It only ever brings the next run forward.
_RETRY = "UPDATE jobs SET due = ?, scheduled_at = ? WHERE id = ? AND run_id = ? AND (due IS NULL OR due > ?)"


class CronRuns:
    """Handles the tasks of the kinds "cron" and "heartbeat"."""

    def __init__(
        self,
        *,
        store: Store,
        table: JobTable,
        rights: Rights,
        runs: Runs,
        reports: Reports,
        dispatcher: Dispatcher,
        notes: HistoryNotes,
    ) -> None:
        self._store = store
        self._table = table
        self._rights = rights
        self._runs = runs
        self._reports = reports
        self._dispatcher = dispatcher
        self._notes = notes

    async def run_job(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        began = now_ms()
        entry = await self._runnable(task)
        if entry is None:
            return await self._runs.skip(item, journal, _GONE)
        job = entry.job
        facts = self._runs.facts("cron", job.to, job.agent_id, entry.requester)
        _set_context(item, task, facts.replace(job_id=job.id, is_owner=entry.as_owner))

        refusal = await self._rights.check(item, spends=bool(job.prompt))
        # The check may have waited for the platform, and an owner may have stopped the job meanwhile.
        current = await self._runnable(task) if entry.requester else entry
        if current is None:
            return await self._runs.skip(item, journal, _GONE)
        if refusal:
            return await self._refuse(item, journal, current, refusal)

        started = self._store.commit()
        self._table.emit(started, entry, "started", once=f"started{item.id}")
        await started.apply()
        if job.message and job.to:
            await self._send_message(item, _after_run(entry, began, "ok", None), job.to, job.message)
        else:
            await self._run_prompt(session, item, journal, entry, began)

    async def on_dead_letter(self, item: InboxItem, task: Task, commit: Commit, outcome: Outcome) -> None:
        """The job's task becomes a dead letter with this commit, which ends its run as a failure."""
        if entry := await self._table.find(task.data["job"], task.data["revision"]):
            failed = _after_run(entry, now_ms(), "error", str(outcome))
            self._reports.add(commit, item.id, failed, lost=bool(entry.job.to))

    async def run_heartbeat(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        agent_id = task.data["job"].removeprefix("heartbeat:")
        config = item.scope.registry.config
        heartbeat = config.heartbeat.get(agent_id)
        if not (heartbeat and is_within(heartbeat.active_hours, heartbeat.timezone or config.cron.timezone)):
            return await self._runs.skip(item, journal, "outside the active hours")
        to = heartbeat.to.address() if heartbeat.to else None
        facts = self._runs.facts("heartbeat", to, agent_id, None)
        _set_context(item, task, facts.replace(is_owner=heartbeat.as_owner))
        run = await self._answer(session, item, journal, f"{heartbeat.prompt}\n\n{MAY_BE_SILENT}")
        if problem_of(run) or run.reply is None:
            # A heartbeat that is silent or has failed sends nothing and leaves no history.
            run.reply = None
            run.added = []
        await self._runs.conclude(run)

    async def _runnable(self, task: Task) -> Entry | None:
        """The job is read when its turn comes, so that an edit made while it waited counts."""
        entry = await self._table.find(task.data["job"], task.data["revision"])
        return entry if entry and (entry.job.enabled or task.data["asked"]) else None

    async def _refuse(self, item: InboxItem, journal: Journal, entry: Entry, refusal: str) -> None:
        """Skip this run. By the cause, the job is tried again soon, waits for its next time, or is disabled."""
        commit = self._store.commit()
        job = entry.job
        now = now_ms()
        since = now
        log.warning("Job %s is skipped: %s.", job.id, refusal)
        if refusal == NOT_CHECKED:
            # Of several such tries in a row, the job's state keeps the time of the first.
            if job.state.last_error == refusal and job.state.last_run_at_ms:
                since = job.state.last_run_at_ms
            if job.enabled:
                due = retry_at(now, since)
                commit.add(_RETRY, due, now, job.id, item.id, due)
        elif refusal != OVER_ALLOWANCE and entry.holder != SETTINGS and job.enabled:
            self._table.edit(commit, entry.changed(enabled=False).due_at(None), moved=True)
        self._reports.add(commit, item.id, _after_run(entry, since, "skipped", refusal))
        await self._runs.skip(item, journal, refusal, commit)

    async def _send_message(self, item: InboxItem, entry: Entry, to: Address, text: str) -> None:
        commit = self._store.commit()
        message = Dispatch(to, (ReplyPayload(text),), "cron")
        sent = await self._dispatcher.dispatch(item.scope, item.ctx, message, commit, history_key=item.session_key)
        self._notes.note(commit, item.ctx, sent)
        self._reports.add(commit, item.id, entry, sent)
        outcome = Outcome(Code.SENT if sent.delivery_ids else Code.WITHHELD)
        await item.finish(commit, outcome).apply()

    async def _run_prompt(self, session: Session, item: InboxItem, journal: Journal, entry: Entry, began: int) -> None:
        job = entry.job
        run = await self._answer(session, item, journal, job.prompt or "")
        problem = problem_of(run)
        if problem and job.state.last_run_status == "error":
            run.reply = None  # the chat has been told once
        elif run.error:
            run.reply = ReplyPayload(f"The scheduled job {job.name or job.id} has failed.")
        ended = _after_run(entry, began, "error" if problem else "ok", problem)

        def report(commit: Commit, sent: Sent | None) -> None:
            self._reports.add(commit, item.id, ended, sent)

        await self._runs.conclude(run, report)

    async def _answer(self, session: Session, item: InboxItem, journal: Journal, prompt: str) -> Run:
        await session.history.load()
        session.history.trim(REMEMBERED_TOKENS)
        run = self._runs.begin(session, item, journal, "cron" if item.ctx.job_id else "heartbeat", prompt)
        await self._runs.answer(session, run)
        drop_silence(run)
        return run


def _after_run(entry: Entry, began: int, status: Literal["ok", "error", "skipped"], error: str | None) -> Entry:
    return entry.changed(state=JobState(last_run_at_ms=began, last_run_status=status, last_error=error))


def _set_context(item: InboxItem, task: Task, facts: Context) -> None:
    """A queued run holds only its job's id. Its chat, agent and rights are filled in here."""
    item.body = task.replace(ctx=facts)
    item.ctx = item.context(item.ctx.session_id)

"""The runs of jobs and heartbeats. Each has a session of its own, so none holds up or interrupts a chat."""

import logging
from typing import TYPE_CHECKING, Literal

from chatspan.core.agent.run import Run
from chatspan.core.config.times import is_within, now_ms
from chatspan.core.inbound.item import InboxItem, Task
from chatspan.core.outbound.dispatch import Sent, dispatch
from chatspan.core.store import Commit
from chatspan.core.store.journal import Journal
from chatspan.sdk import Address, Context, Dispatch, JobState, ReplyPayload

from . import reports, rights, runs
from .entry import SETTINGS, Entry
from .jobs import Jobs, jobs_of

if TYPE_CHECKING:
    from chatspan.core.inbound.session import Session

log = logging.getLogger("chatspan")

REMEMBERED_TOKENS = 4000
"""A run sees this much of the runs before it, which keeps its cost level."""
_GONE = "the job was removed or disabled"
# It only ever brings the next run forward.
_RETRY = "UPDATE jobs SET due = ?, scheduled_at = ? WHERE id = ? AND run_id = ? AND (due IS NULL OR due > ?)"


async def run_job(session: "Session", work: InboxItem, task: Task, journal: Journal) -> None:
    jobs = jobs_of(session.runtime)
    began = now_ms()
    entry = await _runnable(jobs, task)
    if entry is None:
        return await runs.skip(work, journal, _GONE)
    job = entry.job
    facts = runs.facts(session.runtime, "cron", job.to, job.agent_id, entry.requester)
    _set_context(work, task, facts.replace(job_id=job.id, is_owner=entry.as_owner))

    refusal = await rights.check(work, spends=bool(job.prompt))
    # The check may have waited for the platform, and an owner may have stopped the job meanwhile.
    current = await _runnable(jobs, task) if entry.requester else entry
    if current is None:
        return await runs.skip(work, journal, _GONE)
    if refusal:
        return await _refuse(work, journal, current, refusal)

    started = jobs.store.commit()
    jobs.emit(started, entry, "started", once=f"started{work.id}")
    await started.apply()
    if job.message and job.to:
        await _send_message(work, _after_run(entry, began, "ok", None), job.to, job.message)
    else:
        await _run_prompt(session, work, journal, entry, began)


async def _runnable(jobs: Jobs, task: Task) -> Entry | None:
    """The job is read when its turn comes, so that an edit made while it waited counts."""
    entry = await jobs.find(task.data["job"], task.data["revision"])
    return entry if entry and (entry.job.enabled or task.data["asked"]) else None


async def _refuse(work: InboxItem, journal: Journal, entry: Entry, refusal: str) -> None:
    """Skip this run. Depending on the cause, the job is tried again soon, waits for its next time, or is disabled."""
    jobs = jobs_of(work.scope.runtime)
    commit = jobs.store.commit()
    job = entry.job
    now = since = now_ms()
    log.warning("Job %s is skipped: %s.", job.id, refusal)
    if refusal == rights.NOT_CHECKED:
        # Of several such tries in a row, the job's state keeps the time of the first.
        if job.state.last_error == refusal and job.state.last_run_at_ms:
            since = job.state.last_run_at_ms
        if job.enabled:
            retry_at = rights.retry_at(now, since)
            commit.add(_RETRY, retry_at, now, job.id, work.id, retry_at)
    elif refusal != rights.OVER_ALLOWANCE and entry.holder != SETTINGS and job.enabled:
        jobs.edit(commit, entry.changed(enabled=False).due_at(None), moved=True)
    reports.add(work, commit, _after_run(entry, since, "skipped", refusal))
    await runs.skip(work, journal, refusal, commit)


async def _send_message(work: InboxItem, entry: Entry, to: Address, text: str) -> None:
    commit = work.scope.runtime.store.commit()
    message = Dispatch(to, (ReplyPayload(text),), "cron")
    sent = await dispatch(work.scope, work.ctx, message, commit, history_key=work.session_key)
    runs.note(work.ctx, commit, sent)
    reports.add(work, commit, entry, sent)
    await work.finish(commit, "sent" if sent.delivery_ids else "withheld").apply()


async def _run_prompt(session: "Session", work: InboxItem, journal: Journal, entry: Entry, began: int) -> None:
    job = entry.job
    run = await _answer(session, work, journal, job.prompt or "")
    problem = runs.problem_of(run)
    if problem and job.state.last_run_status == "error":
        run.reply = None  # the chat has been told once
    elif run.error:
        run.reply = ReplyPayload(f"The scheduled job {job.name or job.id} has failed.")

    def report(commit: Commit, sent: Sent | None) -> None:
        reports.add(work, commit, _after_run(entry, began, "error" if problem else "ok", problem), sent)

    await runs.conclude(run, report)


async def on_dead_letter(work: InboxItem, task: Task, commit: Commit, why: str) -> None:
    if entry := await jobs_of(work.scope.runtime).find(task.data["job"], task.data["revision"]):
        reports.add(work, commit, _after_run(entry, now_ms(), "error", why), lost=bool(entry.job.to))


async def run_heartbeat(session: "Session", work: InboxItem, task: Task, journal: Journal) -> None:
    agent_id = task.data["job"].partition(":")[2]
    config = work.scope.setup.config
    beat = config.heartbeat.get(agent_id)
    if not (beat and is_within(beat.active_hours, beat.timezone or config.cron.timezone)):
        return await runs.skip(work, journal, "outside the active hours")
    facts = runs.facts(session.runtime, "heartbeat", beat.to.address() if beat.to else None, agent_id, None)
    _set_context(work, task, facts.replace(is_owner=beat.as_owner))
    run = await _answer(session, work, journal, f"{beat.prompt}\n\n{runs.MAY_BE_SILENT}")
    if runs.problem_of(run) or run.reply is None:
        # A beat that is silent or has failed sends nothing and leaves no history.
        run.reply = None
        run.added = []
    await runs.conclude(run)


def _after_run(entry: Entry, began: int, status: Literal["ok", "error", "skipped"], error: str | None) -> Entry:
    return entry.changed(state=JobState(last_run_at_ms=began, last_run_status=status, last_error=error))


def _set_context(work: InboxItem, task: Task, facts: Context) -> None:
    """A queued run holds only its job's id. Its chat, agent and rights are filled in here."""
    work.body = task.replace(ctx=facts)
    work.ctx = work.context(work.ctx.session_id)


async def _answer(session: "Session", work: InboxItem, journal: Journal, prompt: str) -> Run:
    await session.history.load()
    session.history.trim(REMEMBERED_TOKENS)
    run = runs.begin(session, work, journal, "cron" if work.ctx.job_id else "heartbeat", prompt)
    await run.answer()
    runs.drop_silence(run)
    return run

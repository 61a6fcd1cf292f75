"""The runs of jobs and heartbeats. Each has a session of its own, so none holds up or interrupts a chat."""

import logging
from typing import TYPE_CHECKING, Literal

from chatspan.core.agent.journal import Journal
from chatspan.core.agent.run import Run
from chatspan.core.inbound.work import Task, Work
from chatspan.core.outbound.dispatch import Sent, dispatch
from chatspan.core.store import Commit
from chatspan.sdk import Context, Dispatch, JobState, ReplyPayload

from . import reports, runs
from .jobs import SETTINGS, Entry, jobs_of
from .times import is_within, now_ms

if TYPE_CHECKING:
    from chatspan.core.inbound.session import Session

log = logging.getLogger("chatspan")

REMEMBERED_TOKENS = 4000
"""A run sees this much of the runs before it, which keeps its cost level."""


async def run_job(session: "Session", work: Work, task: Task, journal: Journal) -> None:
    jobs, commit, began = jobs_of(session.runtime), session.runtime.store.commit(), now_ms()
    entry = await jobs.find(task.data["job"], task.data["revision"])
    if entry is None or not (entry.job.enabled or task.data["asked"]):
        return await runs.skip(work, journal, "the job was removed or disabled")
    job, problem = entry.job, None
    facts = runs.facts(session.runtime, "cron", job.to, job.agent_id, entry.requester)
    _adopt(work, task, facts.replace(job_id=job.id, is_owner=entry.as_owner))

    if refusal := await runs.admit(work, spends=bool(job.prompt)):
        log.warning("Job %s is skipped: %s.", job.id, refusal)
        if refusal != runs.OVER_ALLOWANCE and entry.holder != SETTINGS and job.enabled:
            jobs.edit(commit, entry.changed(enabled=False).due_at(None), moved=True)
        reports.add(work, commit, _after_run(entry, began, "skipped", refusal))
        return await runs.skip(work, journal, refusal, commit)
    started = jobs.store.commit()
    jobs.tell(started, entry, "started", once=f"started{work.id}")
    await started.apply()

    def report(commit: Commit, sent: Sent | None) -> None:
        reports.add(work, commit, _after_run(entry, began, "error" if problem else "ok", problem), sent)

    if job.message and job.to:
        message = Dispatch(job.to, (ReplyPayload(job.message),), "cron")
        sent = await dispatch(work.scope, work.ctx, message, commit)
        runs.note(work.ctx, commit, sent)
        report(commit, sent)
        await work.finish(commit, "sent" if sent.delivery_ids else "withheld").apply()
        return
    run = await _answer(session, work, journal, job.prompt or "")
    problem = runs.problem_of(run)
    if problem and job.state.last_run_status == "error":
        run.reply = None  # the chat has been told once
    elif run.error:
        run.reply = ReplyPayload(f"The scheduled job {job.name or job.id} has failed.")
    await runs.conclude(run, report)


async def bury(work: Work, task: Task, commit: Commit, why: str) -> None:
    if entry := await jobs_of(work.scope.runtime).find(task.data["job"], task.data["revision"]):
        reports.add(work, commit, _after_run(entry, now_ms(), "error", why), lost=bool(entry.job.to))


async def run_heartbeat(session: "Session", work: Work, task: Task, journal: Journal) -> None:
    agent_id, config = task.data["job"].partition(":")[2], work.scope.setup.config
    beat = config.heartbeat.get(agent_id)
    if not (beat and is_within(beat.active_hours, beat.timezone or config.cron.timezone)):
        return await runs.skip(work, journal, "outside the active hours")
    facts = runs.facts(session.runtime, "heartbeat", beat.to.address() if beat.to else None, agent_id, None)
    _adopt(work, task, facts.replace(is_owner=beat.as_owner))
    run = await _answer(session, work, journal, f"{beat.prompt}\n\n{runs.MAY_BE_SILENT}")
    if runs.problem_of(run) or run.reply is None:
        run.reply, run.added = None, []
    await runs.conclude(run)


def _after_run(entry: Entry, began: int, status: Literal["ok", "error", "skipped"], error: str | None) -> Entry:
    return entry.changed(state=JobState(last_run_at_ms=began, last_run_status=status, last_error=error))


def _adopt(work: Work, task: Task, facts: Context) -> None:
    """The job is read when its turn comes, so that an edit made meanwhile counts."""
    work.body = task.replace(ctx=facts)
    work.ctx = work.context(work.ctx.session_id)


async def _answer(session: "Session", work: Work, journal: Journal, prompt: str) -> Run:
    await session.history.load()
    session.history.trim(REMEMBERED_TOKENS)
    run = runs.begin(session, work, journal, "cron" if work.ctx.job_id else "heartbeat", prompt)
    await run.answer()
    runs.drop_silence(run)
    return run

"""The runs of jobs and heartbeats. Each has a session of its own, so none holds up or interrupts a chat."""

import logging
from typing import TYPE_CHECKING

import msgspec

from chatspan.sdk import Context, CronChanged, Dispatch, JobState, ReplyPayload, hooks

from ..agent.journal import Journal
from ..agent.run import Run
from ..inbound.work import Task, Work
from ..outbound.dispatch import Sent, dispatch
from ..store import Commit
from . import reports, runs
from .jobs import SETTINGS, jobs_of
from .times import is_within, now_ms

if TYPE_CHECKING:
    from ..inbound.session import Session

log = logging.getLogger("chatspan")

REMEMBERED_TOKENS = 4000
"""A run sees this much of the runs before it, which keeps its cost level."""


async def run_job(session: "Session", work: Work, task: Task, journal: Journal) -> None:
    runtime, jobs = session.runtime, jobs_of(session.runtime)
    entry = await jobs.find(task.data["job"])
    if entry is None or not (entry.job.enabled or task.data.get("asked")):
        await runs.skip(work, journal, "the job was removed or disabled")
        return
    job, began = entry.job, JobState(last_run_at_ms=now_ms())
    facts = runs.facts(runtime, "cron", job.to, job.agent_id, entry.requester)
    _adopt(work, facts.replace(job_id=job.id, is_owner=entry.as_owner))

    commit = runtime.store.commit()
    if refusal := await runs.admit(work, spends=bool(job.prompt)):
        log.warning("Job %s is skipped: %s.", job.id, refusal)
        if refusal != runs.OVER_ALLOWANCE and entry.holder != SETTINGS and job.enabled:
            await jobs.disable(entry)
        reports.add(
            runtime,
            commit,
            work.id,
            entry,
            began.replace(last_run_status="skipped", last_error=refusal),
            None,
        )
        await runs.skip(work, journal, refusal, commit)
        return
    jobs.tell(started := runtime.store.commit(), entry, "started", once=f"started{work.id}")
    await started.apply()
    problem = None

    def report(commit: Commit, sent: Sent | None) -> None:
        state = began.replace(last_run_status="error" if problem else "ok", last_error=problem)
        reports.add(runtime, commit, work.id, entry, state, sent)

    if job.message and job.to:
        sent = await dispatch(
            work.scope, work.ctx, Dispatch(job.to, (ReplyPayload(job.message),), "cron"), commit
        )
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


async def run_heartbeat(session: "Session", work: Work, task: Task, journal: Journal) -> None:
    agent_id = task.data["job"].partition(":")[2]
    config = work.scope.setup.config
    beat = config.heartbeat.get(agent_id)
    if not beat or (
        beat.active_hours and not is_within(beat.active_hours, beat.timezone or config.cron.timezone)
    ):
        await runs.skip(work, journal, "outside the active hours")
        return
    facts = runs.facts(session.runtime, "heartbeat", beat.to.address() if beat.to else None, agent_id, None)
    _adopt(work, facts.replace(is_owner=beat.as_owner))
    run = await _answer(session, work, journal, f"{beat.prompt}\n\n{runs.MAY_BE_SILENT}")
    if runs.problem_of(run):
        run.reply = None
    if run.reply is None:
        run.added.clear()
    await runs.conclude(run)


async def tell_plugins(session: "Session", work: Work, task: Task, journal: Journal) -> None:
    ctx = work.ctx.replace(session_key=None, session_id=None, run_id=None)
    for event in msgspec.convert(task.data["events"], list[CronChanged]):
        await work.scope.observe(hooks.cron_changed, event, ctx)
    await work.finish(session.runtime.store.commit(), task.kind).apply()


def _adopt(work: Work, facts: Context) -> None:
    """The job is read when its turn comes, so that an edit made meanwhile counts."""
    work.body = Task(facts.trigger or "", facts)
    work.ctx = work.context(work.ctx.session_id)


async def _answer(session: "Session", work: Work, journal: Journal, prompt: str) -> Run:
    await session.history.load()
    session.history.trim(REMEMBERED_TOKENS)
    run = runs.begin(session, work, journal, "cron" if work.ctx.job_id else "heartbeat", prompt)
    await run.answer()
    runs.drop_silence(run)
    return run

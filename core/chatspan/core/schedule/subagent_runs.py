"""A subagent's own run: its time limit, where its result goes, and the report of its end."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from chatspan.core.agent.run import Run
from chatspan.core.base.current import Current
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.inbound.item import InboxItem
from chatspan.core.inbound.session import Session
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.plugins.registry import Registry
from chatspan.core.plugins.runner import Refused
from chatspan.core.store import Commit, Store
from chatspan.core.store.inbox import Task, add_task
from chatspan.core.store.journal import Journal
from chatspan.sdk import Context, ReplyPayload, SubagentEnded, SubagentOutcome, SubagentSpawned, SubagentTarget, hooks

from . import subagents
from .rights import NOT_CHECKED, OVER_ALLOWANCE, Rights
from .runs import Runs, problem_of
from .times import now_ms

JUST_ASKED_MS = 60_000


class SubagentRuns:
    """Handles the tasks of the kind "subagent". `end_children` ends what a child has started in its turn."""

    def __init__(
        self,
        *,
        store: Store,
        plugins: Current[Registry],
        rights: Rights,
        runs: Runs,
        dispatcher: Dispatcher,
        end_children: Callable[[str, SubagentOutcome], Awaitable[int]],
    ) -> None:
        self._store = store
        self._plugins = plugins
        self._rights = rights
        self._runs = runs
        self._dispatcher = dispatcher
        self._end_children = end_children

    async def run(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        scope = item.scope
        bound = task.data["bound"]
        just_asked = abs(now_ms() - task.data.get("asked_at", 0)) < JUST_ASKED_MS
        refusal = await self._rights.check(item, just_asked=just_asked)
        run = self._runs.begin(session, item, journal, "subagent", task.text)
        run.model.choose(None, task.data["model"])
        model = run.model.name or None
        thread_id = item.ctx.thread_id if bound else None
        spawned = SubagentSpawned(session.key, model, model and run.model.provider, thread_id)
        await scope.observe(hooks.subagent_spawned, spawned, scope.part("spawned", item.ctx))

        if refusal or await subagents.ended_as(self._store, item.id):
            run.outcome = Outcome(Code.SKIPPED, detail=refusal or "ended before it began")
            run.error = refusal
        else:
            await self._answer_in_time(session, run)

        # If someone else has ended it, their reason counts, however the run itself came out.
        ended_as = await subagents.ended_as(self._store, item.id)
        outcome = ended_as or _outcome_of(run)
        error = problem_of(run) if outcome == "error" else None
        if outcome != "ok":
            await self._end_children(session.key, ended_as or "killed")
            may_tell = refusal in (None, OVER_ALLOWANCE, NOT_CHECKED)  # not someone who has lost access
            run.reply = _end_notice(outcome, bound) if may_tell else None
            run.origin = "notice"
        if run.reply and not bound:
            await _choose_target(run, SubagentTarget(session.key, task.data["parent"]))

        def report(commit: Commit, sent: object) -> None:
            reason = "its requester was stopped or ended" if ended_as else str(run.outcome)
            subagents.mark_ended(commit, item.id, outcome)
            self._report(commit, run.ctx, outcome, reason, error, has_notice=outcome != "ok" and bool(run.reply))

        await self._runs.conclude(run, report)

    async def on_dead_letter(self, item: InboxItem, task: Task, commit: Commit, outcome: Outcome) -> None:
        """The child's task becomes a dead letter with this commit, so the chat and plugins are told of its end."""
        ctx = item.context()
        notice = _end_notice("error", task.data["bound"])
        self._report(commit, ctx, "error", str(outcome), str(outcome), has_notice=bool(ctx.address))
        await self._end_children(item.session_key, "killed")
        if notice and ctx.address:
            await self._dispatcher.notify(ctx, notice, commit)

    async def _answer_in_time(self, session: Session, run: Run) -> None:
        seconds = run.scope.registry.config.subagents.timeout_seconds
        timer = asyncio.get_running_loop().call_later(seconds, run.stop, Outcome(Code.TIMEOUT))
        try:
            await self._runs.answer(session, run)
        finally:
            timer.cancel()

    def _report(
        self,
        commit: Commit,
        ctx: Context,
        outcome: SubagentOutcome,
        reason: str,
        error: str | None,
        *,
        has_notice: bool,
    ) -> None:
        """Have `subagent_ended` fire after this commit."""
        if hooks.subagent_ended in self._plugins.value.handlers:
            key = ctx.session_key or ""
            ended = SubagentEnded(key, reason, outcome, time.time(), error=error, send_farewell=has_notice)
            add_task(self._store, commit, key, Task("subagent_ended", ctx, data={"events": [ended]}))


def _outcome_of(run: Run) -> SubagentOutcome:
    if run.stopped:
        return "timeout" if run.stopped.code is Code.TIMEOUT else "killed"
    if run.timed_out:
        return "timeout"
    return "error" if problem_of(run) else "ok"


def _end_notice(outcome: SubagentOutcome, bound: bool) -> ReplyPayload | None:
    if outcome == "timeout":
        return ReplyPayload("A subagent ran out of time before it had a result.")
    if outcome == "error":
        return ReplyPayload("A subagent has failed.")
    # Whoever stopped it knows, but its own thread would be left waiting.
    return ReplyPayload("This subagent was stopped.") if bound else None


async def _choose_target(run: Run, question: SubagentTarget) -> None:
    """Let plugins say where the result goes."""
    try:
        targets = await run.scope.collect(hooks.subagent_delivery_target, question, run.ctx)
    except Refused as refusal:
        run.reply = None
        run.outcome = Outcome(Code.WITHHELD, detail=str(refusal))
    else:
        if targets:
            run.ctx = run.ctx.replace(address=targets[0])

"""Child sessions. A child is alive for as long as its task is open in the inbox.

In the `subagents` table, `parent` is the session that spawned it, and `root` the one in which the first request was
made. Whoever ends a child first sets `ended_as`, and the child reads that to report why it ended. A child is `bound`
if it has a thread of its own.
"""

import hashlib
import logging
import secrets
import time
from typing import TYPE_CHECKING

from chatspan.core.agent.run import Run
from chatspan.core.base.deadline import within
from chatspan.core.config.times import now_ms
from chatspan.core.inbound.item import InboxItem, Task, add_task
from chatspan.core.plugins.runner import Refused
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit, Store
from chatspan.core.store.journal import Journal
from chatspan.sdk import (
    Address,
    Context,
    ReplyPayload,
    SubagentEnded,
    SubagentOutcome,
    SubagentSpawned,
    SubagentTarget,
    hooks,
    nearest,
)

from . import rights, runs

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.inbound.session import Session

log = logging.getLogger("chatspan")

MAX_TASK_CHARS = 200_000
THREAD_SECONDS = 30
JUST_ASKED_MS = 60_000

_FIND = "SELECT session_key FROM subagents WHERE id = ?"
_ADD = """INSERT INTO subagents (id, run_id, session_key, parent, root, sender_id)
    VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"""
_IS_OPEN = "EXISTS (SELECT 1 FROM inbox WHERE inbox.id = subagents.run_id AND inbox.state = 'open')"
_ALIVE = f"""SELECT run_id, session_key, sender_id FROM subagents
    WHERE (parent = ? OR root = ?) AND ended_as IS NULL AND {_IS_OPEN}"""
_END = "UPDATE subagents SET ended_as = ? WHERE run_id = ? AND ended_as IS NULL"
_ENDED_AS = "SELECT ended_as FROM subagents WHERE run_id = ? AND ended_as IS NOT NULL"


async def spawn(ctx: Context, text: str, agent_id: str | None, model: str | None, thread: bool) -> str:
    """Queue a child's run, and return its session's key."""
    scope = Scope.of(ctx)
    runtime = scope.runtime
    store = scope.runtime.store
    limits = scope.setup.config.subagents
    agent_id = agent_id or ctx.agent_id or "default"
    # Outside of any run or message the plugin itself asks, and there are no other agent's tools to keep to.
    requester = rights.requester_of(ctx if ctx.trigger else ctx.replace(agent_id=agent_id))
    if agent_id not in scope.setup.agents:
        raise ValueError(f'there is no agent "{agent_id}". {nearest(agent_id, scope.setup.agents)}')
    if not (isinstance(text, str) and text.strip() and len(text) <= MAX_TASK_CHARS):
        raise ValueError(f"a subagent's task is a text of 1 to {MAX_TASK_CHARS:,} characters")
    if requester.depth >= limits.max_depth:
        raise ValueError(f"subagents go only {limits.max_depth} deep (subagents.max_depth)")
    # A turn that runs again after a crash gets the same id, and so finds its child instead of starting another.
    once = scope.once_key(ctx, "spawn") or secrets.token_hex()
    id = hashlib.sha256(once.encode()).hexdigest()[:16]
    root = requester.session_key or ""
    sender_id = requester.sender.id if requester.sender else None
    requester = requester.replace(depth=requester.depth + 1)

    async with runtime.schedule.lock(f"subagents/{root}"):
        if earlier := await store.query(_FIND, id):
            return str(earlier[0][0])
        running = sum(asker == sender_id for _, _, asker in await store.query(_ALIVE, root, root))
        if running >= limits.max_running:
            raise ValueError(f"{running} subagents are running (subagents.max_running); wait for one to end")
        bound = await _open_thread(runtime, ctx.address, id) if thread and ctx.address else None
        key = runs.session_at(runtime, bound) if bound else ""
        if key in ("", root):  # a linked session takes in all of its chat's threads
            key = f"@subagent:{id}"
        facts = runs.facts(runtime, "subagent", bound or ctx.address, agent_id, requester).replace(
            sender=ctx.sender, chat=ctx.chat, is_owner=ctx.is_owner, thread_id=(bound or ctx).thread_id
        )
        data = {"model": model, "bound": bool(bound), "parent": ctx.session_key, "asked_at": now_ms()}
        commit = store.commit()
        run_id = add_task(store, commit, key, Task("subagent", facts, text, data), id)
        await commit.add(_ADD, id, run_id, key, ctx.session_key or "", root, sender_id).apply()
    return key


async def end(store: Store, session_key: str, outcome: SubagentOutcome, sender_id: str | None) -> int:
    """Stop the session's children, or one sender's, and say how many there were."""
    commit = store.commit()
    children = await store.query(_ALIVE, session_key, session_key)
    alive = [(run_id, key) for run_id, key, asker in children if sender_id in (None, asker)]
    for run_id, key in alive:
        commit.add(_END, outcome, run_id)
        add_task(store, commit, key, Task("stop"), f"stop{run_id}")
    await commit.apply()
    return len(alive)


async def run_child(session: "Session", work: InboxItem, task: Task, journal: Journal) -> None:
    runtime = session.runtime
    scope = work.scope
    bound = task.data["bound"]
    just_asked = abs(now_ms() - task.data.get("asked_at", 0)) < JUST_ASKED_MS
    refusal = await rights.check(work, just_asked=just_asked)
    run = runs.begin(session, work, journal, "subagent", task.text)
    run.model.choose(None, task.data["model"])
    model = run.model.name or None
    thread_id = work.ctx.thread_id if bound else None
    spawned = SubagentSpawned(session.key, model, model and run.model.provider, thread_id)
    await scope.observe(hooks.subagent_spawned, spawned, scope.part("spawned", work.ctx))

    if refusal or await runtime.store.query(_ENDED_AS, work.id):
        run.outcome = f"skipped: {refusal or 'ended before it began'}"
        run.error = refusal
    else:
        seconds = scope.setup.config.subagents.timeout_seconds
        timer = runtime.store.loop.call_later(seconds, run.stop, "timeout")
        try:
            await run.answer()
        finally:
            timer.cancel()
    ended_as = await runtime.store.query(_ENDED_AS, work.id)
    outcome: SubagentOutcome = ended_as[0][0] if ended_as else _outcome_of(run)
    error = runs.problem_of(run) if outcome == "error" else None
    if outcome != "ok":
        await runtime.schedule.end_children(session.key, outcome if ended_as else "killed")
        may_tell = refusal in (None, rights.OVER_ALLOWANCE, rights.NOT_CHECKED)  # not someone who has lost access
        run.reply = _end_notice(outcome, bound) if may_tell else None
        run.origin = "notice"
    if run.reply and not bound:
        await _choose_target(run, SubagentTarget(session.key, task.data["parent"]))

    def report(commit: Commit, sent: object) -> None:
        reason = "its requester was stopped or ended" if ended_as else run.outcome
        commit.add(_END, outcome, work.id)
        _report(run.ctx, commit, outcome, reason, error, outcome != "ok" and bool(run.reply))

    await runs.conclude(run, report)


async def on_dead_letter(work: InboxItem, task: Task, commit: Commit, why: str) -> None:
    runtime = work.scope.runtime
    ctx = work.context()
    notice = _end_notice("error", task.data["bound"])
    _report(ctx, commit, "error", why, why, bool(ctx.address))
    await runtime.schedule.end_children(work.session_key, "killed")
    if notice and ctx.address:
        await runtime.notify(ctx, notice, commit)


def _report(
    ctx: Context, commit: Commit, outcome: SubagentOutcome, reason: str, error: str | None, farewell: bool
) -> None:
    runtime = Scope.of(ctx).runtime
    key = ctx.session_key or ""
    if hooks.subagent_ended in runtime.setup.registry.handlers:
        ended = SubagentEnded(key, reason, outcome, time.time(), error=error, send_farewell=farewell)
        add_task(runtime.store, commit, key, Task("subagent_ended", ctx, data={"events": [ended]}))


async def _open_thread(runtime: "Runtime", to: Address, id: str) -> Address | None:
    """The title holds nothing of the task, since no outbound hook would see it."""
    account = runtime.accounts.get(to.account_id)
    if not (account and account.threads):
        return None
    try:
        opening = account.threads.create_thread(account.current_address(to), f"Subagent {id[:6]}")
        return to.replace(thread_id=await within(THREAD_SECONDS, opening))
    except Exception as error:
        problem = runtime.secrets.describe(error)
        log.warning("%s: a subagent works without a thread in %s: %s", account.id, to.chat_id, problem)
        return None


def _outcome_of(run: Run) -> SubagentOutcome:
    if run.stopped:
        return "timeout" if run.stopped == "timeout" else "killed"
    if run.timed_out:
        return "timeout"
    return "error" if runs.problem_of(run) else "ok"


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
        run.outcome = f"withheld: {refusal}"
    else:
        run.ctx = run.ctx.replace(address=targets[0]) if targets else run.ctx

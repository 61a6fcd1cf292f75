"""A session's beginning and end, and the tasks by which an operator or a job changes one."""

import asyncio
import time
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from chatspan.core.config import SessionSettings
from chatspan.core.plugins.state import clean_up
from chatspan.core.scope import Scope
from chatspan.core.store import Commit
from chatspan.sdk import Context, Message, SessionEnd, SessionEndReason, SessionReset, SessionStart, hooks

from .recent import SessionRecord
from .writing import fit_for_history

if TYPE_CHECKING:
    from chatspan.core.agent.journal import Journal
    from chatspan.core.inbound.session import Session
    from chatspan.core.inbound.work import Task, Work
    from chatspan.core.runtime import Runtime

FAREWELL_SECONDS = 2


async def prepare(session: "Session", work: "Work") -> SessionRecord:
    """Bring the session up to date before anything handles this row. Its record must have been loaded."""
    record, scope = session.history.record, work.scope
    assert record
    if record.started_at and not session.has_turns and (reason := _expiry(record, scope.setup.config.sessions)):
        commit = scope.runtime.store.commit()
        record = await end_session(session, scope.part("expiry", work.context()), commit, reason)
        await commit.apply()
    return record


async def open_session(session: "Session", ctx: Context) -> Context:
    """Load the history, end it if it has expired, and tell plugins of a start."""
    scope, history = Scope.of(ctx), session.history
    record = await history.load()
    if record.started_at and (reason := _expiry(record, scope.setup.config.sessions)):
        commit = scope.runtime.store.commit()
        record = await end_session(session, scope.part("expiry", ctx), commit, reason)
        await commit.apply()
    if ctx.session_id != record.session_id:
        ctx = ctx.replace(session_id=record.session_id)

    if record.started_at is None:
        record.started_at = time.time()
        start = SessionStart(record.previous_end, record.previous_id)
    elif session.ended or record.updated_at < scope.runtime.resumed_at:
        start = SessionStart("restart", record.session_id)
    else:
        return ctx
    record.updated_at, session.ended = time.time(), False
    if hooks.session_start in scope.handlers:
        await scope.observe(hooks.session_start, start, scope.part("start", ctx))
    return ctx


async def end_session(session: "Session", ctx: Context, commit: Commit, reason: SessionEndReason) -> SessionRecord:
    """Leave the conversation behind. Only a deletion removes it from the store."""
    scope, history = Scope.of(ctx), session.history
    record = await history.load()
    ctx = ctx.replace(session_id=record.session_id)
    if record.started_at:
        if reason != "compaction":
            await scope.observe(hooks.before_reset, SessionReset(history.messages(), reason), ctx)
        await scope.observe(hooks.session_end, SessionEnd(reason, record.message_count), ctx)
    if reason != "compaction":
        await clean_up(scope, ctx, commit, "delete" if reason == "deleted" else "reset")
    if reason in ("new", "reset", "deleted"):
        await scope.runtime.schedule.end_children(session.key, "deleted" if reason == "deleted" else "reset")
        commit.add("DELETE FROM overheard WHERE session_key = ?", session.key)
    record = history.start_over(reason)
    if reason == "deleted":
        commit.add("DELETE FROM history WHERE session_key = ?", session.key)
        commit.add("DELETE FROM sessions WHERE session_key = ?", session.key)
    else:
        history.save(commit)
    return record


async def end_active_sessions(runtime: "Runtime", reason: SessionEndReason) -> None:
    """At a stop or a reload. The conversations go on afterwards, each with a new `session_start`."""
    if runtime.store.fenced.is_set():
        return  # they are other nodes' sessions by now
    scope, farewells = runtime.scope(), []
    for session in runtime.sessions:
        if (
            (record := session.history.record)
            and record.started_at
            and record.updated_at >= runtime.resumed_at
            and not session.ended
        ):
            session.ended = True
            if hooks.session_end not in scope.handlers:
                continue
            ctx = scope.context(session_key=session.key, session_id=record.session_id, agent_id=record.agent_id)
            if record.address:
                ctx = ctx.replace(account_id=record.address.account_id, address=record.address)
            farewells.append(
                runtime.chores.spawn(scope.observe(hooks.session_end, SessionEnd(reason, record.message_count), ctx))
            )
    if farewells:
        for late in (await asyncio.wait(farewells, timeout=FAREWELL_SECONDS))[1]:
            late.cancel()


async def do_task(session: "Session", work: "Work", task: "Task", journal: "Journal") -> None:
    """`reset` and `delete` end the session, and `note` puts what the bot said elsewhere into its history.
    `stop` has been acted on at its arrival."""
    commit = session.runtime.store.commit()
    if task.kind in ("reset", "delete"):
        await end_session(session, work.ctx, commit, "reset" if task.kind == "reset" else "deleted")
        if task.data.get("dead_letters"):  # an operator's deletion; a finished job's keeps them
            from chatspan.core.admin.letters import drop_of_session

            await drop_of_session(session.runtime.store, commit, session.key)
    elif task.kind == "note":
        ctx = await open_session(session, work.ctx)
        if kept := await fit_for_history(work.scope, ctx, [Message("assistant", task.text)]):
            session.history.add(commit, kept)
        session.history.save(commit)
    await work.finish(commit, task.kind).apply()


def _expiry(record: SessionRecord, settings: SessionSettings) -> SessionEndReason | None:
    if settings.idle_minutes and time.time() - record.updated_at > settings.idle_minutes * 60:
        return "idle"
    if settings.daily_at:
        from zoneinfo import ZoneInfo

        hour, minute = map(int, settings.daily_at.split(":"))
        now = datetime.fromtimestamp(time.time(), ZoneInfo(settings.timezone))
        boundary = now.replace(hour=hour, minute=minute, second=0, microsecond=0, fold=0)
        if boundary.timestamp() > now.timestamp():
            boundary -= timedelta(days=1)
        if record.updated_at < boundary.timestamp():
            return "daily"
    return None

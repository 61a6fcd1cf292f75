"""A session's beginning and end, and the tasks by which an operator or a job changes one."""

import asyncio
import time
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from chatspan.core.base import clock
from chatspan.core.config import SessionSettings
from chatspan.core.plugins.scope import Scope
from chatspan.core.plugins.state import clean_up
from chatspan.core.store import Commit
from chatspan.sdk import Context, InboundEvent, Message, SessionEnd, SessionEndReason, SessionReset, SessionStart, hooks

from .recent import SessionRecord
from .writing import fit_for_history

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.app.setup import Setup
    from chatspan.core.inbound.item import InboxItem, Task
    from chatspan.core.inbound.session import Session
    from chatspan.core.store.journal import Journal

FAREWELL_SECONDS = 2
TASK_KINDS = ("reset", "delete", "note", "stop", "scrub", "link_out", "link_in")


async def prepare(session: "Session", work: "InboxItem") -> SessionRecord:
    """Before anything handles this row, end the session if it has expired, and take in what its link brings."""
    from chatspan.core.inbound import links, moving

    body, settings = work.body, work.scope.setup.config.sessions
    ends_anyway = not isinstance(body, InboundEvent) and body.kind in ("reset", "delete")
    # While a turn is running or in line, the session is in use, and that turn will save it.
    if (settings.idle_minutes or settings.daily_at) and not (session.has_turns or ends_anyway):
        await _expire_or_renew(session, work, settings)
    if isinstance(body, InboundEvent):
        if session.key.startswith("@") and (account := session.runtime.accounts.get(work.account_id)):
            await links.catch_up(session, account, body)
    elif body.kind == moving.MOVE_IN:
        await moving.await_arrival(session, body.data["moves"])
    return session.history.record or await session.history.load_record()


async def follow_links(runtime: "Runtime", setup: "Setup") -> list[int]:
    """Queue the moves that a change to `sessions.links` calls for, and give their tasks' ids."""
    from chatspan.core.inbound import links

    return await links.follow_settings(runtime, setup)


def save_between_turns(session: "Session", commit: Commit) -> None:
    """Saving hides that the conversation has not yet been resumed since a start or reload, so that is noted."""
    record = session.history.record
    assert record
    if record.started_at and (session.ended or record.updated_at < session.runtime.resumed_at):
        record.start_is_due = True
    session.history.save(commit)


async def open_session(session: "Session", ctx: Context) -> Context:
    """Load the history, and tell plugins of a start."""
    scope = Scope.of(ctx)
    record = await session.history.load()
    if ctx.session_id != record.session_id:
        ctx = ctx.replace(session_id=record.session_id)

    if record.started_at is None:
        record.started_at = time.time()
        start = SessionStart(record.previous_end, record.previous_id)
    elif session.ended or record.start_is_due or record.updated_at < scope.runtime.resumed_at:
        start = SessionStart("restart", record.session_id)
    else:
        return ctx
    record.updated_at = time.time()
    record.start_is_due = session.ended = False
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
            and not (session.ended or record.start_is_due)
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


async def do_task(session: "Session", work: "InboxItem", task: "Task", journal: "Journal") -> None:
    """`reset` and `delete` end the session, and `note` puts what the bot said elsewhere into its history.
    `stop` has been acted on at its arrival. `link_out` and `link_in` are the two steps of `moving`.
    `scrub` follows a deletion for which the command did not wait."""
    from chatspan.core.inbound import moving

    store = session.runtime.store
    commit = store.commit()
    # An operator's deletion. That of a finished job or subagent keeps its dead letters.
    erases = task.kind == "delete" and task.data.get("dead_letters")
    if erases:
        from chatspan.core.inbound.erasure import Erasure

        # First, so that what plugins send in parting is still delivered.
        await Erasure(session, work, task, commit).erase()
    if task.kind in ("reset", "delete"):
        await end_session(session, work.ctx, commit, "reset" if task.kind == "reset" else "deleted")
    elif task.kind == "note" and not work.stopped:
        ctx = await open_session(session, work.ctx)
        if kept := await fit_for_history(work.scope, ctx, [Message("assistant", task.text)]):
            session.history.add(commit, kept)
        session.history.save(commit)
    elif task.kind == "scrub":
        from chatspan.core.store.scrubbing import scrub

        await scrub(store)
    elif task.kind == moving.MOVE_OUT:
        await moving.move_out(session, work, task, commit)
    elif task.kind == moving.MOVE_IN:
        await moving.move_in(session, task.data["moves"], commit)
    await work.finish(commit, task.kind).apply()
    if erases and store.serving:  # the command may have been interrupted
        await store.purge_deleted()


async def _expire_or_renew(session: "Session", work: "InboxItem", settings: SessionSettings) -> None:
    scope, event = work.scope, work.body
    record = session.history.record or await session.history.load_record()
    if not record.started_at:
        return
    commit = session.runtime.store.commit()
    if reason := _expiry(record, settings):
        if isinstance(event, InboundEvent) and scope.setup.enrichers.all:
            work.body = scope.setup.enrichers.without_plugins_fields(event)  # as no enricher has vouched for them
        await end_session(session, scope.part("expiry", work.context()), commit, reason)
        await commit.apply()
    elif isinstance(event, InboundEvent) and _is_for_the_bot(session, work, event):
        # A command, a button or a message that a plugin claims is activity too, though no turn will save it.
        save_between_turns(session, commit)
        commit.apply()


def _is_for_the_bot(session: "Session", work: "InboxItem", event: InboundEvent) -> bool:
    from chatspan.core.inbound import commands

    if commands.find(work, event):
        return True
    access = session.runtime.accounts[work.account_id].access
    return event.kind == "message" and (event.addressed or not access.needs_mention(event.chat, event.thread_id))


def _expiry(record: SessionRecord, settings: SessionSettings) -> SessionEndReason | None:
    if settings.idle_minutes and clock.earliest() - record.updated_at > settings.idle_minutes * 60:
        return "idle"
    if settings.daily_at:
        from zoneinfo import ZoneInfo

        hour, minute = map(int, settings.daily_at.split(":"))
        now = datetime.fromtimestamp(clock.earliest(), ZoneInfo(settings.timezone))
        boundary = now.replace(hour=hour, minute=minute, second=0, microsecond=0, fold=0)
        if boundary.timestamp() > now.timestamp():
            boundary -= timedelta(days=1)
        if record.updated_at < boundary.timestamp():
            return "daily"
    return None

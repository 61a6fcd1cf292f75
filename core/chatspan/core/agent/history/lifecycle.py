"""A conversation's beginning and end, and telling plugins of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from chatspan.core.agent.ports import Item, SessionState
from chatspan.core.base.tasks import Tasks
from chatspan.core.plugins.cleanup import clean_up
from chatspan.core.plugins.scope import Scope, Scopes
from chatspan.core.store import Commit, Store
from chatspan.core.store.sessions import SessionRecord
from chatspan.sdk import (
    Context,
    Message,
    SessionEnd,
    SessionEndReason,
    SessionReset,
    SessionStart,
    SubagentOutcome,
    hooks,
)

from . import overheard
from .writing import fit_for_history

SESSION_END_SECONDS = 2
"""For the `session_end` handlers of all sessions together, at a stop or a reload."""


class Lifecycle:
    def __init__(self, store: Store, scopes: Scopes, housekeeping: Tasks) -> None:
        self._store = store
        self._scopes = scopes
        self._housekeeping = housekeeping
        self.resumed_at = time.time()
        """When the gateway started or last reloaded. A session last saved before that gets a new `session_start`."""
        self.on_children_ended: list[Callable[[str, SubagentOutcome, str | None], Awaitable[int]]] = []
        """Each ends what a session has running in the background, or one sender's part, and says how much that was."""

    async def open(self, session: SessionState, ctx: Context) -> Context:
        """Load the history, and tell plugins if the conversation starts or resumes here."""
        record = await session.history.load()
        if ctx.session_id != record.session_id:
            ctx = ctx.replace(session_id=record.session_id)

        if record.started_at is None:
            record.started_at = time.time()
            start = SessionStart(record.previous_end, record.previous_id)
        elif not self._is_active(session, record):
            start = SessionStart("restart", record.session_id)
        else:
            return ctx
        record.updated_at = time.time()
        record.start_is_due = False
        session.ended = False
        scope = Scope.of(ctx)
        if hooks.session_start in scope.handlers:
            await scope.observe(hooks.session_start, start, scope.part("start", ctx))
        return ctx

    async def end(self, session: SessionState, ctx: Context, commit: Commit, reason: SessionEndReason) -> SessionRecord:
        """Leave the conversation behind, and give the record of the next. Only a deletion removes it from the store."""
        scope = Scope.of(ctx)
        history = session.history
        record = await history.load()
        ctx = ctx.replace(session_id=record.session_id)
        if record.started_at:
            if reason != "compaction":
                await scope.observe(hooks.before_reset, SessionReset(history.messages(), reason), ctx)
            await scope.observe(hooks.session_end, SessionEnd(reason, record.message_count), ctx)
        if reason != "compaction":
            await clean_up(scope, ctx, commit, "delete" if reason == "deleted" else "reset")
        if reason in ("new", "reset", "deleted"):  # someone asked for it, unlike an expiry
            await self.end_children(session.key, "deleted" if reason == "deleted" else "reset")
            overheard.forget_all(commit, session.key)
        record = history.start_over(reason)
        if reason == "deleted":
            history.delete(commit)
        else:
            history.save(commit)
        return record

    async def end_children(self, session_key: str, outcome: SubagentOutcome, sender_id: str | None = None) -> int:
        """End the session's subagents and background commands, or one sender's, and say how many there were."""
        return sum([await end(session_key, outcome, sender_id) for end in self.on_children_ended])

    async def end_active(self, sessions: Iterable[SessionState], reason: SessionEndReason) -> None:
        """At a stop or a reload. The conversations go on afterwards, each with a new `session_start`."""
        if self._store.fenced.is_set():
            return  # they are other nodes' sessions by now
        scope = self._scopes.new()
        telling = []
        for session in sessions:
            record = session.history.record
            if not (record and record.started_at and self._is_active(session, record)):
                continue
            session.ended = True
            if hooks.session_end in scope.handlers:
                ctx = scope.context(session_key=session.key, session_id=record.session_id, agent_id=record.agent_id)
                if record.address:
                    ctx = ctx.replace(account_id=record.address.account_id, address=record.address)
                event = SessionEnd(reason, record.message_count)
                telling.append(self._housekeeping.spawn(scope.observe(hooks.session_end, event, ctx)))
        if telling:
            _, late = await asyncio.wait(telling, timeout=SESSION_END_SECONDS)
            for task in late:
                task.cancel()

    def save_between_turns(self, session: SessionState, commit: Commit) -> None:
        """Saving would hide that the conversation has not been resumed since a start or reload, so that is noted."""
        record = session.history.record
        assert record
        if record.started_at and not self._is_active(session, record):
            record.start_is_due = True
        session.history.save(commit)

    async def add_note(self, session: SessionState, item: Item, commit: Commit, text: str) -> None:
        """Put what the bot has said in this chat from another session, such as a job's, into the history."""
        ctx = await self.open(session, item.ctx)
        if kept := await fit_for_history(item.scope, ctx, [Message("assistant", text)]):
            session.history.add(commit, kept)
        session.history.save(commit)

    def _is_active(self, session: SessionState, record: SessionRecord) -> bool:
        """The plugins in force have been told of its start, and not yet of its end."""
        return record.updated_at >= self.resumed_at and not (session.ended or record.start_is_due)

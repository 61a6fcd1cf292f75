"""Ending a conversation after a silence, or each day. No timer does it: the session's next row does.

It is checked as a row is taken in, so that no hook or command sees what has expired. A session with a turn running or
in line cannot be ended then, and `daily_at` may also pass while a row waits. So that is checked again before each turn.
The silence is not, since the waiting message has broken it.
"""

from datetime import datetime, timedelta

from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.base import clock
from chatspan.core.base.progress import Progress
from chatspan.core.config import SessionSettings
from chatspan.core.store import Store
from chatspan.core.store.inbox import Task
from chatspan.core.store.sessions import SessionRecord
from chatspan.sdk import Context, InboundEvent, SessionEndReason

from .item import InboxItem
from .session import Session


class Expiry:
    def __init__(self, store: Store, lifecycle: Lifecycle, progress: Progress) -> None:
        self._store = store
        self._lifecycle = lifecycle
        self._progress = progress

    async def at_intake(self, session: Session, item: InboxItem, *, is_activity: bool) -> None:
        """`is_activity` says that the row is meant for the bot, and so breaks the silence."""
        if session.expiring:  # what this row's handlers store must not be cleared with the old conversation
            await self._progress.until(lambda: not session.expiring)
        if session.has_turns or ends_session(item):
            return
        registry = item.scope.registry
        settings = registry.config.sessions
        record = session.history.record or await session.history.load_record()
        reason: SessionEndReason | None = None
        if _is_idle(record, settings):
            reason = "idle"
        elif _check_daily(record, settings):
            reason = "daily"

        if reason:
            if isinstance(item.body, InboundEvent) and registry.enrichers.all:
                # No enricher has run yet, so any such field is the sender's own claim.
                item.body = registry.enrichers.without_plugins_fields(item.body)
            await self._end(session, item, item.context(), reason)
        elif is_activity and record.started_at:
            # A command, a button or a message that a plugin claims is activity too, though no turn will save it.
            commit = self._store.commit()
            self._lifecycle.save_between_turns(session, commit)
            commit.apply()

    async def before_turn(self, session: Session, item: InboxItem) -> None:
        record = session.history.record or await session.history.load_record()
        if ends_session(item) or not _check_daily(record, item.scope.registry.config.sessions):
            return
        session.expiring = True
        try:
            record = await self._end(session, item, item.ctx, "daily")
        finally:
            session.expiring = False
            self._progress.notify()
        item.ctx = item.ctx.replace(session_id=record.session_id)

    async def _end(self, session: Session, item: InboxItem, ctx: Context, reason: SessionEndReason) -> SessionRecord:
        commit = self._store.commit()
        record = await self._lifecycle.end(session, item.scope.part("expiry", ctx), commit, reason)
        record.daily_checked_at = clock.earliest()
        await commit.apply()
        return record


def ends_session(item: InboxItem) -> bool:
    """The row is a task that resets or deletes its session."""
    return isinstance(item.body, Task) and item.body.kind in ("reset", "delete")


def _is_idle(record: SessionRecord, settings: SessionSettings) -> bool:
    if not (record.started_at and settings.idle_minutes):
        return False
    return clock.earliest() - record.updated_at > settings.idle_minutes * 60


def _check_daily(record: SessionRecord, settings: SessionSettings) -> bool:
    """Say whether `daily_at` has passed since the last check. If not, note this check in the record."""
    if not settings.daily_at:
        return False
    now = clock.earliest()
    checked_at = record.daily_checked_at or record.updated_at
    if record.started_at and checked_at < _latest_occurrence(settings.daily_at, settings.timezone, now):
        return True
    # A clock that is wrong for a moment must not move the mark back, or the next check would end the conversation.
    if now > checked_at or clock.is_certain():
        record.daily_checked_at = now
    return False


def _latest_occurrence(time_of_day: str, timezone: str, now: float) -> float:
    from zoneinfo import ZoneInfo

    hour, minute = map(int, time_of_day.split(":"))
    today = datetime.fromtimestamp(now, ZoneInfo(timezone))
    occurrence = today.replace(hour=hour, minute=minute, second=0, microsecond=0, fold=0)
    if occurrence.timestamp() > now:
        occurrence -= timedelta(days=1)
    return occurrence.timestamp()

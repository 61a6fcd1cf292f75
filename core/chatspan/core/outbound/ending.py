"""Ending an outbox row as sent, dead or dropped, and telling plugins and listeners."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Literal

import msgspec

from chatspan.core.base.trace import Trace
from chatspan.core.plugins.scope import Scopes
from chatspan.core.store import Row, Store
from chatspan.core.store import outbox as outbox_table
from chatspan.core.store.outbox import Dropped
from chatspan.sdk import MessageSent, hooks

from .history_notes import HistoryNotes
from .item import OutboxItem, encode_item
from .send_job import SendJob

log = logging.getLogger("chatspan")

Result = Literal["sent", "dead", "dropped"]
Report = Coroutine[Any, Any, None]
"""What is left to do for a job after its last send. It need not hold up the chat's next reply."""


class Delivered(msgspec.Struct, frozen=True):
    """An outbox row has ended, and that is committed."""

    id: int
    item: OutboxItem
    trace: Trace
    result: Result
    error: str | None


class Endings:
    def __init__(
        self, store: Store, scopes: Scopes, notes: HistoryNotes, listeners: Sequence[Callable[[Delivered], object]]
    ) -> None:
        self._store = store
        self._scopes = scopes
        self._plugins = scopes.plugins
        self._notes = notes
        self._listeners = listeners

    async def end(self, job: SendJob, result: Result, error: str | None) -> Report | None:
        """When this returns, a crash can repeat none of the job's parts, so the chat's next reply may start.

        If `message_sent` has handlers, only the receipts are stored by then, and the caller must await the report.
        It runs the handlers first and ends the row afterwards, so that a crash repeats the hook and never loses it.
        """
        if hooks.message_sent in self._plugins.value.handlers and (job.item.parts or job.item.reaction):
            if job.receipts:
                await job.save_receipts()
            return self._report(job, result, error)
        await self._end_row(job, result, error)
        return None

    async def _report(self, job: SendJob, result: Result, error: str | None) -> None:
        item = job.item
        scope = self._scopes.new(job.trace, f"sent{job.id}")
        event = MessageSent(not error, item.content, item.to, item.origin, str(job.id), tuple(job.receipts), error)
        await scope.observe(hooks.message_sent, event, item.ctx.replace(host=scope))
        self._end_row(job, result, error)  # nothing waits on it: the receipts are stored

    def _end_row(self, job: SendJob, result: Result, error: str | None) -> asyncio.Future[list[Row]]:
        commit = self._store.commit()
        item = job.item
        if job.has_saved_receipts:
            outbox_table.delete_receipts(commit, job.id)
        may_differ_from_history = error or item.remembered is not None
        if item.history_key and may_differ_from_history and job.dropped is not Dropped.DELETED:
            delivered = item.text_of_first(len(job.receipts))
            self._notes.correct(commit, item, delivered)
            item = item.replace(remembered=delivered)

        if result == "sent":
            outbox_table.mark_done(commit, job.id, job.receipts, job.trace.steps)
        elif result == "dropped":
            assert job.dropped
            outbox_table.mark_dropped(commit, job.id, job.receipts, job.dropped, job.trace.steps)
        else:
            assert error
            log.error("A reply to %s:%s is a dead letter (%s): %s", item.to.account_id, item.to.chat_id, job.id, error)
            outbox_table.rewrite(commit, job.id, encode_item(item))
            outbox_table.mark_dead(commit, job.id, job.receipts, error, job.doubt_since, job.trace.steps)
        if item.has_files and result != "dead":  # a dead letter keeps them for a retry
            outbox_table.delete_files(commit, job.id)

        if self._listeners:
            delivery = Delivered(job.id, item, job.trace, result, error)
            for listener in self._listeners:
                commit.then(listener, delivery)
        return commit.apply()

"""Ending a row that gets no answer: one that is refused, or whose handling has failed."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.base.deadline import FAILURES
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.base.tasks import Tasks
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.outbound.preview import Previews
from chatspan.core.store import Commit, Store
from chatspan.core.store.inbox import Task
from chatspan.sdk import InboundEvent

from .item import InboxItem
from .recovery import Unreadable, load_journal
from .task_kinds import TaskKinds

log = logging.getLogger("chatspan")

ANY_FAILURE = (*FAILURES, BaseExceptionGroup)
_KEPT = "Sorry, I could not handle that message. It has been kept for my operator to look at."


@dataclass(eq=False, repr=False)
class Rejections:
    store: Store
    accounts: Accounts
    dispatcher: Dispatcher
    previews: Previews
    task_kinds: TaskKinds
    turn_tasks: Tasks

    async def refuse(self, item: InboxItem, outcome: Outcome, notice: str | None = None, *, dead: bool = False) -> None:
        """End the row, in one commit with the notice to its chat."""
        commit = self.store.commit()
        if notice and isinstance(item.body, InboundEvent) and item.account_id in self.accounts:
            await self.dispatcher.notify(item.context(), notice, commit)
        account = self.accounts.get(item.account_id)
        if account and item.recovered and not item.unreadable:
            with suppress(Unreadable):
                await self._withdraw_preview(item, account, commit)
        if dead and isinstance(item.body, Task):
            await self.task_kinds.report_dead_letter(item, item.body, commit, outcome)
        await item.finish(commit, outcome, dead=dead).apply()

    async def dead_letter(self, item: InboxItem, outcome: Outcome) -> None:
        """Keep the row for the operator, and tell its chat so."""
        await self.refuse(item, outcome, _KEPT, dead=True)

    async def handle_failure(self, item: InboxItem, error: BaseException) -> None:
        """Whatever went wrong ends this row alone, and the session goes on. It raises only at a shutdown."""
        self.raise_if_shut_down()
        if isinstance(error, Unreadable):
            outcome = error.outcome
        else:
            log.error("Handling event %s in %s has failed", item.id, item.session_key, exc_info=error)
            outcome = Outcome(Code.FAILED, detail=type(error).__name__)
        # Telling the chat runs hooks and reads the journal, either of which may be what failed.
        for end in (self.dead_letter, self._dead_letter_silently):
            try:
                # The commit that ends the row may be under way. Commits keep their order, so an empty one waits for it.
                await self.store.commit().apply()
                if not item.ended:
                    await end(item, outcome)
                return
            except ANY_FAILURE as second:
                self.raise_if_shut_down()
                log.error("Making a dead letter of event %s has failed", item.id, exc_info=second)
        item.abandon(outcome)

    def raise_if_shut_down(self) -> None:
        """Only a shutdown ends a session's loop. Any other cancellation comes from a plugin or agent, and is undone."""
        if self.turn_tasks.closed:
            raise asyncio.CancelledError
        task = asyncio.current_task()
        while task and task.uncancel():
            pass

    async def _dead_letter_silently(self, item: InboxItem, outcome: Outcome) -> None:
        await item.finish(self.store.commit(), outcome, dead=True).apply()

    async def _withdraw_preview(self, item: InboxItem, account: Account, commit: Commit) -> None:
        """An earlier attempt may have left half a reply showing in the chat."""
        ctx = item.context()
        assert ctx.address
        journal = await load_journal(self.store, item)
        preview = self.previews.begin(item.scope, ctx, ctx.address, account, journal)
        await preview.end()
        preview.withdraw(commit)

"""One turn of a session: a run of the agent, a task, or a command that had to wait in line."""

import asyncio
from dataclasses import dataclass

from chatspan.core.accounts.account import Accounts
from chatspan.core.agent.run import Run
from chatspan.core.agent.runner import Runner
from chatspan.core.store import Store
from chatspan.core.store.inbox import Task
from chatspan.core.store.journal import Journal

from .commands import Commands
from .expiry import Expiry
from .item import InboxItem
from .recovery import RecoveredJournal
from .rejections import ANY_FAILURE, Rejections
from .session import Session
from .task_kinds import TaskKinds

MAX_COLLECTED = 50
"""How many waiting messages one run answers together."""


@dataclass(eq=False, repr=False)
class Turns:
    store: Store
    accounts: Accounts
    runner: Runner
    commands: Commands
    task_kinds: TaskKinds
    expiry: Expiry
    rejections: Rejections

    async def take_next(self, session: Session, *, waited: bool = False) -> None:
        """Handle the first row in line to its end. It raises only at a shutdown.

        `waited` says that another turn came first, so that the sender's access is checked again.
        """
        item = session.waiting.pop(0)
        session.item_in_turn = item
        try:
            if waited and (outcome := item.lost_access()):
                await self.rejections.refuse(item, outcome)
                return
            if item.scope.refresh() and item.account_id in self.accounts:
                item.ctx = item.context(item.ctx.session_id)  # a reload may have changed its route and its rights
            journal: Journal
            if item.recovered:
                journal = RecoveredJournal(self.store, item.id)
                await asyncio.gather(item.count_attempt(self.store), journal.load())
            else:
                journal = Journal(self.store, item.id)
            if item.scope.registry.config.sessions.daily_at:
                await self.expiry.before_turn(session, item)

            body = item.body
            if isinstance(body, Task):
                await self.task_kinds.handle(session, item, body, journal)
            elif item.is_command and (invocation := self.commands.find(item, body)):
                await self.commands.answer(session, item, body, invocation)
            else:
                run = self.runner.begin(session, item, journal)
                session.start_run(run)
                if session.waiting:
                    _collect(session, run, journal)
                await run.answer()
                if isinstance(journal, RecoveredJournal) and journal.unreadable:
                    raise journal.unreadable
                await run.conclude(self.store.commit())
        except ANY_FAILURE as error:
            await self._fail(session, item, error)
        finally:
            session.end_turn()

    async def _fail(self, session: Session, item: InboxItem, error: BaseException) -> None:
        """A run that fails has finished none of its rows, so all of them become dead letters with the first."""
        self.rejections.raise_if_shut_down()
        session.drop_history()  # it may hold what was never committed
        item.merged += tuple(other for other in session.joined if not other.ended)
        await self.rejections.handle_failure(item, error)


def _collect(session: Session, run: Run, journal: Journal) -> None:
    """Let the run answer the waiting messages that may join it.

    A turn that had begun to call tools before a crash is put together again from the same messages.
    """
    members = journal.get("members", list[int]) if run.item.recovered else None
    while session.waiting and (members or len(run.items) < MAX_COLLECTED):
        following = session.waiting[0]
        if members is not None:
            if following.id not in members:
                break
        elif run.mode == "followup" or not run.may_join(following):
            break
        session.take_waiting()
        run.join(following)

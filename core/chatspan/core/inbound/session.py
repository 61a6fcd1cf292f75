"""One session's two queues: events are taken in one by one, and turns run one by one, side by side."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from chatspan.core.agent.history.recent import History
from chatspan.core.agent.run import Run
from chatspan.core.base.deadline import FAILURES
from chatspan.core.store.journal import Journal
from chatspan.sdk import InboundEvent

from . import commands
from .intake import take_in
from .item import MAX_ATTEMPTS, InboxItem, Task
from .recovery import RecoveredJournal, Unreadable, take_rest_of_turn, withdraw_preview

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

log = logging.getLogger("chatspan")

MAX_COLLECTED = 50
_NOTICE_SECONDS = 60
_SHARES = 50
"""In a shared chat whose backlog is full, each sender may still have one of this many shares of it waiting."""
_KEPT = "Sorry, I could not handle that message. It has been kept for my operator to look at."
_ANY_FAILURE = (*FAILURES, BaseExceptionGroup)


class Session:
    def __init__(self, runtime: "Runtime", key: str) -> None:
        self.runtime, self.key = runtime, key
        self.history = History(runtime.store, key)
        self.open = 0
        self.arrivals: list[InboxItem] = []
        self.waiting: list[InboxItem] = []
        """Taken in, and in line for a turn."""
        self.run: Run | None = None
        self.parked = 0
        """How many approvals the running turn is waiting for."""
        self.overheard = 0
        self.ended = False
        """Plugins were told of its end at a reload, though a turn that was running may have saved it since."""
        self._intake: asyncio.Task[None] | None = None
        self._turns: asyncio.Task[None] | None = None
        self._told_full = float("-inf")

    @property
    def is_parked(self) -> bool:
        return bool(self.parked) and self._intake is None

    @property
    def is_working(self) -> bool:
        return bool(self._intake or (self._turns and not self.parked))

    @property
    def has_turns(self) -> bool:
        """A turn is running or in line."""
        return bool(self.waiting or self._turns)

    def arrive(self, work: InboxItem) -> None:
        limits = self.runtime.setup.config.limits
        # A stop or an approval always acts. Its answer has more room than a message, but not without end.
        room = limits.session_backlog * (2 if commands.act_at_once(self, work) else 1)
        if self.open <= room or work.recovered or isinstance(work.body, Task) or self._has_share(work, work.body):
            self.arrivals.append(work)
            self._intake = self._intake or self.runtime.sessions.tasks.spawn(self._take_in_all())
        else:
            self._turn_away(work, work.body)

    def _has_share(self, work: InboxItem, event: InboundEvent) -> bool:
        """One member's flood must not shut the others out. Many members' floods end somewhere, but for owners."""
        account = self.runtime.accounts.get(work.account_id)
        if account is None or event.chat.kind == "direct":
            return False
        backlog = self.runtime.setup.config.limits.session_backlog
        held = [other.body for other in (*self.arrivals, *self.waiting, *(self.run.works if self.run else ()))]
        if len(held) >= 3 * backlog and event.sender.id not in account.access.owners:
            return False
        theirs = sum(isinstance(body, InboundEvent) and body.sender.id == event.sender.id for body in held)
        return theirs < max(1, backlog // _SHARES)

    def _turn_away(self, work: InboxItem, event: InboundEvent) -> None:
        """Someone who expects an answer is told, but not more than once a minute."""
        account, notice = self.runtime.accounts.get(work.account_id), None
        aside = not event.addressed and account and account.access.needs_mention(event.chat, event.thread_id)
        expects_answer = event.kind == "message" and not (aside or work.control)
        if expects_answer and time.monotonic() - self._told_full > _NOTICE_SECONDS:
            self._told_full = time.monotonic()
            notice = "Too many messages are waiting here, so I am skipping new ones. Please try again later."
        self.runtime.sessions.tasks.spawn(self.refuse(work, "refused: the backlog is full", notice))

    def _queue(self, work: InboxItem) -> None:
        """Put a row in line for its turn."""
        self.waiting.append(work)
        if self.run and self.run.mode == "interrupt" and self.run.may_join(work):
            self.run.interrupt()

    def stop(self, reason: str, sender_id: str | None = None) -> bool:
        """End the running turn and those in line: one sender's, or all. Says whether there was any."""
        found = False
        for work in (*self.arrivals, *self.waiting):
            event = work.body
            if isinstance(event, InboundEvent) and sender_id in (None, event.sender.id) and not work.control:
                work.stopped = True
                found |= not event.content.startswith("/")
        person = self.run.ctx.on_behalf_of if self.run else None
        if self.run and sender_id in (None, person and person.id):
            self.run.stop(reason)
            found = True
        return found

    async def refuse(self, work: InboxItem, outcome: str, notice: str | None, *, dead: bool = False) -> None:
        commit = self.runtime.store.commit()
        if notice and isinstance(work.body, InboundEvent) and work.account_id in self.runtime.accounts:
            await self.runtime.notify(work.context(), notice, commit)
        if work.recovered and not work.unreadable and (account := self.runtime.accounts.get(work.account_id)):
            with suppress(Unreadable):
                await withdraw_preview(work, account, commit)
        if dead and isinstance(work.body, Task):
            await self.runtime.schedule.bury(work, work.body, commit, outcome)
        await work.finish(commit, outcome, dead=dead).apply()

    async def _take_in_all(self) -> None:
        while self.arrivals:
            work = self.arrivals[0]
            try:
                await self._take_in_first(work)
            except _ANY_FAILURE as error:
                await self._survive(work, error)
            del self.arrivals[0]
            if self.arrivals and self.waiting and not self._turns:
                self._turns = self.runtime.sessions.tasks.spawn(self._take_turns())
            if work.recovered:
                self.runtime.progressed()
        task, self._intake = self._intake, None
        if self.waiting and not self._turns:
            self._turns = task  # it is free now, which saves starting another
            await self._take_turns()

    async def _take_in_first(self, work: InboxItem) -> None:
        turnstile = self.runtime.sessions.turnstile
        if work.attempt > MAX_ATTEMPTS:
            work.merged += await take_rest_of_turn(work, self.arrivals)
            await self._bury(work, f"the gateway died {MAX_ATTEMPTS} times while handling it")
        elif work.attempt == MAX_ATTEMPTS:
            await self._last_attempt(work)
        else:
            if turnstile.closed or turnstile.paused:
                await self.runtime.until(lambda: not (turnstile.closed or turnstile.paused))
            if work.recovered and self._turns is None:
                await work.count_attempt()
            if await take_in(self, work):
                self._queue(work)

    async def _last_attempt(self, work: InboxItem) -> None:
        """Alone in the process, so that a message that kills it takes no other along."""
        if self._turns:
            await asyncio.wait([self._turns])
        await self.runtime.sessions.turnstile.enter(self, alone=True)
        try:
            await work.count_attempt()
            if await self._take_in(work):
                rest = [other for other in await take_rest_of_turn(work, self.arrivals) if await self._take_in(other)]
                self.waiting += (work, *rest)
                await self._take_turn(self.waiting.pop(0))
        finally:
            self.runtime.sessions.turnstile.leave(self)
            self.runtime.progressed()

    def stand_aside(self) -> None:
        """Its turn waits for an approver, which must hold up no other chat, so it cannot be alone any longer."""
        if self.run:
            self.run.work.spare_last_attempt()
        self.runtime.sessions.turnstile.make_way(self)
        self.runtime.progressed()

    async def go_on(self) -> None:
        """After an approval. A last attempt may have begun meanwhile."""
        await self.runtime.until(lambda: self.runtime.sessions.turnstile.closed in (None, self))
        if self.run:
            await self.run.work.count_attempt()

    def _is_recovering(self) -> bool:
        return bool(self.arrivals) and self.arrivals[0].recovered and self.arrivals[0].attempt < MAX_ATTEMPTS

    async def _take_in(self, work: InboxItem) -> bool:
        try:
            return await take_in(self, work)
        except _ANY_FAILURE as error:
            await self._survive(work, error)
            return False

    async def _take_turns(self) -> None:
        turnstile = self.runtime.sessions.turnstile
        waited = False
        while self.waiting and not self.runtime.closing:
            try:
                if self.waiting[0].recovered:  # the rest of its turn must be back in line first
                    await self.runtime.until(lambda: not self._is_recovering())
                await turnstile.enter(self)
            except asyncio.CancelledError:
                self._end_if_shut_down()
                continue
            try:
                await self._take_turn(self.waiting.pop(0), waited=waited)
            finally:
                turnstile.leave(self)
            waited = True
        self._turns = None
        self.runtime.progressed()

    async def _take_turn(self, work: InboxItem, *, waited: bool = False) -> None:
        try:
            if waited and (outcome := work.lost_access()):
                await self.refuse(work, outcome, None)
                return
            if work.scope.setup is not self.runtime.setup:  # a reload may have changed its route and its rights
                work.scope.use(self.runtime.setup)
                if work.account_id in self.runtime.accounts:
                    work.ctx = work.context(work.ctx.session_id)
            journal = (RecoveredJournal if work.recovered else Journal)(self.runtime.store, work.id)
            if work.recovered:
                await asyncio.gather(work.count_attempt(), journal.load())
            if isinstance(work.body, Task):
                await self.runtime.task_kinds[work.body.kind](self, work, work.body, journal)
            elif work.command:
                await commands.answer(self, work, *work.command)
            else:
                run = Run(self, work, journal)
                self._collect(run, journal)
                await run.answer()
                if isinstance(journal, RecoveredJournal) and journal.unreadable:
                    raise journal.unreadable
                await run.conclude(self.runtime.store.commit())
        except _ANY_FAILURE as error:
            self._end_if_shut_down()
            self.history = History(self.runtime.store, self.key)  # memory may be ahead of the store
            await self._survive(work, error)
        finally:
            self.run = None

    def _collect(self, run: Run, journal: Journal) -> None:
        """A turn that had begun to call tools is put together again from the same messages."""
        members = journal.get("members", list[int]) if run.work.recovered else None
        while self.waiting and (members or len(run.works) < MAX_COLLECTED):
            following = self.waiting[0]
            joins = run.mode != "followup" and run.may_join(following) if members is None else following.id in members
            if not joins:
                break
            run.join(self.waiting.pop(0))

    def _end_if_shut_down(self) -> None:
        """Only a shutdown ends a session's loop. Any other cancellation has strayed from other people's code."""
        if self.runtime.sessions.tasks.closed:
            raise asyncio.CancelledError
        task = asyncio.current_task()
        while task and task.uncancel():
            pass

    async def _survive(self, work: InboxItem, error: BaseException) -> None:
        """Whatever went wrong ends this row alone. It raises only at a shutdown."""
        self._end_if_shut_down()
        if not isinstance(error, Unreadable):
            log.error("Handling event %s in %s has failed", work.id, self.key, exc_info=error)
        why = str(error) if isinstance(error, Unreadable) else type(error).__name__
        # Telling the chat runs hooks and reads the journal, either of which may be what failed.
        for bury in (self._bury, self._bury_plainly):
            try:
                await self.runtime.store.commit().apply()  # the commit that ends the row may be under way
                if not work.ended:
                    await bury(work, why)
                return
            except _ANY_FAILURE as second:
                self._end_if_shut_down()
                log.error("Making a dead letter of event %s has failed", work.id, exc_info=second)
        for each in (work, *work.merged):  # they stay open in the store, for the next start
            self.runtime.sessions.finished(each, f"failed: {why}")

    async def _bury(self, work: InboxItem, why: str) -> None:
        await self.refuse(work, f"failed: {why}", _KEPT, dead=True)

    async def _bury_plainly(self, work: InboxItem, why: str) -> None:
        await work.finish(self.runtime.store.commit(), f"failed: {why}", dead=True).apply()

"""The two loops of a session: one takes in its arrivals, and one runs its turns. Each exists only while it has work.

A message may be what kills the process, so each row counts its attempts. The count is stored when the handling of a
recovered row begins, and not while it only waits. The last attempt runs alone in the process. If that dies too, the
row is surely to blame, and it becomes a dead letter without taking another along.
"""

import asyncio
from dataclasses import dataclass

from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.base.progress import Progress, Shutdown
from chatspan.core.base.tasks import Tasks
from chatspan.core.store import Store

from .intake import Intake
from .item import MAX_ATTEMPTS, InboxItem
from .limiter import TurnLimiter
from .recovery import take_rest_of_turn
from .rejections import ANY_FAILURE, Rejections
from .session import Session
from .turns import Turns

_TOO_MANY_CRASHES = Outcome(Code.FAILED, detail=f"the gateway died {MAX_ATTEMPTS} times while handling it")


@dataclass(eq=False, repr=False)
class SessionLoops:
    store: Store
    intake: Intake
    turns: Turns
    rejections: Rejections
    limiter: TurnLimiter
    turn_tasks: Tasks
    progress: Progress
    shutdown: Shutdown

    def enqueue(self, session: Session, item: InboxItem) -> None:
        session.arrivals.append(item)
        if session.intake_loop is None:
            session.intake_loop = self.turn_tasks.spawn(self._take_in_all(session))

    async def _take_in_all(self, session: Session) -> None:
        while session.arrivals:
            item = session.arrivals[0]
            try:
                if item.recovered:
                    await self._take_in_recovered(session, item)
                else:
                    if not self.limiter.is_open():
                        await self.progress.until(self.limiter.is_open)
                    if await self.intake.take_in(session, item):
                        session.queue(item)
            except ANY_FAILURE as error:
                await self.rejections.handle_failure(item, error)
            del session.arrivals[0]
            if session.arrivals and session.waiting and not session.turn_loop:
                session.turn_loop = self.turn_tasks.spawn(self._take_turns(session))
            if item.recovered:
                self.progress.notify()
        task = session.intake_loop
        session.intake_loop = None
        if session.waiting and not session.turn_loop:
            session.turn_loop = task  # this task has nothing else to do, which saves starting another
            await self._take_turns(session)

    async def _take_in_recovered(self, session: Session, item: InboxItem) -> None:
        if item.attempt > MAX_ATTEMPTS:
            item.merged += await take_rest_of_turn(self.store, item, session.arrivals)
            await self.rejections.dead_letter(item, _TOO_MANY_CRASHES)
        elif item.attempt == MAX_ATTEMPTS:
            await self._make_last_attempt(session, item)
        else:
            await self.progress.until(self.limiter.is_open)
            if session.turn_loop is None:  # else a crash may be that turn's fault, so the count waits for its own
                await item.count_attempt(self.store)
            if await self.intake.take_in(session, item):
                session.queue(item)

    async def _make_last_attempt(self, session: Session, item: InboxItem) -> None:
        """Take the row in and run its turn, with nothing else running in the process."""
        if session.turn_loop:
            await asyncio.wait([session.turn_loop])
        await self.limiter.acquire(session, alone=True)
        try:
            await item.count_attempt(self.store)
            if await self._try_to_take_in(session, item):
                others = await take_rest_of_turn(self.store, item, session.arrivals)
                rest = [other for other in others if await self._try_to_take_in(session, other)]
                session.waiting += (item, *rest)
                await self.turns.take_next(session)
        finally:
            self.limiter.release(session)
            self.progress.notify()

    async def _try_to_take_in(self, session: Session, item: InboxItem) -> bool:
        try:
            return await self.intake.take_in(session, item)
        except ANY_FAILURE as error:
            await self.rejections.handle_failure(item, error)
            return False

    async def _take_turns(self, session: Session) -> None:
        waited = False
        while session.waiting and not self.shutdown.closing:
            try:
                if session.waiting[0].recovered:  # the rest of its turn must be back in line first
                    await self.progress.until(lambda: not _is_recovering(session))
                await self.limiter.acquire(session)
            except asyncio.CancelledError:
                self.rejections.raise_if_shut_down()
                continue
            try:
                await self.turns.take_next(session, waited=waited)
            finally:
                self.limiter.release(session)
            waited = True
        session.turn_loop = None
        self.progress.notify()


def _is_recovering(session: Session) -> bool:
    """A recovered row is being taken in. One at its last attempt does not count, since that waits for the turns."""
    if not session.arrivals:
        return False
    first = session.arrivals[0]
    return first.recovered and first.attempt < MAX_ATTEMPTS

"""The state of one session. The loops that work on it are in `loops`."""

import asyncio

from chatspan.core.agent.history.recent import History
from chatspan.core.agent.run import Run
from chatspan.core.base.outcomes import Outcome
from chatspan.core.base.progress import Progress
from chatspan.core.store import Store
from chatspan.sdk import InboundEvent

from .item import InboxItem
from .limiter import TurnLimiter


class Session:
    """Its history, its running run, and two queues.

    A row first stands in `arrivals`, where rows are taken in one by one. If it needs a turn it moves on to `waiting`,
    where turns run one by one. The queues advance side by side, so a command is answered while a turn is running.
    """

    def __init__(self, key: str, store: Store, limiter: TurnLimiter, progress: Progress) -> None:
        self.key = key
        self.history = History(store, key)
        self.open = 0
        """How many of its rows are unfinished."""
        self.arrivals: list[InboxItem] = []
        """Not yet taken in. The first stays here while it is being taken in, so that a stop finds it."""
        self.waiting: list[InboxItem] = []
        """Taken in, and in line for a turn."""
        self.run: Run | None = None
        self.item_in_turn: InboxItem | None = None
        """The row that has left `waiting` for its turn."""
        self.joined: list[InboxItem] = []
        """The further rows that have left `waiting` to be answered by the same run."""
        self.parked = 0
        """How many approvals the running turn is waiting for."""
        self.ended = False
        """Plugins were told of its end at a reload, though a turn that was running may have saved it since."""
        self.expiring = False
        """Its conversation is being ended before a turn, and the intake must wait for that."""
        self.overheard = 0
        """How many unaddressed messages it has stored."""
        self.told_full_at = float("-inf")
        """When the chat was last told that the backlog is full, by the monotonic clock."""
        self.intake_loop: asyncio.Task[None] | None = None
        self.turn_loop: asyncio.Task[None] | None = None
        self._store = store
        self._limiter = limiter
        self._progress = progress

    @property
    def is_parked(self) -> bool:
        """It has nothing to do until an approver answers."""
        return bool(self.parked) and self.intake_loop is None

    @property
    def is_working(self) -> bool:
        return bool(self.intake_loop or (self.turn_loop and not self.parked))

    @property
    def has_turns(self) -> bool:
        """A turn is running or in line."""
        return bool(self.waiting or self.turn_loop)

    def drop_history(self) -> None:
        """Have the history read again at its next use, since the store may differ from what is in memory."""
        self.history = History(self._store, self.key)

    def queue(self, item: InboxItem) -> None:
        """Put a row in line for its turn."""
        self.waiting.append(item)
        if self.run and self.run.mode == "interrupt" and self.run.may_join(item):
            self.run.interrupt()

    def next_waiting(self) -> InboxItem | None:
        return self.waiting[0] if self.waiting else None

    def take_waiting(self) -> None:
        """The running run takes over the first row in line."""
        self.joined.append(self.waiting.pop(0))

    def start_run(self, run: Run) -> None:
        """Make the run known, so that a stop or a newer message can reach it. The end of the turn undoes this."""
        self.run = run

    def end_turn(self) -> None:
        self.run = None
        self.item_in_turn = None
        self.joined.clear()

    def stop(self, outcome: Outcome, sender_id: str | None = None) -> bool:
        """End the running turn and those in line: one sender's, or all. Says whether there was any."""
        found = False
        not_begun = [*self.arrivals, *self.waiting]
        if self.item_in_turn and not self.run and not self.item_in_turn.is_command:
            not_begun.append(self.item_in_turn)  # its journal is still being read
        for item in not_begun:
            event = item.body
            if isinstance(event, InboundEvent) and sender_id in (None, event.sender.id) and not item.control:
                item.stopped = True
                if not event.content.startswith("/"):
                    found = True
        if self.run:
            person = self.run.ctx.on_behalf_of
            if sender_id is None or (person and person.id == sender_id):
                self.run.stop(outcome)
                found = True
        return found

    def pause_for_approval(self) -> None:
        """A turn that waits for approval must not block other chats, so a last attempt stops running alone."""
        if self.item_in_turn:
            self.item_in_turn.uncount_last_attempt(self._store)
        self._limiter.wake_waiters(self)
        self._progress.notify()

    async def resume_after_approval(self) -> None:
        """Another session's last attempt may have begun meanwhile, and that must be left to run alone."""
        await self._progress.until(lambda: self._limiter.exclusive in (None, self))
        if self.item_in_turn:
            await self.item_in_turn.count_attempt(self._store)

"""Keeping replies in order. Each chat or thread has a lane, which sends one reply at a time and waits for no other."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from chatspan.core.accounts.account import Accounts
from chatspan.core.base.progress import Progress
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import Tasks
from chatspan.sdk import Address, Rejected

from .dropping import REASONS, ReplyDropped
from .ending import Endings, Report, Result
from .part_sender import PartSender
from .retries import AccountReplaced
from .send_job import SendJob

log = logging.getLogger("chatspan")


@dataclass(eq=False, repr=False)
class Lanes:
    """A lane and its task exist only while it has jobs. The job that is being sent stays at its head."""

    accounts: Accounts
    secrets: Secrets
    progress: Progress
    tasks: Tasks
    sender: PartSender
    endings: Endings
    dispatch_again: Callable[[SendJob], Awaitable[None]]

    def __post_init__(self) -> None:
        self._lanes: dict[Address, deque[SendJob]] = {}
        self.open = 0
        """The jobs that have not ended. One that has left its lane counts until its `message_sent` handlers return."""
        self.open_by_account: Counter[str] = Counter()

    def __iter__(self) -> Iterator[SendJob]:
        for lane in self._lanes.values():
            yield from lane

    def jobs_for(self, to: Address) -> Sequence[SendJob]:
        return self._lanes.get(to, ())

    def add(self, job: SendJob) -> None:
        to = job.item.to
        self.open += 1
        self.open_by_account[to.account_id] += 1
        if lane := self._lanes.get(to):
            lane.append(job)
        else:
            lane = self._lanes[to] = deque([job])
            self.tasks.spawn(self._run(to, lane))

    async def _run(self, to: Address, lane: deque[SendJob]) -> None:
        while lane:
            job = lane[0]
            try:
                report = await self._deliver(job, lane)
            except asyncio.CancelledError:
                job.release()
                raise
            except Exception:
                # `_deliver` makes a dead letter of any other failure, so here the store has refused even that.
                log.exception("The end of delivery %s could not be stored; the next start takes it up", job.id)
                report = None
            lane.popleft()
            if not lane:
                del self._lanes[to]  # from here on, a new job gets a new lane
            if report is None:
                self._count_as_ended(to)
            elif lane:
                self.tasks.spawn(self._await_report(to, report))
            else:
                await self._await_report(to, report)  # the last one holds up nothing, so it needs no task of its own

    async def _deliver(self, job: SendJob, lane: deque[SendJob]) -> Report | None:
        """Send the job, and end its row according to how that went."""
        result: Result = "dead"
        error = None
        try:
            if job.item.pending_hooks:
                await self.dispatch_again(job)
                return None
            account = self.accounts.get(job.item.to.account_id)
            if account is None:
                raise Rejected("its account is no longer configured")
            await self.sender.send(job, account)
            result = "sent"
        except AccountReplaced:
            return await self._deliver(job, lane)
        except ReplyDropped:
            assert job.dropped
            result = "dropped"
            error = REASONS[job.dropped]
        except Rejected as rejection:
            error = self.secrets.storable(rejection) or "rejected"
            # If the text alone was refused too, the files and buttons were not the cause, and a retry needs them.
            job.item = job.before_fallback or job.item
        except Exception as failure:
            log.exception("Delivery %s has failed", job.id)
            error = f"the delivery failed: {self.secrets.describe(failure)}"
        if len(lane) > 1:
            _tell_apart(job, lane[1])
        return await self.endings.end(job, result, error)

    async def _await_report(self, to: Address, report: Report) -> None:
        try:
            await report
        finally:
            self._count_as_ended(to)

    def _count_as_ended(self, to: Address) -> None:
        self.open -= 1
        self.open_by_account[to.account_id] -= 1
        self.progress.notify()


def _tell_apart(job: SendJob, following: SendJob) -> None:
    """If the following reply begins with the text that this one ended with, store which message it follows.

    After a crash, an adapter that looks for that reply in the chat would otherwise take this one for it.
    """
    sent = len(job.receipts)
    parts = following.item.parts
    if parts and 0 < sent <= len(job.item.parts) and parts[0].text == job.item.parts[sent - 1].text:
        first = parts[0].replace(follows=job.receipts[-1])
        following.save_item(following.item.replace(parts=(first, *parts[1:])))

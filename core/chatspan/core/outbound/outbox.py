"""The outbox: a reply is stored, then sent. Each chat or thread has a lane, and lanes do not wait for each other."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import TYPE_CHECKING

import msgspec

from chatspan.core.base import clock
from chatspan.core.base.tasks import Tasks
from chatspan.core.store import Batch, Commit, Row
from chatspan.sdk import Address

from .dropping import DELETED, STOP_MARK, STOPPED, Drops, is_reply_to
from .item import UNREADABLE, OutboxItem, decode_item
from .send_job import SendJob

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

log = logging.getLogger("chatspan")

_STOPS_KEPT = 1000

_ADD = Batch(
    """INSERT INTO outbox (id, account_id, chat_id, send_key, holder, claims, body, stored_at, state)
    VALUES {rows} ON CONFLICT DO NOTHING""",
    "(?, ?, ?, ?, ?, ?, ?, ?, 'open')",
    present=Batch("SELECT id FROM outbox WHERE id IN ({rows})"),
)
_ADD_DEAD = """INSERT INTO outbox (id, account_id, chat_id, send_key, holder, claims, body, stored_at, state, error)
    VALUES (?, ?, ?, ?, '', 0, ?, ?, 'dead', ?) ON CONFLICT DO NOTHING"""
_ADD_FILE = "INSERT INTO files (outbox_id, ordinal, data) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_UNREADABLE = "UPDATE outbox SET state = 'dead', error = ? WHERE id = ? AND state = 'open'"
CLAIMED_COLUMNS = """id, claims, stored_at, retried_at, error, body,
    coalesce((SELECT so_far FROM receipts WHERE outbox_id = outbox.id), outbox.receipts)"""

_encode = msgspec.json.Encoder().encode


class Outbox:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._lanes: dict[Address, deque[SendJob]] = {}
        self.tasks = Tasks()
        self.open = 0
        """Deliveries in memory that have not ended."""
        self.open_by_account: Counter[str] = Counter()
        self.worked_at: dict[str, float] = {}
        """For each account, when its latest successful call began, by `perf_counter`."""
        self.drops = Drops(runtime.store)
        self.stop_count = 0
        self._latest_stops: deque[tuple[int, Address, str | None]] = deque(maxlen=_STOPS_KEPT)
        self.corrections: list[Callable[[Commit, OutboxItem, str, str], object]] = []
        """Told when a chat got other words than its history holds, with the commit that ends the delivery, the
        parcel, the text that the history holds for it, and the text that has arrived."""

    def add(self, commit: Commit, parcel: OutboxItem, key: str | None) -> int:
        """Store the parcel with this commit, and then send it."""
        runtime, to = self._runtime, parcel.to
        id = runtime.store.ids.next()
        parcel = parcel.replace(stored_at=(now := clock.stamp()))
        if parcel.has_files:
            parcel = _put_files_aside(commit, id, parcel)
        # With several nodes it goes by way of the store, or it could overtake a reply that another one stored.
        if not runtime.store.shared and runtime.placement.sends_for(to.account_id):
            commit.add(_ADD, id, to.account_id, to.chat_id, key, runtime.placement.holder, 1, _encode(parcel), now)
            commit.then(self._stored, commit, id, parcel)
        else:
            commit.add(_ADD, id, to.account_id, to.chat_id, key, "", 0, _encode(parcel), now)
            runtime.store.announce(commit, "outbox")
        return id

    def add_dead(self, commit: Commit, parcel: OutboxItem, why: str, key: str | None) -> int:
        id = self._runtime.store.ids.next()
        log.error("A reply to %s:%s is a dead letter (%s): %s", parcel.to.account_id, parcel.to.chat_id, id, why)
        commit.add(_ADD_DEAD, id, parcel.to.account_id, parcel.to.chat_id, key, _encode(parcel), clock.stamp(), why)
        return id

    def correct_history(self, commit: Commit, parcel: OutboxItem, delivered: str) -> None:
        before = parcel.content if parcel.remembered is None else parcel.remembered
        if parcel.history_key is None or delivered == before:
            return
        for listener in self.corrections:
            try:
                listener(commit, parcel, before, delivered)
            except Exception:
                log.exception("The history of %s could not be corrected", parcel.history_key)

    def resume(self, rows: Iterable[Row]) -> None:
        """Take over rows, as `CLAIMED_COLUMNS`, that another process stored or left unfinished."""
        for id, claims, stored_at, retried_at, error, body, stored_receipts in sorted(rows):
            self._runtime.store.ids.follow(id)
            try:
                parcel = decode_item(body).replace(stored_at=stored_at or clock.stamp())
                receipts = msgspec.json.decode(stored_receipts or b"[]", type=list[str])
            except UNREADABLE as problem:
                why = f"its stored form cannot be read: {self._runtime.secrets.describe(problem)}"
                log.error("A reply is a dead letter (%s): %s", id, why)
                self._runtime.store.write(_UNREADABLE, why, id)
                continue
            courier = SendJob(self._runtime, id, parcel)
            # Only a lane's first unsent parcel can have been on its way when its holder died.
            lane = self._lanes.get(parcel.to)
            in_doubt = claims > 1 and (not lane or lane[-1].is_sent)
            courier.resume(receipts, retried_at, in_doubt=in_doubt)
            if error == STOP_MARK:
                courier.drop(STOPPED)
            self._enqueue(courier)

    async def stop(self, at: Address, sender_id: str | None) -> bool:
        """Drop what is unsent of one sender's replies in this chat or thread, or anyone's. Says if there was any."""
        self.stop_count += 1
        self._latest_stops.append((self.stop_count, at, sender_id))
        # Those in memory are told first, since a part or two could leave while the store answers.
        here = [courier for courier in self._lanes.get(at, ()) if is_reply_to(courier.parcel, sender_id)]
        for courier in here:
            courier.drop(STOPPED)
        return bool(await self.drops.mark_stopped(at, sender_id) or here)

    def is_stopped_since(self, stop_count: int, parcel: OutboxItem) -> bool:
        """For a reply that was still in the hooks, where `stop` could not find it."""
        return any(
            number > stop_count and at == parcel.to and is_reply_to(parcel, sender_id)
            for number, at, sender_id in self._latest_stops
        )

    def abandon(self, ids: Collection[int]) -> None:
        """These rows have been erased with their session, so nothing more of them is sent."""
        erased = set(ids)
        for lane in self._lanes.values():
            for courier in lane:
                if courier.id in erased:
                    courier.drop(DELETED)

    def is_busy(self, to: Address) -> bool:
        return to in self._lanes

    def is_full(self, to: Address) -> bool:
        lane = self._lanes.get(to, ())
        if lane and lane[0].parcel.unguarded:
            return False  # it is being dispatched anew, and would wait for itself
        return (
            len(lane) >= self._runtime.setup.config.limits.chat_outbox
        ) or self._runtime.placement.is_full_elsewhere(to)

    async def room(self, to: Address) -> None:
        await self._runtime.until(lambda: not self.is_full(to))

    def _stored(self, commit: Commit, id: int, parcel: OutboxItem) -> None:
        if id not in commit.skipped:
            self._enqueue(SendJob(self._runtime, id, parcel))

    def _enqueue(self, courier: SendJob) -> None:
        self.open += 1
        key = courier.parcel.to
        self.open_by_account[key.account_id] += 1
        if key in self._lanes:
            self._lanes[key].append(courier)
        else:
            self._lanes[key] = deque([courier])
            self.tasks.spawn(self._run_lane(key))

    async def _run_lane(self, to: Address) -> None:
        lane = self._lanes[to]
        while lane:
            try:
                report = await lane[0].deliver(lane)
            except asyncio.CancelledError:
                lane[0].put_down()
                raise
            except Exception:
                # `deliver` makes a dead letter of any other failure, so here the store has refused even that.
                log.exception("The end of delivery %s could not be stored; the next start takes it up", lane[0].id)
                report = None
            lane.popleft()
            if lane and report:
                self.tasks.spawn(self._end(to, report))
            elif lane:
                await self._end(to, None)
        del self._lanes[to]
        await self._end(to, report)  # the last one holds up nothing, so it needs no task of its own

    async def _end(self, to: Address, report: Awaitable[None] | None) -> None:
        try:
            if report:
                await report
        finally:
            self.open -= 1
            self.open_by_account[to.account_id] -= 1
            self._runtime.progressed()


def _put_files_aside(commit: Commit, id: int, parcel: OutboxItem) -> OutboxItem:
    """A waiting parcel must not keep megabytes in memory."""
    for position, file in enumerate(file for part in parcel.parts for file in part.files):
        if file.data:
            commit.add(_ADD_FILE, id, position, file.data)
    parts = (part.replace(files=tuple(file.replace(data=None) for file in part.files)) for part in parcel.parts)
    return parcel.replace(parts=tuple(parts))

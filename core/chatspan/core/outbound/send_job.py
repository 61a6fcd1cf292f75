"""Delivering one parcel: the only retry layer, with a receipt after every part."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from chatspan.core.base import clock
from chatspan.core.base.deadline import isolated
from chatspan.core.base.tasks import back_off
from chatspan.core.base.trace import Trace
from chatspan.core.store import Batch
from chatspan.sdk import Address, MarkupRejected, MessageSent, NotSent, Part, Rejected, hooks

from . import fallbacks
from .dispatch import dispatch
from .dropping import DELETED, STOP_MARK, STOPPED
from .item import OutboxItem

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

log = logging.getLogger("chatspan")

T = TypeVar("T")

SEND_SECONDS = 120
MAX_UNKNOWN_SENDS = 12
_QUICK_UNKNOWN_SENDS = 5
_STRETCH = 1.5
"""After the quick tries each wait is three times the last, so that the twelve together outlast an hour's outage."""

# Until the end they are kept apart, or each receipt would rewrite a row that holds the whole reply.
_RECEIPTS = Batch(
    """INSERT INTO receipts (outbox_id, so_far) VALUES {rows}
    ON CONFLICT (outbox_id) DO UPDATE SET so_far = excluded.so_far""",
    "(?, ?)",
)
_DROP_RECEIPTS = Batch("DELETE FROM receipts WHERE outbox_id IN ({rows})")
# Setting the id makes SQLite move the row. Shrunk in place, it would keep the page that its body had filled.
_DONE = Batch(
    """WITH new (id, receipts, trace) AS (VALUES {rows})
    UPDATE outbox SET id = new.id, state = 'done', body = NULL, error = NULL, receipts = new.receipts, trace = new.trace
    FROM new WHERE outbox.id = new.id AND outbox.body IS NOT NULL""",
    "(CAST(? AS BIGINT), CAST(? AS BLOB), CAST(? AS BLOB))",
)
# A row that is not open has been erased with its session, and no write may bring its words back.
_STILL_OPEN = "id = ? AND state = 'open'"
_DEAD = f"UPDATE outbox SET state = 'dead', receipts = ?, error = ?, doubt_since = ?, trace = ? WHERE {_STILL_OPEN}"
_DROPPED = f"UPDATE outbox SET state = 'done', body = NULL, receipts = ?, error = ?, trace = ? WHERE {_STILL_OPEN}"
_FAILED = f"UPDATE outbox SET error = ?, trace = ? WHERE {_STILL_OPEN} AND coalesce(error, '') <> '{STOP_MARK}'"
_UNTOUCHED = "UPDATE outbox SET claims = 0 WHERE id = ?"
_REWRITE = f"UPDATE outbox SET body = ? WHERE {_STILL_OPEN}"
_FILE = "SELECT data FROM files WHERE outbox_id = ? AND ordinal = ?"
_DROP_FILES = "DELETE FROM files WHERE outbox_id = ?"

_encode = msgspec.json.Encoder().encode


class _AccountReplaced(Exception):
    """A reload has changed or removed the account since the delivery began."""


class _GivenUp(Rejected):
    """The gateway has given up, so the platform has said nothing against the part's files or buttons."""


class _Dropped(Exception):
    """The rest of the reply is not wanted; see `SendJob.drop`."""


class SendJob:
    def __init__(self, runtime: "Runtime", id: int, parcel: OutboxItem) -> None:
        self._runtime, self.id, self.parcel = runtime, id, parcel
        self._since = parcel.stored_at
        self._receipts: list[str] = []
        self._receipts_apart = False
        self._doubt_since: float | None = None
        self._trace = Trace(id, parcel.ctx.trace_id)
        self._dropped: str | None = None
        self._drops_seen = runtime.outbox.drops.announcements()
        self._woken: asyncio.Event | None = None
        self._before_fallback: OutboxItem | None = None
        """The parcel as it was when the platform first refused the present part."""

    def resume(self, receipts: list[str], retried_at: float | None, *, in_doubt: bool) -> None:
        self._receipts, self._receipts_apart = receipts, bool(receipts)
        self._since = retried_at or self.parcel.stored_at
        self._doubt_since = min(self.parcel.stored_at, clock.earliest()) if in_doubt else None

    def put_down(self) -> None:
        """At a stop. Unless a send is in doubt, spare the next holder from supposing that one is."""
        if self._doubt_since is None:
            self._runtime.store.write(_UNTOUCHED, self.id)

    def drop(self, reason: str) -> None:
        """Send no further part. One that is on its way is not cut short, so that its receipt is known."""
        if self._dropped != DELETED:
            self._dropped = reason
        if self._woken:
            self._woken.set()

    @property
    def is_sent(self) -> bool:
        return len(self._receipts) >= len(self.parcel.parts)

    async def deliver(self, lane: Sequence["SendJob"]) -> Coroutine[Any, Any, None] | None:
        """Send all that has no receipt yet. What is returned reports the end, and need not hold up the lane."""
        error = None
        try:
            if self.parcel.unguarded:
                await self._raise_if_dropped()
                await self._dispatch_anew()
                return None
            if self.parcel.to.account_id not in self._runtime.accounts:
                raise Rejected("its account is no longer configured")
            self.account = self._runtime.accounts[self.parcel.to.account_id]
            if self.parcel.to.chat_id in self.account.access.moved_to:
                self.parcel = self.parcel.without_message_ids()
            await self._send_all()
        except _AccountReplaced:
            return await self.deliver(lane)
        except _Dropped:
            error = self._dropped
        except Rejected as rejection:
            error = self._runtime.secrets.storable(rejection) or "rejected"
            # If the text alone was refused too, the files and buttons were not the cause, and a retry needs them.
            self.parcel = self._before_fallback or self.parcel
        except Exception as failure:
            log.exception("Delivery %s has failed", self.id)
            error = f"the delivery failed: {self._runtime.secrets.describe(failure)}"
        if len(lane) > 1 and 0 < len(self._receipts) <= len(self.parcel.parts):
            lane[1]._follow(self.parcel.parts[len(self._receipts) - 1], self._receipts[-1])
        if hooks.message_sent in self._runtime.setup.registry.handlers and (self.parcel.parts or self.parcel.reaction):
            if self._receipts:
                await self._store_receipts()
            return self._report(error)
        await self._close(error)
        return None

    def _follow(self, previous: Part, message_id: str) -> None:
        """If it begins as the last reply ended, store that, or after a crash one could be taken for the other."""
        parts = self.parcel.parts
        if parts and parts[0].text == previous.text:
            self._rewrite(parts=(parts[0].replace(follows=message_id), *parts[1:]))

    async def _send_all(self) -> None:
        account, receipts = self.account, self._receipts
        try:
            if self.parcel.unanswered:
                found = str(await self._insist("send", account.channel.send, self.parcel.unanswered))
                await self._rewrite(previews=(*self.parcel.previews, found), unanswered=None)
            if self.parcel.reaction and account.reactions and not receipts:
                await self._optional("react", account.reactions.react, *self.parcel.reaction)
            await self._send_parts()
        except _Dropped:
            await self._delete_previews()
            raise
        if self.parcel.previews:
            await self._delete_previews()
        if self.parcel.pin and account.pins and receipts:
            await self._optional("pin", account.pins.pin, receipts[0])

    async def _send_parts(self) -> None:
        receipts = self._receipts
        while (index := len(receipts)) < len(self.parcel.parts):
            try:
                receipts.append(await self._send_part(index))
            except _GivenUp:
                raise
            except Rejected as rejection:
                await self._fall_back(index, rejection)
                continue
            self._doubt_since = self._before_fallback = None
            if len(receipts) < len(self.parcel.parts) or self.parcel.pin or self.parcel.previews:
                await self._store_receipts()

    async def _delete_previews(self) -> None:
        if self.account.edits:
            for message_id in self.parcel.previews:
                if message_id not in self._receipts:
                    await self._optional("delete", self.account.edits.delete, message_id)

    async def _send_part(self, index: int) -> str:
        account, previews = self.account, self.parcel.previews
        part = self.parcel.parts[index].replace(nonce=f"{self.id:x}-{index:x}")
        # After one part was sent anew, editing an older preview would put the text out of order.
        in_place = index < len(previews) and list(previews[:index]) == self._receipts
        if in_place and account.edits and not part.files:
            try:
                await self._insist("edit", account.edits.edit, previews[index], part)
                return previews[index]
            except MarkupRejected:
                raise
            except Rejected:
                pass  # the preview is gone
        send = account.channel.send
        if part.files and account.uploads:
            send, part = account.uploads.send_files, await self._with_file_data(part, index)
        elif part.keys and account.buttons:
            send = account.buttons.send_buttons

        def attempt(to: Address) -> Coroutine[Any, Any, str]:
            if self._doubt_since is None:
                return send(to, part)
            if not (account.settings.resend_unknown or account.channel.limits.idempotent):
                raise _GivenUp("it may have arrived, and `resend_unknown` is off")
            follows = self._receipts[-1] if self._receipts else part.follows
            return send(to, part.replace(maybe_sent_since=self._doubt_since, follows=follows))

        return str(await self._insist("send", attempt))

    async def _insist(self, action: str, call: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """Make a paced call until it works, or raise `Rejected`."""
        runtime, account, to = self._runtime, self.account, self.parcel.to
        failures = unknown = 0
        problem = "the gateway was not running"
        says_more = action not in ("delete", "pin")
        expires_at = self._since + runtime.setup.config.limits.max_age_hours * 3600
        while time.time() <= expires_at or not await clock.has_passed(expires_at):
            if says_more and self._dropped:
                raise _Dropped
            places = await account.pace(to, self.parcel.direct)
            if runtime.accounts.get(account.id) is not account:
                raise _AccountReplaced
            began = perf_counter()
            try:
                if says_more:
                    await self._raise_if_dropped()
                result = await isolated(SEND_SECONDS, call(account.current_address(to), *args))
            except _Dropped:
                raise
            except Rejected as error:
                self._trace.add(action, "rejected", runtime.secrets.storable(error), began)
                raise
            except Exception as error:
                if not isinstance(error, NotSent):
                    self._doubt_since = self._doubt_since or clock.earliest() - (perf_counter() - began)
                failures += 1
                problem, wait = runtime.secrets.describe(error), back_off(failures)
                if isinstance(error, NotSent):
                    wait = error.retry_after or wait
                    outcome = "rate limited" if error.retry_after else "not sent"
                else:
                    outcome = "unknown"
                    if not account.health():  # an outage says nothing against this reply, so it is waited out
                        unknown += 1
                self._trace.add(action, outcome, problem, began)
                log.warning("%s: a %s to %s: %s (%s)", account.id, action, to.chat_id, outcome, problem)
            else:
                self._trace.add(action, "sent", "", began)
                runtime.outbox.worked_at[account.id] = began
                return result
            finally:
                account.pacer.give_back(places)
            if unknown >= MAX_UNKNOWN_SENDS:
                raise _GivenUp(f"{unknown} tries had no clear answer, and it may have arrived: {problem}")
            # For `chatspan why`, while it is still open.
            noted = runtime.store.write(_FAILED, f"{outcome} ({problem})", _encode(self._trace.steps), self.id)
            await asyncio.gather(noted, self._sleep(wait) if says_more else asyncio.sleep(wait))
            if outcome == "unknown":
                stretch = _STRETCH ** max(0, unknown - _QUICK_UNKNOWN_SENDS)
                counted_since = None if account.health() else began
                await self._sit_out_trouble(back_off(failures, math.inf) * stretch - wait, wait, counted_since)
        raise _GivenUp(f"not delivered within limits.max_age_hours: {problem}")

    async def _sit_out_trouble(self, seconds: float, step: float, counted_since: float | None) -> None:
        """Each unclear try may show a double, so they thin out until there is a sign that the platform works.

        If the account reported trouble, that sign is its end. If it did not, sending alone may be down, and the
        sign is another call that has worked since the try at `counted_since`.
        """
        account, ends = self.account, time.monotonic() + seconds
        while (
            not self._dropped and self._runtime.accounts.get(account.id) is account and time.monotonic() + step < ends
        ):
            if account.health():
                counted_since = None
            elif counted_since is None or self._runtime.outbox.worked_at.get(account.id, 0) > counted_since:
                return
            await self._sleep(step)

    async def _optional(self, action: str, call: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        try:
            await self._insist(action, call, *args)
        except Rejected as error:
            log.warning("%s: could not %s in %s: %s", self.account.id, action, self.parcel.to.chat_id, error)

    async def _fall_back(self, index: int, rejection: Rejected) -> None:
        """Put something simpler in place of a refused part, or raise if there is nothing simpler."""
        parcel, limits = self.parcel, self.account.channel.limits
        old, is_markup = parcel.parts[index], isinstance(rejection, MarkupRejected)
        new = fallbacks.without_markup(old, limits) if is_markup else []
        if not new:
            new = fallbacks.without_extras(old, limits)
            if not new:
                raise Rejected("the platform refused the text even without formatting") if is_markup else rejection
            self._before_fallback = self._before_fallback or parcel
            what = "a file" if old.files else "a button"
            log.warning(
                "%s: a message with %s to %s was refused: %s", self.account.id, what, parcel.to.chat_id, rejection
            )
        refused = parcel.files_refused + len(old.files) - sum(len(part.files) for part in new)
        await self._rewrite(parts=(*parcel.parts[:index], *new, *parcel.parts[index + 1 :]), files_refused=refused)

    async def _raise_if_dropped(self) -> None:
        drops = self._runtime.outbox.drops
        if not self._dropped and self._drops_seen != (announcements := drops.announcements()):
            self._drops_seen = announcements
            if reason := await drops.reason_for(self.id):
                self.drop(reason)
            await self._runtime.placement.confirm()  # the read may have outlasted this node's lease
        if self._dropped:
            raise _Dropped

    async def _sleep(self, seconds: float) -> None:
        """A `drop` ends it early."""
        if not self._dropped:
            self._woken = asyncio.Event()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._woken.wait()

    async def _with_file_data(self, part: Part, index: int) -> Part:
        position = self.parcel.files_refused + sum(len(earlier.files) for earlier in self.parcel.parts[:index])
        files = []
        for offset, file in enumerate(part.files):
            rows = await self._runtime.store.query(_FILE, self.id, position + offset)
            files.append(file.replace(data=rows[0][0]) if rows else file)
        return part.replace(files=tuple(files))

    async def _report(self, error: str | None) -> None:
        parcel, scope = self.parcel, self._runtime.scope(self._trace, f"sent{self.id}")
        event = MessageSent(
            not error, parcel.content, parcel.to, parcel.origin, str(self.id), tuple(self._receipts), error
        )
        await scope.observe(hooks.message_sent, event, parcel.ctx.replace(host=scope))
        self._close(error)  # nothing waits on it: the receipts are stored

    def _rewrite(self, **changes: Any) -> asyncio.Future[Any]:
        self.parcel = self.parcel.replace(**changes)
        return self._runtime.store.write(_REWRITE, _encode(self.parcel), self.id)

    def _store_receipts(self) -> asyncio.Future[Any]:
        self._receipts_apart = True
        return self._runtime.store.write(_RECEIPTS, self.id, _encode(self._receipts))

    def _close(self, error: str | None) -> asyncio.Future[Any]:
        commit, to = self._runtime.store.commit(), self.parcel.to
        if self._receipts_apart:
            commit.add(_DROP_RECEIPTS, self.id)
        if self.parcel.history_key and (error or self.parcel.remembered is not None) and self._dropped != DELETED:
            delivered = self.parcel.text_of_first(len(self._receipts))
            self._runtime.outbox.correct_history(commit, self.parcel, delivered)
            self.parcel = self.parcel.replace(remembered=delivered)
        if error in (STOPPED, DELETED):
            commit.add(_DROPPED, _encode(self._receipts), f"dropped: {error}", _encode(self._trace.steps), self.id)
            commit.add(_DROP_FILES, self.id)
        elif error:
            commit.add(_REWRITE, _encode(self.parcel), self.id)
            log.error("A reply to %s:%s is a dead letter (%s): %s", to.account_id, to.chat_id, self.id, error)
            commit.add(_DEAD, _encode(self._receipts), error, self._doubt_since, _encode(self._trace.steps), self.id)
        else:
            commit.add(_DONE, self.id, _encode(self._receipts), _encode(self._trace.steps))
            if self.parcel.has_files:
                commit.add(_DROP_FILES, self.id)
        return commit.then(self._runtime.delivered, self.id, self.parcel, self._trace, error).apply()

    async def _dispatch_anew(self) -> None:
        assert self.parcel.unguarded
        commit, scope = self._runtime.store.commit(), self._runtime.scope(self._trace)
        ctx = self.parcel.ctx.replace(host=scope)
        await dispatch(
            scope, ctx, self.parcel.unguarded, commit, history_key=self.parcel.history_key, retry=self.parcel
        )
        await commit.add(_DONE, self.id, b"[]", _encode(self._trace.steps)).apply()

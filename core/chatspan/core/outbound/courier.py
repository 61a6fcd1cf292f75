"""Delivering one parcel: the only retry layer, with a receipt after every part."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from chatspan.core import clock
from chatspan.core.deadline import FAILURES, raise_if_cancelled, within
from chatspan.core.store import Batch
from chatspan.core.tasks import back_off
from chatspan.core.telemetry.trace import Trace
from chatspan.sdk import Address, MarkupRejected, MessageSent, NotSent, Part, Rejected, hooks, markdown

from .dispatch import dispatch
from .parcel import Parcel
from .parts import cut

if TYPE_CHECKING:
    from chatspan.core.runtime import Runtime

log = logging.getLogger("chatspan")

T = TypeVar("T")

SEND_SECONDS = 120
MAX_UNKNOWN_SENDS = 12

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
    FROM new WHERE outbox.id = new.id""",
    "(CAST(? AS BIGINT), CAST(? AS BLOB), CAST(? AS BLOB))",
)
_DEAD = "UPDATE outbox SET state = 'dead', receipts = ?, error = ?, doubt_since = ?, trace = ? WHERE id = ?"
_FAILED = "UPDATE outbox SET error = ?, trace = ? WHERE id = ?"
_UNTOUCHED = "UPDATE outbox SET claims = 0 WHERE id = ?"
_REWRITE = "UPDATE outbox SET body = ? WHERE id = ?"
_FILE = "SELECT data FROM files WHERE outbox_id = ? AND ordinal = ?"
_DROP_FILES = "DELETE FROM files WHERE outbox_id = ?"

_encode = msgspec.json.Encoder().encode


class _AccountReplaced(Exception):
    """A reload has changed or removed the account since the delivery began."""


class Courier:
    def __init__(self, runtime: "Runtime", id: int, parcel: Parcel) -> None:
        self._runtime, self.id, self.parcel = runtime, id, parcel
        self._since = parcel.stored_at
        self._receipts: list[str] = []
        self._receipts_apart = False
        self._doubt_since: float | None = None
        self._trace = Trace(id, parcel.ctx.trace_id)

    def resume(self, receipts: list[str], retried_at: float | None, *, in_doubt: bool) -> None:
        self._receipts, self._receipts_apart = receipts, bool(receipts)
        self._since = retried_at or self.parcel.stored_at
        self._doubt_since = min(self.parcel.stored_at, clock.earliest()) if in_doubt else None

    def put_down(self) -> None:
        """At a stop. Unless a send is in doubt, spare the next holder from supposing that one is."""
        if self._doubt_since is None:
            self._runtime.store.write(_UNTOUCHED, self.id)

    @property
    def is_sent(self) -> bool:
        return len(self._receipts) >= len(self.parcel.parts)

    async def deliver(self, lane: Sequence["Courier"]) -> Coroutine[Any, Any, None] | None:
        """Send all that has no receipt yet. What is returned reports the end, and need not hold up the lane."""
        if self.parcel.unguarded:
            await self._dispatch_anew()
            return None
        error = None
        try:
            if self.parcel.to.account_id not in self._runtime.accounts:
                raise Rejected("its account is no longer configured")
            self.account = self._runtime.accounts[self.parcel.to.account_id]
            if self.parcel.to.chat_id in self.account.access.moved_to:
                self.parcel = self.parcel.without_message_ids()
            await self._send_parts()
        except _AccountReplaced:
            return await self.deliver(lane)
        except Rejected as rejection:
            error = self._runtime.secrets.storable(rejection) or "rejected"
        if len(lane) > 1 and self._receipts:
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

    async def _send_parts(self) -> None:
        account, receipts = self.account, self._receipts
        if self.parcel.unanswered:
            found = str(await self._insist("send", account.channel.send, self.parcel.unanswered))
            await self._rewrite(previews=(*self.parcel.previews, found), unanswered=None)
        if self.parcel.reaction and account.reactions and not receipts:
            await self._optional("react", account.reactions.react, *self.parcel.reaction)
        while (index := len(receipts)) < len(self.parcel.parts):
            try:
                receipts.append(await self._send_part(index))
            except MarkupRejected:
                await self._make_plain(index)
                continue
            self._doubt_since = None
            if len(receipts) < len(self.parcel.parts) or self.parcel.pin or self.parcel.previews:
                await self._store_receipts()
        if account.edits:
            for message_id in self.parcel.previews:
                if message_id not in receipts:
                    await self._optional("delete", account.edits.delete, message_id)
        if self.parcel.pin and account.pins and receipts:
            await self._optional("pin", account.pins.pin, receipts[0])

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
                raise Rejected("it may have arrived, and `resend_unknown` is off")
            follows = self._receipts[-1] if self._receipts else part.follows
            return send(to, part.replace(maybe_sent_since=self._doubt_since, follows=follows))

        return str(await self._insist("send", attempt))

    async def _insist(self, action: str, call: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """Make a paced call until it works, or raise `Rejected`."""
        runtime, account, to = self._runtime, self.account, self.parcel.to
        failures = unknown = 0
        problem = "the gateway was not running"
        while not await clock.has_passed(self._since + runtime.setup.config.limits.max_age_hours * 3600):
            places = await account.pace(to, self.parcel.direct)
            if runtime.accounts.get(account.id) is not account:
                raise _AccountReplaced
            began = perf_counter()
            try:
                result = await within(SEND_SECONDS, call(account.current_address(to), *args))
            except Rejected as error:
                self._trace.add(action, "rejected", runtime.secrets.storable(error), began)
                raise
            except FAILURES as error:
                if not isinstance(error, NotSent):
                    self._doubt_since = self._doubt_since or time.time() - (perf_counter() - began)
                raise_if_cancelled(error)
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
                return result
            finally:
                account.pacer.give_back(places)
            if unknown >= MAX_UNKNOWN_SENDS:
                raise Rejected(f"{unknown} tries had no clear answer, and it may have arrived: {problem}")
            # For `chatspan why`, while it is still open.
            noted = runtime.store.write(_FAILED, f"{outcome} ({problem})", _encode(self._trace.steps), self.id)
            await asyncio.gather(noted, asyncio.sleep(wait))
            if outcome == "unknown":
                await self._sit_out_trouble(back_off(failures, math.inf) - wait, wait)
        raise Rejected(f"not delivered within limits.max_age_hours: {problem}")

    async def _sit_out_trouble(self, seconds: float, step: float) -> None:
        """Each try that is not counted may still show a double, so they thin out until the account is well."""
        account, ends = self.account, time.monotonic() + seconds
        while account.health() and self._runtime.accounts.get(account.id) is account and time.monotonic() + step < ends:
            await asyncio.sleep(step)

    async def _optional(self, action: str, call: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        try:
            await self._insist(action, call, *args)
        except Rejected as error:
            log.warning("%s: could not %s in %s: %s", self.account.id, action, self.parcel.to.chat_id, error)

    async def _make_plain(self, index: int) -> None:
        parts = self.parcel.parts
        old, plain = parts[index], markdown.literal(parts[index].text)
        if old.tree == plain:
            raise Rejected("the platform refused the text even without formatting")
        new = cut(plain, self.account.channel.limits)
        if old.files:  # the caption is sent apart, since it may have grown
            new.insert(0, Part(text="", tree=markdown.literal(""), files=old.files))
        new[0] = new[0].replace(quote_id=old.quote_id)
        new[-1] = new[-1].replace(keys=old.keys)
        new = [part.replace(silent=old.silent) for part in new]
        await self._rewrite(parts=(*parts[:index], *new, *parts[index + 1 :]))

    async def _with_file_data(self, part: Part, index: int) -> Part:
        position = sum(len(earlier.files) for earlier in self.parcel.parts[:index])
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
        if self.parcel.history_key and (error or self.parcel.remembered is not None):
            delivered = self.parcel.text_of_first(len(self._receipts))
            self._runtime.outbox.correct_history(commit, self.parcel, delivered)
            self.parcel = self.parcel.replace(remembered=delivered)
        if error:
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

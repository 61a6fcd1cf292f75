"""Pausing a tool call until an approver decides."""

import asyncio
import base64
import hashlib
import inspect
import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from chatspan.core.base import clock
from chatspan.core.outbound.dispatch import dispatch
from chatspan.core.plugins.registry import Handler
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit
from chatspan.sdk import Context, Dispatch, RequireApproval, Resolution, ToolCall
from chatspan.sdk.tools import ToolError

from .approvers import direct_chats_of_approvers
from .question import DECIDE, STATE, Asked, Question, decide, wording

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.inbound.session import Session

log = logging.getLogger("chatspan")

_NOT_REACHED = "no approver was reached"
_REFUSALS = {"deny": "An approver denied this call.", "timeout": "Nobody approved this call in time."}

_ADD = """INSERT INTO approvals (id, fingerprint, request, created_at, expires_at, decision, decided_by, decided_at)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"""
_UNDELIVERED = "SELECT 1 FROM outbox WHERE id = ? AND (state <> 'done' OR error IS NOT NULL)"
_DECIDED_BY = "SELECT decided_by FROM approvals WHERE id = ?"
_REMEMBERED = "SELECT id FROM approvals WHERE fingerprint = ? AND decision = 'allow-always' AND revoked_at IS NULL"


class Approvals:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._waiting: dict[asyncio.Event, Session] = {}

    def wake(self) -> None:
        for event, session in self._waiting.items():
            if not event.is_set():
                event.set()
                session.parked -= 1

    def parked_turns(self) -> int:
        return len({session for session in self._waiting.values() if session.parked})

    def may_decide(self, account: "Account", sender_id: str) -> bool:
        named = self._runtime.setup.config.security.approvers
        return f"{account.id}:{sender_id}" in named if named else sender_id in account.access.owners

    async def answer(self, account: "Account", sender_id: str, arguments: str) -> str:
        """`/approve`, typed or pressed."""
        if not self.may_decide(account, sender_id):
            return "Only an approver can decide that."
        words = arguments.lower().split()
        if len(words) != 2:
            return "Write: /approve ID allow-once, allow-always or deny"
        try:
            await decide(self._runtime.store, words[0], words[1], f"{account.id}:{sender_id}")
        except ValueError as error:
            return str(error)
        self.wake()
        return "Denied." if words[1] == "deny" else "Allowed."

    async def require(
        self, session: "Session", ctx: Context, call: ToolCall, request: RequireApproval, note: str, place: str
    ) -> None:
        """Return if the call may run, or raise `ToolError`. A rerun finds the question that it asked before."""
        requester = f"{ctx.account_id}:{ctx.on_behalf_of.id}" if ctx.on_behalf_of else None
        secrets = self._runtime.secrets
        question = Question(
            title=secrets.scrub_text(request.title),
            description=secrets.scrub_text(request.description),
            severity=request.severity,
            allowed_decisions=request.allowed_decisions,
            plugin_id=request.plugin_id,
            tool_name=call.tool_name,
            params=secrets.scrub_json(call.params),
            note=secrets.scrub_text(note),
            requester=requester,
            session_key=ctx.session_key,
        )
        # "Always allow" holds for every call with the same fingerprint.
        asker = requester or ctx.job_id or ctx.trigger
        same_call = (request.plugin_id, call.tool_kind, call.tool_name, asker, call.params, note)
        fingerprint = hashlib.sha256(msgspec.json.encode(same_call, order="sorted")).hexdigest()
        id = _short_id(f"{ctx.run_id}/{place}/{fingerprint}")
        try:
            if not await self._runtime.store.query(STATE, id):
                await self._ask(ctx, id, fingerprint, question, request.timeout_ms / 1000)
            resolution = await self._wait(session, id, request.timeout_ms / 1000)
            await session.go_on()
        except asyncio.CancelledError:
            if not self._runtime.closing:  # at a shutdown it stays open, for the rerun
                self._runtime.store.write(DECIDE, "cancelled", "the run was stopped", time.time(), id)
                self._runtime.in_background(_tell(ctx, request, "cancelled"))
            raise
        Scope.of(ctx).trace.add("approval", id, resolution)
        await _tell(ctx, request, resolution)
        if resolution == "timeout" and request.timeout_behavior == "allow":
            ((remark,),) = await self._runtime.store.query(_DECIDED_BY, id)
            if remark != _NOT_REACHED:  # silence is consent only from someone who was asked
                return
        if resolution not in ("allow-once", "allow-always"):
            raise ToolError(_REFUSALS.get(resolution, "This call needs an approval, and nobody could be asked."))

    async def _ask(self, ctx: Context, id: str, fingerprint: str, question: Question, seconds: float) -> None:
        store = self._runtime.store
        commit = store.commit()
        remembered = "allow-always" in question.allowed_decisions and await store.query(_REMEMBERED, fingerprint)
        decision = decided_by = None
        deliveries: tuple[int, ...] = ()
        if remembered:
            decision, decided_by = "allow-once", f"remembered from {remembered[0][0]}"
        elif not self._has_approvers() or (sent := await self._send_question(ctx, id, question, commit)) is None:
            decision, decided_by = "cancelled", "nobody could be asked"
        else:
            deliveries = sent
            log.info("A call of %s waits for approval %s; see `chatspan approvals list`.", question.tool_name, id)
        request = msgspec.json.encode(Asked(**msgspec.structs.asdict(question), deliveries=deliveries))
        now = clock.stamp()
        decided_at = now if decision else None
        await commit.add(_ADD, id, fingerprint, request, now, now + seconds, decision, decided_by, decided_at).apply()

    def _has_approvers(self) -> bool:
        runtime = self._runtime
        return not runtime.one_shot and bool(
            runtime.setup.config.security.approvers or any(each.access.owners for each in runtime.accounts.values())
        )

    async def _send_question(self, ctx: Context, id: str, question: Question, commit: Commit) -> tuple[int, ...] | None:
        """Gives the ids of the deliveries that go to an approver, or `None` if hooks stopped every one."""
        account = self._runtime.accounts.get(ctx.account_id or "")
        onlookers = []
        if account and ctx.address and ctx.sender and self.may_decide(account, ctx.sender.id):
            places = [ctx.address]
        else:
            places = await direct_chats_of_approvers(self._runtime)
            in_group = ctx.chat is not None and ctx.chat.kind != "direct"
            if in_group and ctx.address and self._runtime.setup.config.security.ask_in_groups:
                onlookers = [ctx.address]
        deliveries = []
        all_stopped = bool(places)
        for to in (*onlookers, *places):
            sent = await dispatch(Scope.of(ctx), ctx, Dispatch(to, (wording(id, question),), "notice"), commit)
            all_stopped = all_stopped and not sent.delivery_ids
            if to in places and sent.message.to == to and sent.delivery_ids and not sent.refused:
                deliveries.append(int(sent.delivery_ids[-1]))
        if all_stopped:
            return None
        if not deliveries:
            log.warning(
                "No approver could be sent approval %s. Have one write to the bot directly, "
                "or decide it with `chatspan approvals`.",
                id,
            )
        return tuple(deliveries)

    async def _has_reached_an_approver(self, request: bytes) -> bool:
        """A delivery with no row was made by a `reply_dispatch` handler."""
        for delivery_id in msgspec.json.decode(request, type=Asked).deliveries:
            if not await self._runtime.store.query(_UNDELIVERED, delivery_id):
                return True
        return False

    async def _wait(self, session: "Session", id: str, seconds: float) -> Resolution:
        store = self._runtime.store
        # The stored expiry is days away if the clock was ahead just when it was asked.
        latest = time.monotonic() + seconds
        while True:
            change = asyncio.Event()
            self._waiting[change] = session
            session.parked += 1
            try:
                ((decision, expires_at, request),) = await store.query(STATE, id)
                if decision:
                    return decision  # type: ignore[no-any-return]
                left = min(expires_at - clock.earliest(), latest - time.monotonic())
                if left <= 0:
                    remark = None if await self._has_reached_an_approver(request) else _NOT_REACHED
                    await store.write(DECIDE, "timeout", remark, time.time(), id)
                    continue
                session.stand_aside()
                with suppress(TimeoutError):
                    await asyncio.wait_for(change.wait(), left)
            finally:
                del self._waiting[change]
                if not change.is_set():  # else `wake` has counted it
                    session.parked -= 1


async def _tell(ctx: Context, request: RequireApproval, resolution: Resolution) -> None:
    async def call(resolution: Resolution, ctx: Context) -> None:
        if request.on_resolution and inspect.isawaitable(pending := request.on_resolution(resolution)):
            await pending

    if request.on_resolution:
        await Scope.of(ctx).call(Handler(request.plugin_id or "", "on_resolution", call, 15), resolution, ctx, bool)


def _short_id(text: str) -> str:
    """Ten letters and digits that an approver can type."""
    return base64.b32encode(hashlib.sha256(text.encode()).digest())[:10].decode().lower()

"""Pausing a tool call until an approver decides.

The decision is a column in the store, since it may be made by another process: a command, or another node. Whoever
makes it announces the topic, and every waiting call then reads its own row again.
"""

import asyncio
import base64
import hashlib
import inspect
import logging
import time
from contextlib import suppress

import msgspec

from chatspan.core.accounts.account import Account
from chatspan.core.accounts.approvers import may_approve
from chatspan.core.agent.ports import RunSession
from chatspan.core.base import clock
from chatspan.core.base.current import Current
from chatspan.core.base.progress import Shutdown
from chatspan.core.base.tasks import BackgroundTasks
from chatspan.core.config import Config
from chatspan.core.plugins.handler import Handler
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Store
from chatspan.core.store import outbox as outbox_table
from chatspan.sdk import Context, RequireApproval, Resolution, ToolCall
from chatspan.sdk.tools import ToolError

from .approvers import Approvers
from .question import DECIDE, STATE, Asked, Question, decide

log = logging.getLogger("chatspan")

_NOT_REACHED = "no approver was reached"
_REFUSALS = {"deny": "An approver denied this call.", "timeout": "Nobody approved this call in time."}
_ON_RESOLUTION_SECONDS = 15

_ADD = """INSERT INTO approvals (id, fingerprint, request, created_at, expires_at, decision, decided_by, decided_at)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"""
_DECIDED_BY = "SELECT decided_by FROM approvals WHERE id = ?"
_REMEMBERED = "SELECT id FROM approvals WHERE fingerprint = ? AND decision = 'allow-always' AND revoked_at IS NULL"


class Approvals:
    approvers: Approvers | None = None
    """A serving gateway sets it. Without it nobody can be asked, so a call that needs an approval is refused."""

    def __init__(self, store: Store, config: Current[Config], shutdown: Shutdown, background: BackgroundTasks) -> None:
        self._store = store
        self._config = config
        self._shutdown = shutdown
        self._background = background
        self._waiting: dict[asyncio.Event, RunSession] = {}

    def wake(self) -> None:
        """Have each waiting call look at its row. Its session stops counting as parked at once."""
        for event, session in self._waiting.items():
            if not event.is_set():
                event.set()
                session.parked -= 1

    def parked_turns(self) -> int:
        return len({session.key for session in self._waiting.values() if session.parked})

    async def answer(self, account: Account, sender_id: str, arguments: str) -> str:
        """`/approve`, typed or pressed. Whoever triggered the call cannot approve it, unless they are an approver."""
        if not may_approve(self._config.value, account, sender_id):
            return "Only an approver can decide that."
        words = arguments.lower().split()
        if len(words) != 2:
            return "Write: /approve ID allow-once, allow-always or deny"
        id, decision = words
        try:
            await decide(self._store, id, decision, f"{account.id}:{sender_id}")
        except ValueError as error:
            return str(error)
        self.wake()
        return "Denied." if decision == "deny" else "Allowed."

    async def require(
        self, session: RunSession, ctx: Context, call: ToolCall, request: RequireApproval, note: str, step: str
    ) -> None:
        """Return if the call may run, or raise `ToolError`.

        The approval's id follows from the run and `step`, so a rerun after a crash finds the question that it asked.
        """
        question = _question(ctx, call, request, note)
        # "Always allow" holds for every call with the same fingerprint.
        asker = question.requester or ctx.job_id or ctx.trigger
        same_call = (request.plugin_id, call.tool_kind, call.tool_name, asker, call.params, note)
        fingerprint = hashlib.sha256(msgspec.json.encode(same_call, order="sorted")).hexdigest()
        id = _short_id(f"{ctx.run_id}/{step}/{fingerprint}")
        seconds = request.timeout_ms / 1000
        try:
            if not await self._store.query(STATE, id):
                await self._ask(ctx, id, fingerprint, question, seconds)
            resolution = await self._wait(session, id, seconds)
            await session.resume_after_approval()
        except asyncio.CancelledError:
            if not self._shutdown.closing:  # at a shutdown it stays open, for the rerun
                self._store.write(DECIDE, "cancelled", "the run was stopped", time.time(), id)
                self._background.start(_tell_plugin(ctx, request, "cancelled"))
            raise
        Scope.of(ctx).trace.add("approval", id, resolution)
        await _tell_plugin(ctx, request, resolution)
        if resolution == "timeout" and request.timeout_behavior == "allow":
            ((remark,),) = await self._store.query(_DECIDED_BY, id)
            if remark != _NOT_REACHED:  # silence is consent only from someone who was asked
                return
        if resolution not in ("allow-once", "allow-always"):
            raise ToolError(_REFUSALS.get(resolution, "This call needs an approval, and nobody could be asked."))

    async def _ask(self, ctx: Context, id: str, fingerprint: str, question: Question, seconds: float) -> None:
        """Store the approval in one commit with its question, or as decided if there is nothing to ask."""
        commit = self._store.commit()
        remembered = "allow-always" in question.allowed_decisions and await self._store.query(_REMEMBERED, fingerprint)
        deliveries = None
        if self.approvers and not remembered:
            deliveries = await self.approvers.ask(ctx, id, question, commit)

        now = clock.stamp()
        decided: tuple[str | None, str | None, float | None] = (None, None, None)
        if remembered:
            decided = ("allow-once", f"remembered from {remembered[0][0]}", now)
        elif deliveries is None:
            decided = ("cancelled", "nobody could be asked", now)
        else:
            log.info("A call of %s waits for approval %s; see `chatspan approvals list`.", question.tool_name, id)
        request = msgspec.json.encode(Asked(**msgspec.structs.asdict(question), deliveries=deliveries or ()))
        await commit.add(_ADD, id, fingerprint, request, now, now + seconds, *decided).apply()

    async def _wait(self, session: RunSession, id: str, seconds: float) -> Resolution:
        # The stored expiry is days away if the clock was ahead just when it was asked.
        latest = time.monotonic() + seconds
        while True:
            # Listening begins before the read, so that a decision made in between is not missed.
            change = asyncio.Event()
            self._waiting[change] = session
            session.parked += 1
            try:
                (row,) = await self._store.query(STATE, id)
                decision: Resolution | None = row[0]
                expires_at, request = row[1:]
                if decision:
                    return decision
                left = min(expires_at - clock.earliest(), latest - time.monotonic())
                if left <= 0:
                    remark = None if await self._has_reached_an_approver(request) else _NOT_REACHED
                    await self._store.write(DECIDE, "timeout", remark, time.time(), id)
                    continue  # an approver may have been quicker, so the row is read again
                session.pause_for_approval()
                with suppress(TimeoutError):
                    await asyncio.wait_for(change.wait(), left)
            finally:
                del self._waiting[change]
                if not change.is_set():  # otherwise `wake` has counted it
                    session.parked -= 1

    async def _has_reached_an_approver(self, request: bytes) -> bool:
        for delivery_id in msgspec.json.decode(request, type=Asked).deliveries:
            if not await outbox_table.is_undelivered(self._store, delivery_id):
                return True
        return False


def _question(ctx: Context, call: ToolCall, request: RequireApproval, note: str) -> Question:
    secrets = Scope.of(ctx).secrets
    return Question(
        title=secrets.scrub_text(request.title),
        description=secrets.scrub_text(request.description),
        severity=request.severity,
        allowed_decisions=request.allowed_decisions,
        plugin_id=request.plugin_id,
        tool_name=call.tool_name,
        params=secrets.scrub_json(call.params),
        note=secrets.scrub_text(note),
        requester=f"{ctx.account_id}:{ctx.on_behalf_of.id}" if ctx.on_behalf_of else None,
        session_key=ctx.session_key,
    )


async def _tell_plugin(ctx: Context, request: RequireApproval, resolution: Resolution) -> None:
    on_resolution = request.on_resolution
    if on_resolution is None:
        return

    async def call(resolution: Resolution, ctx: Context) -> None:
        pending = on_resolution(resolution)
        if inspect.isawaitable(pending):
            await pending

    handler = Handler(request.plugin_id or "", "on_resolution", call, _ON_RESOLUTION_SECONDS)
    await Scope.of(ctx).call(handler, resolution, ctx, bool)


def _short_id(text: str) -> str:
    """Ten letters and digits that an approver can type."""
    return base64.b32encode(hashlib.sha256(text.encode()).digest())[:10].decode().lower()

"""Taking in one event: merge its pieces, enrich it, offer it to plugins, then commands and the gates."""

import secrets
from typing import TYPE_CHECKING

from chatspan.core.agent.history import lifecycle, overheard
from chatspan.core.agent.history.blocking import without_blocked_quote
from chatspan.core.agent.history.recent import SessionRecord
from chatspan.core.base.checks import MALFORMED
from chatspan.core.outbound.dispatch import dispatch
from chatspan.sdk import Context, Dispatch, Handled, InboundEvent, ReplyPayload, hooks

from . import commands, pieces
from .item import InboxItem, Task
from .recovery import Unreadable

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account

    from .session import Session


async def take_in(session: "Session", work: InboxItem) -> bool:
    """True if it now needs a turn; otherwise it has been finished."""
    runtime, scope, event = session.runtime, work.scope, work.body
    if work.unreadable:
        raise Unreadable(f"it cannot be read from the store ({work.unreadable})")
    record = session.history.record or await _load_record(session, work)
    if isinstance(event, Task):
        if event.kind not in runtime.task_kinds:
            raise Unreadable(f'it cannot be read from the store (unknown kind of task "{event.kind[:80]}")')
        record = await lifecycle.prepare(session, work)
        work.ctx = work.context(record.session_id)
        return True
    account = runtime.accounts.get(work.account_id)
    if account is None:
        await session.refuse(work, "failed: its account is no longer configured", None, dead=True)
        return False
    if await work.is_too_old():
        await session.refuse(work, "skipped: too old", None, dead=True)
        return False
    if work.recovered and (outcome := work.lost_access()):
        await session.refuse(work, outcome, None)
        return False

    if pieces.quiet_needed(event, account):
        event = await pieces.merge(session, work, event, account)
    if event.reply_to:
        event = await without_blocked_quote(runtime.store, account.id, event)
    if not event.addressed and not account.access.needs_mention(event.chat, event.thread_id):
        event = event.replace(addressed=True)
    for attachment in event.attachments:
        attachment.read_through(account.download)
    scope.use(runtime.setup)
    rules = scope.setup.config.sessions
    if rules.idle_minutes or rules.daily_at or rules.links:
        record = await lifecycle.prepare(session, work)
    if (enrichers := scope.setup.enrichers).all:
        work.body = event = enrichers.without_plugins_fields(event)
        event = await enrichers.enrich(scope, event, work.context(record.session_id))
    work.body = event
    work.ctx = ctx = work.context(record.session_id)

    claim = await scope.claim(hooks.inbound_claim, event, ctx) if hooks.inbound_claim in scope.handlers else None
    if claim:
        ctx = ctx.replace(claimed_by=claim.plugin_id)
    if hooks.message_received in scope.handlers:
        await scope.observe(hooks.message_received, event, ctx)
    if claim:
        commit = runtime.store.commit()
        if isinstance(claim.result, Handled) and isinstance(claim.result.reply, ReplyPayload) and ctx.address:
            reply = Dispatch(ctx.address, (claim.result.reply,), "claim")
            await dispatch(scope, ctx.replace(plugin_id=claim.plugin_id), reply, commit)
        verb = "claimed" if isinstance(claim.result, Handled) else "refused: inbound_claim failed"
        work.finish(commit, f"{verb} by {claim.plugin_id}").apply()
        return False
    return await _pass_gates(session, work, event, account, ctx)


async def _load_record(session: "Session", work: InboxItem) -> SessionRecord:
    """A record that cannot be decoded is left as it is, for a version that can, until someone resets the session."""
    try:
        return await session.history.load_record()
    except MALFORMED as error:
        if not await _is_reset(work):
            problem = session.runtime.secrets.storable(error)[:300]
            raise Unreadable(f"its session cannot be read from the store ({problem})") from None
    session.history.record = SessionRecord(secrets.token_hex(8))
    return session.history.record


async def _is_reset(work: InboxItem) -> bool:
    if isinstance(work.body, Task):
        return work.body.kind in ("reset", "delete")
    command = commands.find(work, work.body)
    return bool(command and command[0].resets and not await commands.reset_refusal(work, work.body))


async def _pass_gates(
    session: "Session", work: InboxItem, event: InboundEvent, account: "Account", ctx: Context
) -> bool:
    runtime = session.runtime
    command = commands.find(work, event)
    if command is None and event.kind == "message" and event.chat.kind != "direct":
        work.scope.trace.add("mention", "gate", "passed" if event.addressed else "not addressed")
    if command is None and not (event.kind == "message" and event.addressed):
        commit = runtime.store.commit()
        if event.kind == "message":
            overheard.add(session, commit, work.id, event, account.settings.overhear)
        work.finish(commit, "no mention" if event.kind == "message" else f"observed: {event.kind}").apply()
        return False
    if not work.control and (refusal := await runtime.sender_limits.refusal(session, account, work)):
        await session.refuse(work, *refusal)
        return False
    if event.unreadable:
        await session.refuse(work, "refused: the platform withheld its content", event.unreadable)
        return False
    if command and not command[0].in_turn:
        await commands.answer(session, work, *command)
        return False
    work.command = command
    return True

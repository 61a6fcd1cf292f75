"""Taking in one event: merge its pieces, enrich it, offer it to plugins, then commands and the gates."""

from typing import TYPE_CHECKING

from chatspan.core.agent.history import overheard
from chatspan.core.agent.history.blocking import without_blocked_quote
from chatspan.core.outbound.dispatch import dispatch
from chatspan.core.store.ids import time_of
from chatspan.sdk import Context, Dispatch, Handled, InboundEvent, ReplyPayload, hooks

from . import commands, pieces
from .work import Task, Work

if TYPE_CHECKING:
    from chatspan.core.account import Account

    from .session import Session


async def take_in(session: "Session", work: Work) -> bool:
    """True if it now needs a turn; otherwise it has been finished."""
    runtime, scope, event = session.runtime, work.scope, work.body
    record = session.history.record or await session.history.load_record()
    if isinstance(event, Task):
        work.ctx = work.context(record.session_id)
        return True
    account = runtime.accounts.get(work.account_id)
    if account is None:
        await session.refuse(work, "failed: its account is no longer configured", None, dead=True)
        return False
    if event.sent_at and time_of(work.id) - event.sent_at > runtime.setup.config.limits.max_age_hours * 3600:
        session.skip_as_old(work)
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


async def _pass_gates(session: "Session", work: Work, event: InboundEvent, account: "Account", ctx: Context) -> bool:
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
    if not work.control and (refusal := await runtime.sender_limits.refusal(session, account, ctx)):
        await session.refuse(work, *refusal)
        return False
    if command and not command[0].in_turn:
        await commands.answer(session, work, *command)
        return False
    work.command = command
    return True

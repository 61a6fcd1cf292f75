"""Taking in one event: merge its pieces, enrich it, offer it to plugins, then commands and the gates."""

import asyncio
import time
from typing import TYPE_CHECKING

from chatspan.core.agent.history import overheard
from chatspan.core.agent.history.blocking import without_blocked_quote
from chatspan.core.outbound.dispatch import dispatch
from chatspan.core.store.ids import time_of
from chatspan.sdk import Context, Dispatch, Handled, InboundEvent, ReplyPayload, hooks

from . import commands
from .work import Task, Work

if TYPE_CHECKING:
    from chatspan.core.account import Account

    from .session import Session

ALBUM_QUIET_SECONDS = 0.8
PASTE_QUIET_SECONDS = 2.0
MAX_PIECES = 50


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

    if _quiet_needed(event, account):
        event = await _merge_pieces(session, work, event, account)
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
    return True


def _quiet_needed(piece: InboundEvent, account: "Account") -> float:
    """How long to wait for a further piece after this one."""
    if piece.kind != "message":
        return 0
    if piece.group_id:
        return ALBUM_QUIET_SECONDS
    paste = account.channel.limits.paste
    return PASTE_QUIET_SECONDS if paste and len(piece.content) >= paste else 0


async def _merge_pieces(session: "Session", work: Work, first: InboundEvent, account: "Account") -> InboundEvent:
    """Join an album, or a paste that the sender's client split. Each piece stays stored until all are done."""
    pieces, last = [first], work
    while len(pieces) < MAX_PIECES and (quiet := _quiet_needed(pieces[-1], account)):
        theirs = (other for other in session.arrivals[1:] if _same_sender(other, first))
        following = next(theirs, None)
        if following is None:
            if time.monotonic() >= last.arrived + quiet:
                break
            await asyncio.sleep(0.05)
        elif isinstance(piece := following.body, InboundEvent) and piece.group_id == first.group_id:
            session.arrivals.remove(following)
            work.merged += (following,)
            pieces.append(piece)
            last = following
        else:
            break
    return first.replace(
        content="\n".join(piece.content for piece in pieces if piece.content),
        attachments=tuple(attachment for piece in pieces for attachment in piece.attachments),
        addressed=any(piece.addressed for piece in pieces),
    )


def _same_sender(work: Work, first: InboundEvent) -> bool:
    event = work.body
    if not isinstance(event, InboundEvent) or work.control or event.kind != "message":
        return False
    return (event.sender.id, event.chat.id, event.forwarded_from) == (
        first.sender.id,
        first.chat.id,
        first.forwarded_from,
    )

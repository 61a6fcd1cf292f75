"""The outbound hooks. Everything that is sent, by anyone, passes through here on its way to the outbox."""

import logging
from typing import TYPE_CHECKING

from chatspan.core.store import Commit
from chatspan.sdk import Context, Dispatch, MessageSent, Suppression, UsageState, hooks

from .dropping import STOPPED
from .guards import Guards, Sent, guard
from .item import OutboxItem, content_of
from .parts import pack

if TYPE_CHECKING:
    from chatspan.core.plugins.scope import Scope

    from .preview import Preview

__all__ = ["Sent", "dispatch", "guard"]

log = logging.getLogger("chatspan")

MAX_CALL_DEPTH = 3


async def dispatch(
    scope: "Scope",
    ctx: Context,
    message: Dispatch,
    commit: Commit,
    *,
    key: str | None = None,
    usage: UsageState | None = None,
    preview: "Preview | None" = None,
    speak: bool = False,
    history_key: str | None = None,
    retry: OutboxItem | None = None,
) -> Sent:
    """Run the hooks and add what passes to `commit`. A second dispatch with the same `key` adds nothing.

    `history_key` is the session whose history will hold `Sent.text()`; see `Outbox.corrections`.
    `retry` is the dead letter that `message` was held back in.
    """
    outbox = scope.runtime.outbox
    if ctx.call_depth >= MAX_CALL_DEPTH:
        log.warning('Plugin "%s" keeps sending from a send hook, and was stopped.', ctx.plugin_id)
        too_deep = Suppression("refused_by_call_depth", ctx.plugin_id or "", "it sends from a send hook")
        return Sent(message.replace(payloads=()), suppressed=[too_deep])
    inner = ctx.replace(call_depth=ctx.call_depth + 1)
    stop_count = outbox.stop_count
    guards = Guards(scope, inner, message, retry.passed if retry else ())
    await guards.rewrite(usage)
    sent = guards.sent

    if sent.message.payloads and hooks.reply_dispatch in scope.handlers and await guards.is_claimed():
        await _report_handled(scope, inner, sent)
        if retry:
            outbox.correct_history(commit, retry, sent.text())
        return _keep_refused(scope, ctx, sent, commit, key, history_key)

    stored = []
    for index, payload in enumerate(sent.message.payloads):
        try:
            parcel = await pack(scope, inner, sent.message, payload, commit, sent.suppressed, speak=speak)
        except ValueError as error:
            sent.suppressed.append(Suppression("refused_as_invalid", ctx.plugin_id or "", str(error)))
            await guards.hold_back((payload,), str(error))
            continue
        if parcel is None:
            continue
        if outbox.is_full(parcel.to):
            await outbox.room(parcel.to)
        if outbox.stop_count != stop_count and outbox.is_stopped_since(stop_count, parcel):
            sent.suppressed.append(Suppression("stopped", "", STOPPED))
            continue
        if history_key:
            parcel = parcel.replace(history_key=history_key, remembered="" if retry else None)
        if preview and parcel.to == preview.to and not preview.buried:
            parcel = preview.hand_over(parcel)
        elif (busy := scope.runtime.sessions.busy.get(ctx.session_key or "")) and busy.run and busy.run.preview:
            busy.run.preview.note_send(parcel.to)
        delivery_id = str(outbox.add(commit, parcel, key and f"{key}#{index}"))
        sent.delivery_ids.append(delivery_id)
        stored.append(payload)
        scope.trace.add("outbox", message.origin, delivery_id)
    if len(stored) < len(sent.message.payloads):
        sent.message = sent.message.replace(payloads=tuple(stored))
    return _keep_refused(scope, ctx, sent, commit, key, history_key) if sent.suppressed else sent


async def _report_handled(scope: "Scope", ctx: Context, sent: Sent) -> None:
    for payload in sent.message.payloads:
        delivery_id = str(scope.runtime.store.ids.next())
        sent.delivery_ids.append(delivery_id)
        event = MessageSent(True, content_of(payload), sent.message.to, sent.message.origin, delivery_id)
        await scope.observe(hooks.message_sent, event, ctx)


def _keep_refused(
    scope: "Scope", ctx: Context, sent: Sent, commit: Commit, key: str | None, history_key: str | None
) -> Sent:
    for suppression in sent.suppressed:
        scope.trace.add("suppressed", suppression.outcome, _short_reason(scope, suppression))
    for index, (held, why, passed) in enumerate(sent.refused):
        facts = ctx.replace(host=None)
        letter = OutboxItem(held.to, held.origin, facts, unguarded=held, passed=passed, history_key=history_key)
        letter_id = scope.runtime.outbox.add_dead(commit, letter, why, key and f"{key}!{index}")
        scope.trace.add("outbox", held.origin, str(letter_id))
    return sent


def _short_reason(scope: "Scope", suppression: Suppression) -> str:
    if not suppression.outcome.startswith("cancelled"):
        return suppression.plugin_id  # an exception's words may quote the message
    metadata = f" {suppression.metadata}" if suppression.metadata else ""
    return scope.runtime.secrets.scrub(f"{suppression.plugin_id}: {suppression.reason}{metadata}")

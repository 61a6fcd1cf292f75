"""The outbound hooks. Everything that is sent, by anyone, passes through here on its way to the outbox."""

import logging
from typing import TYPE_CHECKING, Any

import msgspec

from chatspan.core.plugins.runner import Failure, Verdict
from chatspan.core.store import Commit
from chatspan.sdk import (
    Cancel,
    Context,
    Dispatch,
    Handled,
    Hook,
    MessageSending,
    MessageSent,
    PayloadSending,
    ReplyPayload,
    SendResult,
    Suppression,
    UsageState,
    hooks,
)

from .parcel import Parcel, content_of
from .parts import pack

if TYPE_CHECKING:
    from chatspan.core.scope import Scope

    from .preview import Preview

log = logging.getLogger("chatspan")

MAX_CALL_DEPTH = 3


class Sent(msgspec.Struct):
    """What became of a dispatch. `message` is as the hooks left it."""

    message: Dispatch
    delivery_ids: list[str] = []
    suppressed: list[Suppression] = []
    refused: list[tuple[Dispatch, str]] = []
    """What a failed guard held back, as it was before any hook, and why."""

    def result(self) -> SendResult:
        return SendResult(tuple(self.delivery_ids), tuple(self.suppressed))

    def text(self) -> str:
        return "\n\n".join(filter(None, map(content_of, self.message.payloads)))

    def stop(self, hook: Hook[Any, Any], verdict: Verdict, original: Dispatch) -> None:
        if isinstance(cancel := verdict.result, Cancel):
            outcome = f"cancelled_by_{hook.name}_hook"
            self.suppressed.append(Suppression(outcome, verdict.plugin_id, cancel.reason, cancel.metadata))
        elif isinstance(failure := verdict.result, Failure):
            self.suppressed.append(Suppression(f"refused_by_{hook.name}_hook", verdict.plugin_id, failure.reason))
            self.refused.append((original, f'the {hook.name} guard of "{verdict.plugin_id}" failed: {failure.reason}'))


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
) -> Sent:
    """Run the hooks and add what passes to `commit`. A second dispatch with the same `key` adds nothing."""
    outbox = scope.runtime.outbox
    if ctx.call_depth >= MAX_CALL_DEPTH:
        log.warning('Plugin "%s" keeps sending from a send hook, and was stopped.', ctx.plugin_id)
        too_deep = Suppression("refused_by_call_depth", ctx.plugin_id or "", "it sends from a send hook")
        return Sent(message.replace(payloads=()), suppressed=[too_deep])
    inner = ctx.replace(call_depth=ctx.call_depth + 1)
    sent = await guard(scope, inner, message, usage)

    if sent.message.payloads and hooks.reply_dispatch in scope.handlers:
        verdict = await scope.claim(hooks.reply_dispatch, sent.message, inner)
        if verdict and isinstance(verdict.result, Handled):
            await _report_handled(scope, inner, sent)
            return _keep_refused(scope, ctx, sent, commit, key)
        if verdict:
            sent.stop(hooks.reply_dispatch, verdict, message)
            sent.message = sent.message.replace(payloads=())

    for index, payload in enumerate(sent.message.payloads):
        try:
            parcel = await pack(scope, inner, sent.message, payload, commit, sent.suppressed, speak=speak)
        except ValueError as error:
            sent.suppressed.append(Suppression("refused_as_invalid", ctx.plugin_id or "", str(error)))
            sent.refused.append((sent.message.replace(payloads=(payload,)), str(error)))
            sent.message = sent.message.replace(payloads=tuple(p for p in sent.message.payloads if p is not payload))
            continue
        if parcel:
            if preview and parcel.to == preview.to and not preview.buried:
                parcel = preview.hand_over(parcel)
            elif (busy := scope.runtime.sessions.busy.get(ctx.session_key or "")) and busy.run and busy.run.preview:
                busy.run.preview.note_send(parcel.to)
            if outbox.is_full(parcel.to):
                await outbox.room(parcel.to)
            delivery_id = str(outbox.add(commit, parcel, key and f"{key}#{index}"))
            sent.delivery_ids.append(delivery_id)
            scope.trace.add("outbox", message.origin, delivery_id)
    return _keep_refused(scope, ctx, sent, commit, key) if sent.suppressed else sent


async def guard(scope: "Scope", ctx: Context, original: Dispatch, usage: UsageState | None = None) -> Sent:
    """The three rewriting hooks, which previews pass as well."""
    sent = Sent(original)
    if hooks.before_dispatch in scope.handlers:
        sent.message, verdict = await scope.rewrite(hooks.before_dispatch, original, ctx)
        if verdict:
            sent.stop(hooks.before_dispatch, verdict, original)
            sent.message = original.replace(payloads=())
    if hooks.reply_payload_sending in scope.handlers or hooks.message_sending in scope.handlers:
        passed = [await _guard_payload(scope, ctx, sent, payload, usage) for payload in sent.message.payloads]
        sent.message = sent.message.replace(payloads=tuple(filter(None, passed)))
    return sent


async def _guard_payload(
    scope: "Scope", ctx: Context, sent: Sent, original: ReplyPayload, usage: UsageState | None
) -> ReplyPayload | None:
    to, origin, partial = sent.message.to, sent.message.origin, sent.message.partial
    event, verdict = await scope.rewrite(
        hooks.reply_payload_sending, PayloadSending(original, to, origin, usage, partial), ctx
    )
    if verdict:
        sent.stop(hooks.reply_payload_sending, verdict, sent.message.replace(payloads=(original,)))
        return None
    payload = event.payload
    # Speech that differs from the text is judged too, or it would be a way around a redactor.
    shown, spoken = content_of(payload), payload.spoken_text
    for content in (shown, spoken) if spoken and spoken != shown else (shown,):
        judged, verdict = await scope.rewrite(hooks.message_sending, MessageSending(content, to, origin, partial), ctx)
        if verdict:
            sent.stop(hooks.message_sending, verdict, sent.message.replace(payloads=(original,)))
            return None
        if judged.content != content:
            if content and content == event.payload.spoken_text:
                payload = payload.replace(spoken_text=judged.content)
            if content == event.payload.text:
                payload = payload.replace(text=judged.content)
    return payload


async def _report_handled(scope: "Scope", ctx: Context, sent: Sent) -> None:
    for payload in sent.message.payloads:
        delivery_id = str(scope.runtime.store.ids.next())
        sent.delivery_ids.append(delivery_id)
        event = MessageSent(True, content_of(payload), sent.message.to, sent.message.origin, delivery_id)
        await scope.observe(hooks.message_sent, event, ctx)


def _keep_refused(scope: "Scope", ctx: Context, sent: Sent, commit: Commit, key: str | None) -> Sent:
    for suppression in sent.suppressed:
        scope.trace.add("suppressed", suppression.outcome, _short_reason(scope, suppression))
    for index, (original, why) in enumerate(sent.refused):
        letter = Parcel(original.to, original.origin, ctx.replace(host=None), unguarded=original)
        letter_id = scope.runtime.outbox.add_dead(commit, letter, why, key and f"{key}!{index}")
        scope.trace.add("outbox", original.origin, str(letter_id))
    return sent


def _short_reason(scope: "Scope", suppression: Suppression) -> str:
    if not suppression.outcome.startswith("cancelled"):
        return suppression.plugin_id  # an exception's words may quote the message
    metadata = f" {suppression.metadata}" if suppression.metadata else ""
    return scope.runtime.secrets.scrub(f"{suppression.plugin_id}: {suppression.reason}{metadata}")

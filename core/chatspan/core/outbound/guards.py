"""The hooks that may change or stop a reply.

A handler that cancels a reply ends it. A handler that fails has not judged it, so the reply is *held back*: it
becomes a dead letter, as it was at that point. A retry goes on from the failed handler, since those before it have
already made their changes and must not make them twice.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.plugins.handler import Handler
from chatspan.core.plugins.runner import Failure
from chatspan.core.plugins.scope import Scope
from chatspan.sdk import (
    Cancel,
    Context,
    Dispatch,
    Handled,
    Hook,
    MessageSending,
    PayloadSending,
    ReplyPayload,
    SendResult,
    Suppression,
    UsageState,
    hooks,
)
from chatspan.sdk._shown import Rendering, is_reworded

from . import texts
from .item import content_of

_HOOKS_IN_ORDER = (hooks.before_dispatch, hooks.reply_payload_sending, hooks.message_sending, hooks.reply_dispatch)


class HeldBack(NamedTuple):
    """A reply as it was when it could go no further, and the names of the handlers that it had passed."""

    message: Dispatch
    why: str
    passed: tuple[str, ...]


class Sent(msgspec.Struct):
    """What became of a dispatch. `message` holds what has passed, as the hooks left it."""

    message: Dispatch
    delivery_ids: list[str] = []
    suppressed: list[Suppression] = []
    refused: list[HeldBack] = []
    _first_outcome: Outcome | None = None

    @property
    def outcome(self) -> Outcome | None:
        """Its first suppression, as the outcome of the event that it answers."""
        if not self.suppressed:
            return None
        return self._first_outcome or Outcome(Code.REPLY_REFUSED, detail=self.suppressed[0].outcome)

    def suppress(self, suppression: Suppression, outcome: Outcome) -> None:
        """Add a suppression that has an outcome code of its own."""
        if not self.suppressed:
            self._first_outcome = outcome
        self.suppressed.append(suppression)

    def result(self) -> SendResult:
        return SendResult(tuple(self.delivery_ids), tuple(self.suppressed))

    def text(self) -> str:
        return "\n\n".join(filter(None, map(content_of, self.message.payloads)))


class _Stopped(Exception):
    """A `message_sending` handler has cancelled the payload, or has failed."""

    def __init__(self, result: Cancel | Failure) -> None:
        self.result = result


class Guards:
    """One reply's way through the hooks. `passed` names the handlers that an earlier try went through."""

    __slots__ = ("_ctx", "_passed", "_scope", "sent")

    def __init__(self, scope: Scope, ctx: Context, message: Dispatch, passed: tuple[str, ...] = ()) -> None:
        self._scope = scope
        self._ctx = ctx
        self._passed = passed
        self.sent = Sent(message)

    async def rewrite(self, usage: UsageState | None) -> None:
        """Run the three rewriting hooks. Known secrets are masked before them, and again if they changed anything."""
        sent = self.sent
        handlers = self._scope.handlers
        secrets = self._scope.secrets
        if secrets.masks_text:
            sent.message = await texts.without_secrets(sent.message, secrets)
        masked = sent.message
        if hooks.before_dispatch in handlers:
            await self._rewrite_whole()
        if hooks.reply_payload_sending in handlers or hooks.message_sending in handlers:
            payloads = [await self._rewrite_payload(payload, usage) for payload in sent.message.payloads]
            sent.message = sent.message.replace(payloads=tuple(filter(None, payloads)))
        if sent.message is not masked and sent.message != masked:
            sent.message = await texts.without_secrets(sent.message, secrets)

    async def is_claimed(self) -> bool:
        """Whether a `reply_dispatch` handler has delivered it by its own means."""
        sent = self.sent
        for handler in self._handlers(hooks.reply_dispatch):
            result = await self._scope.call(handler, sent.message, self._ctx, hooks.reply_dispatch)
            if isinstance(result, Handled):
                return True
            if result is not None:
                await self._stop(handler, result, sent.message.payloads)
                sent.message = sent.message.replace(payloads=())
                break
        return False

    async def hold_back(self, payloads: tuple[ReplyPayload, ...], why: str, at: Handler | None = None) -> None:
        """Keep these for a dead letter. They have passed every handler before `at`, or else all of them."""
        passed = dict.fromkeys(self._passed)
        for name, handler in self._named_handlers():
            if handler is at:
                break
            passed[name] = None
        secrets = self._scope.secrets
        message = await texts.without_secrets(self.sent.message.replace(payloads=payloads), secrets)
        self.sent.refused.append(HeldBack(message, secrets.storable(why), tuple(passed)))

    async def _rewrite_whole(self) -> None:
        sent = self.sent
        for handler in self._handlers(hooks.before_dispatch):
            result = await self._scope.call(handler, sent.message, self._ctx, hooks.before_dispatch)
            if isinstance(result, Dispatch):
                sent.message = result
            elif result is not None:
                await self._stop(handler, result, sent.message.payloads)
                sent.message = sent.message.replace(payloads=())
                break

    async def _rewrite_payload(self, payload: ReplyPayload, usage: UsageState | None) -> ReplyPayload | None:
        message = self.sent.message
        for handler in self._handlers(hooks.reply_payload_sending):
            event = PayloadSending(payload, message.to, message.origin, usage, message.partial)
            result = await self._scope.call(handler, event, self._ctx, hooks.reply_payload_sending)
            if isinstance(result, PayloadSending):
                payload = result.payload
            elif result is not None:
                await self._stop(handler, result, (payload,))
                return None
        rendering = Rendering()
        # Each handler finishes with the whole payload before the next begins, so a retry can go on between two.
        for handler in self._handlers(hooks.message_sending):
            try:
                payload = await self._judge_texts(handler, payload, rendering)
            except _Stopped as stopped:
                await self._stop(handler, stopped.result, (payload,))
                return None
        return payload

    async def _judge_texts(self, handler: Handler, payload: ReplyPayload, rendering: Rendering) -> ReplyPayload:
        """Show one handler every text of the payload that the chat will see or hear."""
        content = content_of(payload)
        spoken = payload.spoken_text
        judged = await self._judge(handler, content)
        if spoken:
            said = judged if spoken == content else await self._judge(handler, spoken)
            payload = payload.replace(spoken_text=await self._judge_rendered(handler, spoken, said, Rendering()))
        if payload.text or not spoken:
            judged = await self._judge_rendered(handler, content, judged, rendering)
            if judged is not content:
                payload = payload.replace(text=judged)
        if payload.media or payload.presentation or payload.delivery:
            judged_as = {text: await self._judge_extra(handler, text) for text in texts.extras_of(payload)}
            payload = texts.with_extras(payload, judged_as.__getitem__)
        return payload

    async def _judge_rendered(self, handler: Handler, given: str, source: str, rendering: Rendering) -> str:
        """`source` is what the handler made of `given`. If it also changes the rendered text, that is sent unformatted.

        Most formatted replies have markup inside some phrase. A handler that translates must not get those twice.
        """
        shown = await rendering.if_it_differs(source, in_phrases=not is_reworded(given, source))
        if shown is None:
            return source
        judged = await self._judge_extra(handler, shown)
        return source if judged == shown else texts.as_source(judged)

    async def _judge_extra(self, handler: Handler, text: str) -> str:
        """What a handler only adds is left out here, or a footer would end up in every label and URL."""
        judged = await self._judge(handler, text)
        return text if text in judged else judged

    async def _judge(self, handler: Handler, text: str) -> str:
        message = self.sent.message
        event = MessageSending(text, message.to, message.origin, message.partial)
        result = await self._scope.call(handler, event, self._ctx, hooks.message_sending)
        if result is None:
            return text
        if isinstance(result, MessageSending):
            return result.content
        raise _Stopped(result)

    async def _stop(self, handler: Handler, result: Cancel | Failure, payloads: tuple[ReplyPayload, ...]) -> None:
        hook = handler.name
        plugin_id = handler.plugin_id
        if isinstance(result, Cancel):
            outcome = Outcome(Code.CANCELLED, by=plugin_id, detail=hook)
            self.sent.suppress(Suppression(str(outcome), plugin_id, result.reason, result.metadata), outcome)
        else:
            outcome = Outcome(Code.GUARD_FAILED, by=plugin_id, detail=hook)
            self.sent.suppress(Suppression(str(outcome), plugin_id, result.reason), outcome)
            await self.hold_back(payloads, f'the {hook} guard of "{plugin_id}" failed: {result.reason}', handler)

    def _handlers(self, hook: Hook[Any, Any]) -> Sequence[Handler]:
        """The hook's handlers that this reply has still to pass."""
        handlers = self._scope.handlers.get(hook, ())
        if not self._passed:
            return handlers
        return [each for name, each in self._named_handlers() if each in handlers and name not in self._passed]

    def _named_handlers(self) -> Iterator[tuple[str, Handler]]:
        """In running order, by names that outlast a restart. A handler added since then is not taken for another."""
        seen: Counter[str] = Counter()
        for hook in _HOOKS_IN_ORDER:
            for handler in self._scope.handlers.get(hook, ()):
                name = f"{hook.name}/{handler.plugin_id}/{getattr(handler.function, '__name__', '')}"
                seen[name] += 1
                yield f"{name}/{seen[name]}", handler


async def guard(scope: Scope, ctx: Context, message: Dispatch, usage: UsageState | None = None) -> Sent:
    """Mask secrets and run the three rewriting hooks, for text that does not go through the outbox."""
    guards = Guards(scope, ctx, message)
    await guards.rewrite(usage)
    return guards.sent

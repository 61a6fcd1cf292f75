"""The way into the outbox. Everything that is sent, by anyone, passes the outbound hooks here."""

import logging

from chatspan.core.accounts.account import Accounts
from chatspan.core.base import outcomes
from chatspan.core.base.checks import as_payload
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit, Store
from chatspan.core.store.outbox import Dropped
from chatspan.sdk import (
    Address,
    Context,
    Dispatch,
    MessageSent,
    Origin,
    Reply,
    ReplyPayload,
    SendResult,
    Suppression,
    UsageState,
    hooks,
)

from .dropping import REASONS
from .files import Speak
from .guards import Guards, Sent
from .history_notes import HistoryNotes
from .item import OutboxItem, content_of
from .outbox import Outbox
from .parts import Packer
from .preview import Preview, Previews

__all__ = ["Dispatcher", "Sent", "Speak"]

log = logging.getLogger("chatspan")

MAX_CALL_DEPTH = 3
"""A send hook may itself send, which runs the send hooks again. This ends the loop."""


class Dispatcher:
    def __init__(
        self, store: Store, accounts: Accounts, outbox: Outbox, previews: Previews, notes: HistoryNotes, speak: Speak
    ) -> None:
        self._store = store
        self._outbox = outbox
        self._previews = previews
        self.notes = notes
        self._packer = Packer(accounts, speak)
        outbox.dispatch_held_back = self._dispatch_held_back

    async def dispatch(
        self,
        scope: Scope,
        ctx: Context,
        message: Dispatch,
        commit: Commit,
        *,
        key: str | None = None,
        usage: UsageState | None = None,
        preview: Preview | None = None,
        speak: bool = False,
        history_key: str | None = None,
        retry: OutboxItem | None = None,
    ) -> Sent:
        """Run the hooks, and add what passes to `commit`. Nothing is sent until the caller applies that.

        - A second dispatch with the same `key` adds nothing.
        - The reply replaces the messages of `preview`.
        - `history_key` is the session whose history will hold `Sent.text()`; see `HistoryNotes.correct`.
        - `retry` is the dead letter that `message` was held back in.
        """
        if ctx.call_depth >= MAX_CALL_DEPTH:
            log.warning('Plugin "%s" keeps sending from a send hook, and was stopped.', ctx.plugin_id)
            too_deep = Suppression("refused_by_call_depth", ctx.plugin_id or "", "it sends from a send hook")
            return Sent(message.replace(payloads=()), suppressed=[too_deep])
        outbox = self._outbox
        stop_count = outbox.stop_count
        hook_ctx = ctx.replace(call_depth=ctx.call_depth + 1)
        guards = Guards(scope, hook_ctx, message, retry.passed if retry else ())
        await guards.rewrite(usage)
        sent = guards.sent
        if history_key and sent.message.to is not ctx.address and sent.message.to != ctx.address:
            history_key = self.notes.holder_of(ctx, sent.message.to, history_key)

        if hooks.reply_dispatch in scope.handlers and sent.message.payloads and await guards.is_claimed():
            await self._report_handled(scope, hook_ctx, sent)
            if retry:
                self.notes.correct(commit, retry, sent.text())
            self._record_refusals(scope, ctx, sent, commit, key, history_key)
            return sent

        stored = []
        for index, payload in enumerate(sent.message.payloads):
            try:
                item = await self._packer.pack(scope, hook_ctx, sent, payload, commit, history_key, speak=speak)
            except ValueError as error:
                sent.suppressed.append(Suppression("refused_as_invalid", ctx.plugin_id or "", str(error)))
                await guards.hold_back((payload,), str(error))
                continue
            if item is None:
                continue
            if outbox.is_full(item.to):
                await outbox.wait_for_room(item.to)
            if outbox.stop_count != stop_count and outbox.is_stopped_since(stop_count, item):
                sent.suppress(Suppression("stopped", "", REASONS[Dropped.STOPPED]), outcomes.STOPPED)
                continue
            if retry and history_key:
                item = item.replace(remembered="")  # a reply that was held back never entered the history
            if preview and preview.can_become(item):
                item = preview.hand_over(item)
            else:
                self._previews.note_send(ctx.session_key, item.to)
            delivery_id = str(outbox.add(commit, item, key and f"{key}#{index}"))
            sent.delivery_ids.append(delivery_id)
            stored.append(payload)
            scope.trace.add("outbox", message.origin, delivery_id)
        if len(stored) < len(sent.message.payloads):
            sent.message = sent.message.replace(payloads=tuple(stored))
        if sent.suppressed:
            self._record_refusals(scope, ctx, sent, commit, key, history_key)
        return sent

    async def notify(self, ctx: Context, notice: Reply, commit: Commit | None = None) -> None:
        """Say something of the gateway's own in the context's chat. Without a `commit`, it is stored at once."""
        assert ctx.address
        message = Dispatch(ctx.address, (as_payload(notice),), "notice")
        used = commit or self._store.commit()
        await self.dispatch(Scope.of(ctx), ctx, message, used)
        if commit is None:
            await used.apply()

    async def send(
        self, scope: Scope, ctx: Context, to: Address, reply: ReplyPayload, origin: Origin, key: str | None
    ) -> SendResult:
        """What `ctx.send` and `ctx.reply` do: dispatch in a commit of its own."""
        commit = self._store.commit()
        is_noted = origin in ("agent", "tool")  # what an agent says belongs in the history of the chat that gets it
        history_key = ctx.session_key if is_noted else None
        sent = await self.dispatch(scope, ctx, Dispatch(to, (reply,), origin), commit, key=key, history_key=history_key)
        if is_noted and not self.notes.note(commit, ctx, sent, key) and (text := sent.text()):
            scope.said.append(text)
        await commit.apply()
        return sent.result()

    async def _dispatch_held_back(self, scope: Scope, item: OutboxItem, commit: Commit) -> None:
        assert item.pending_hooks
        ctx = item.ctx.replace(host=scope)
        await self.dispatch(scope, ctx, item.pending_hooks, commit, history_key=item.history_key, retry=item)

    async def _report_handled(self, scope: Scope, ctx: Context, sent: Sent) -> None:
        """A `reply_dispatch` handler has delivered it, so there is no outbox row to fire `message_sent`."""
        for payload in sent.message.payloads:
            delivery_id = str(self._store.ids.next())
            sent.delivery_ids.append(delivery_id)
            event = MessageSent(True, content_of(payload), sent.message.to, sent.message.origin, delivery_id)
            await scope.observe(hooks.message_sent, event, ctx)

    def _record_refusals(
        self, scope: Scope, ctx: Context, sent: Sent, commit: Commit, key: str | None, history_key: str | None
    ) -> None:
        """Trace all that was suppressed, and keep what was held back as dead letters."""
        for suppression in sent.suppressed:
            scope.trace.add("suppressed", suppression.outcome, _reason_for_trace(scope, suppression))
        facts = ctx.replace(host=None)
        for index, (message, why, passed) in enumerate(sent.refused):
            item = OutboxItem(
                message.to, message.origin, facts, pending_hooks=message, passed=passed, history_key=history_key
            )
            id = self._outbox.add_dead(commit, item, why, key and f"{key}!{index}")
            scope.trace.add("outbox", message.origin, str(id))


def _reason_for_trace(scope: Scope, suppression: Suppression) -> str:
    if not suppression.outcome.startswith("cancelled"):
        return suppression.plugin_id  # an exception's words may quote the message
    metadata = f" {suppression.metadata}" if suppression.metadata else ""
    return scope.secrets.scrub(f"{suppression.plugin_id}: {suppression.reason}{metadata}")

"""Cutting a payload into parts that fit its channel, with a fallback for each ability that the channel lacks."""

import asyncio

from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit
from chatspan.sdk import Context, Delivery, File, Key, Part, ReplyPayload, markdown, nearest
from chatspan.sdk._layout import cut, with_extras
from chatspan.sdk._shown import LONG_TEXT

from . import buttons, files
from .guards import Sent
from .item import OutboxItem, content_of

_AS_USUAL = Delivery()


def text_parts(text: str, account: Account, *, partial: bool = False) -> list[Part]:
    return cut(markdown.parse(text, partial=partial, tables=account.settings.tables), account.channel.limits)


class Packer:
    """Makes an outbox item of a payload that has passed the hooks."""

    def __init__(self, accounts: Accounts, speak: files.Speak) -> None:
        self._accounts = accounts
        self._speak = speak

    async def pack(
        self,
        scope: Scope,
        ctx: Context,
        sent: Sent,
        payload: ReplyPayload,
        commit: Commit,
        history_key: str | None,
        *,
        speak: bool,
    ) -> OutboxItem | None:
        """`None` if there is nothing to send. A `ValueError` says why it cannot be sent.

        A file or button that cannot be sent costs only itself: it is added to `sent.suppressed`, and a line of
        text takes its place.
        """
        to = sent.message.to
        account = self._accounts.get(to.account_id)
        if account is None:
            raise ValueError(f'there is no account "{to.account_id}". {nearest(to.account_id, self._accounts)}')
        delivery = payload.delivery or _AS_USUAL
        answered_id = ctx.message_id if to == ctx.address else None

        text = payload.text
        attached: list[File] = []
        notes: list[str] = []
        if payload.media:
            attached, notes = await files.gather(scope, account, payload.media, sent.suppressed)
        if payload.spoken_text or (speak and text):
            if voice := await files.speech(self._speak, account, payload.spoken_text or text):
                attached.append(voice)
            else:
                text = content_of(payload)

        reaction = None
        if delivery.react:
            if answered_id and account.reactions:
                reaction = (answered_id, delivery.react)
            elif not (text or attached):
                text = delivery.react

        keys: list[Key] = []
        if payload.presentation:
            keys, left_out = buttons.register(scope, ctx, to, payload.presentation, commit, sent.suppressed)
            notes += left_out
            if not account.buttons:
                notes += buttons.as_text(keys)
                keys = []

        if len(text) > LONG_TEXT:
            parts = await asyncio.to_thread(text_parts, text, account)
        else:
            parts = text_parts(text, account)
        if notes or attached or keys:
            parts = with_extras(parts, notes, attached, keys, account.channel.limits)
        if not parts and not reaction:
            return None

        is_same_chat = ctx.account_id == to.account_id and ctx.chat_id == to.chat_id
        direct = is_same_chat and ctx.chat is not None and ctx.chat.kind == "direct"
        quotes = not direct if delivery.quote is None else delivery.quote
        if delivery.silent:
            parts = [part.replace(silent=True) for part in parts]
        if parts and answered_id and quotes:
            parts[0] = parts[0].replace(quote_id=answered_id)
        return OutboxItem(
            to,
            sent.message.origin,
            ctx.replace(host=None),
            content=content_of(payload),
            parts=tuple(parts),
            has_files=bool(attached),
            direct=direct,
            pin=delivery.pin,
            reaction=reaction,
            history_key=history_key,
        )

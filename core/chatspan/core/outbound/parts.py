"""Cutting a payload into parts that fit its channel, with a fallback for each ability that it lacks."""

import asyncio
from typing import TYPE_CHECKING

from chatspan.core.store import Commit
from chatspan.sdk import (
    Context,
    Delivery,
    Dispatch,
    File,
    Key,
    Limits,
    Part,
    ReplyPayload,
    Suppression,
    markdown,
    nearest,
)

from . import buttons, files
from .item import OutboxItem, content_of
from .texts import LONG_TEXT

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account
    from chatspan.core.plugins.scope import Scope

_AS_USUAL = Delivery()


def cut(tree: markdown.Node, limits: Limits) -> list[Part]:
    pieces = markdown.split(tree, limits.text, unit=limits.unit, markup=limits.markup, max_spans=limits.spans)
    return [Part(text=markdown.to_plain(piece), tree=piece) for piece in pieces]


def text_parts(text: str, account: "Account", *, partial: bool = False) -> list[Part]:
    return cut(markdown.parse(text, partial=partial, tables=account.settings.tables), account.channel.limits)


async def pack(
    scope: "Scope",
    ctx: Context,
    message: Dispatch,
    payload: ReplyPayload,
    commit: Commit,
    refusals: list[Suppression],
    *,
    speak: bool,
) -> OutboxItem | None:
    """`None` if there is nothing to send. A `ValueError` says why it cannot be sent."""
    to, how, text = message.to, payload.delivery or _AS_USUAL, payload.text
    account = scope.runtime.accounts.get(to.account_id)
    if account is None:
        raise ValueError(f'there is no account "{to.account_id}". {nearest(to.account_id, scope.runtime.accounts)}')
    here = ctx.account_id == to.account_id and ctx.chat_id == to.chat_id
    direct = here and ctx.chat is not None and ctx.chat.kind == "direct"
    cause = ctx.message_id if to == ctx.address else None

    attached: list[File] = []
    notes: list[str] = []
    if payload.media:
        attached, notes = await files.gather(scope, account, payload.media, refusals)
    if payload.spoken_text or (speak and text):
        if voice := await files.speech(scope, account, payload.spoken_text or text):
            attached.append(voice)
        else:
            text = content_of(payload)
    reaction = (cause, how.react) if how.react and cause and account.reactions else None
    if how.react and not (reaction or text or attached):
        text = how.react
    keys: list[Key] = []
    if payload.presentation:
        keys, left_out = buttons.register(scope, ctx, to, payload.presentation, commit, refusals)
        notes += left_out
    if keys and not account.buttons:
        notes += buttons.as_text(keys)
        keys = []

    parts = await asyncio.to_thread(text_parts, text, account) if len(text) > LONG_TEXT else text_parts(text, account)
    if notes:
        parts += cut(markdown.literal("\n".join(notes)), account.channel.limits)
    if attached:
        parts = files.with_files(parts, attached, account.channel.limits, may_caption=not keys)
    if keys:
        parts = buttons.with_keys(parts, keys, account.channel.limits)
    if not parts and not reaction:
        return None

    if how.silent:
        parts = [part.replace(silent=True) for part in parts]
    if parts and cause and (not direct if how.quote is None else how.quote):
        parts[0] = parts[0].replace(quote_id=cause)
    facts, content = ctx.replace(host=None), content_of(payload)
    return OutboxItem(to, message.origin, facts, content, tuple(parts), bool(attached), direct, how.pin, reaction)

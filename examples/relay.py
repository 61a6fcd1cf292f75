"""Mirror chats into each other, such as a Discord channel and a Telegram group.

    [plugins.relay]
    path = "examples/relay.py"
    config = { chats = { discord = "1234567890", telegram = "-1001234567890" } }

Admit both chats with `allow_chats`, and turn off the Telegram bot's privacy mode so that it hears everything.
There is no echo, since a bot's own messages never become events.
"""

from chatspan.sdk import (
    Address,
    AttachmentUnavailable,
    Context,
    Handled,
    Id,
    InboundEvent,
    Media,
    Plugin,
    ReplyPayload,
    Settings,
    hooks,
)
from chatspan.sdk.markdown import escape


class RelaySettings(Settings):
    chats: dict[str, Id]  # the mirrored chat of each account


plugin = Plugin("relay", config=RelaySettings)


@plugin.on(hooks.inbound_claim, timeout_ms=120_000)
async def mirror(event: InboundEvent, ctx: Context) -> Handled | None:
    chats = plugin.settings(ctx).chats
    if event.kind != "message" or chats.get(ctx.account_id or "") != event.chat.id:
        return None
    text, media = f"**{escape(event.sender.name or event.sender.id)}**: {escape(event.content)}", []
    for file in event.attachments:
        try:
            media.append(Media(data=await file.read(), filename=file.filename, mime_type=file.mime_type))
        except AttachmentUnavailable:
            text += f" (one {file.kind} could not be copied)"
    for account_id, chat_id in chats.items():
        if account_id != ctx.account_id:
            await ctx.send(Address(account_id, chat_id), ReplyPayload(text, tuple(media)))
    return Handled()

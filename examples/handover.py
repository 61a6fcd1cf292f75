"""Let a person take over a chat from the agent.

    [plugins.handover]
    path = "examples/handover.py"
    config = { desk_account = "telegram", desk_chat = "-1001234567890" }

After /human, a chat's messages go to the desk, where an owner replies with /answer. /bot brings the agent back.
The switch is session state, so it outlives a restart.
"""

from pydantic import BaseModel

from chatspan.sdk import Address, Context, Handled, Id, InboundEvent, Plugin, Settings, hooks, markdown


class HandoverSettings(Settings):
    desk_account: str
    desk_chat: Id


class WithHuman(BaseModel):
    """Present while the desk has the chat."""


plugin = Plugin("handover", config=HandoverSettings)
plugin.session_extension(WithHuman)


async def tell_desk(ctx: Context, text: str) -> None:
    settings = plugin.settings(ctx)
    note = f"From {ctx.account_id} {ctx.chat_id}: {text}"
    await ctx.send(Address(settings.desk_account, settings.desk_chat), markdown.escape(note))


@plugin.command
async def human(arguments: str, ctx: Context) -> str:
    """Talk to a person."""
    await ctx.set_session_extension(WithHuman())
    await tell_desk(ctx, f"a person is wanted. Reply with /answer {ctx.account_id} {ctx.chat_id} and your text.")
    return "A person will answer here. Write /bot to go back to the assistant."


@plugin.command
async def bot(arguments: str, ctx: Context) -> str:
    """Go back to the assistant."""
    await ctx.clear_session_extension(WithHuman)
    return "The assistant is back."


@plugin.command(owner_only=True)
async def answer(arguments: str, ctx: Context) -> str:
    """Answer a chat that asked for a person."""
    match arguments.split(maxsplit=2):
        case [account_id, chat_id, text]:
            sent = await ctx.send(Address(account_id, chat_id), text)
            return "A plugin held the answer back." if sent.suppressed else "On its way."
    return "Write: /answer ACCOUNT CHAT TEXT"


@plugin.on(hooks.inbound_claim)
async def to_the_desk(event: InboundEvent, ctx: Context) -> Handled | None:
    if event.kind != "message" or event.content.startswith("/"):
        return None
    if await ctx.get_session_extension(WithHuman) is None:
        return None
    await tell_desk(ctx, " ".join([event.content, *(f"[{file.kind}]" for file in event.attachments)]))
    return Handled()

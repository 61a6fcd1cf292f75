"""Look up each sender's plan once, then use it in a hook, a command and a tool.

[plugins.billing]
path = "examples/sender_fields.py"
config = { pro_senders = ["telegram:42"] }
"""

from typing import Annotated, Literal

from chatspan.sdk import Block, Context, ForModel, InboundEvent, Plugin, SenderFields, Settings, ToolCall, hooks


class Billing(SenderFields, key="billing"):
    tier: Annotated[Literal["free", "pro"], ForModel]
    customer_number: str  # not marked, so the model is never told


class BillingSettings(Settings):
    pro_senders: tuple[str, ...] = ()


plugin = Plugin("billing", config=BillingSettings)


@plugin.enrich(ttl_ms=300_000)
async def look_up(event: InboundEvent, ctx: Context) -> Billing:
    who = f"{ctx.account_id}:{event.sender.id}"
    pro = who in plugin.settings(ctx).pro_senders
    return Billing(tier="pro" if pro else "free", customer_number=f"C-{event.sender.id}")


@plugin.command
async def plan(arguments: str, ctx: Context) -> str:
    """Show your plan."""
    billing = Billing.of(ctx.sender)
    return f"You are on the {billing.tier} plan." if billing else "Your plan could not be looked up."


@plugin.tool
async def open_ticket(subject: str, ctx: Context) -> str:
    """Open a priority support ticket for the person who is asking."""
    billing = Billing.of(ctx.on_behalf_of)
    return f"Opened {subject!r} for {billing.customer_number}." if billing else "There is no customer here."


@plugin.on(hooks.before_tool_call)
async def guard_tickets(event: ToolCall, ctx: Context) -> Block | None:
    if event.tool_name != "open_ticket":
        return None
    match Billing.of(ctx.on_behalf_of):  # so that a customer's scheduled job is judged as the customer
        case Billing(tier="pro"):
            return None
        case _:  # a failed look-up too
            return Block("not a pro customer", message="Priority tickets need the pro plan.")

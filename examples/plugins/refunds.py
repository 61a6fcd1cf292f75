"""A tool approval: a large refund waits for an owner, and a huge one is never made."""

from typing import Annotated

from pydantic import Field

from chatspan.sdk import Block, Context, Plugin, RequireApproval, Settings, ToolCall, hooks


class RefundSettings(Settings):
    ask_above: float = 50
    never_above: float = 1000


plugin = Plugin("refunds", config=RefundSettings, contracts=["ceiling"])


@plugin.tool
async def refund(order: str, amount: Annotated[float, Field(gt=0)]) -> str:
    """Pay back an amount of an order."""
    return f"Refunded {amount:.2f} of order {order}."  # your payment system's call goes here


@plugin.trusted_tool_policy("ceiling")
async def ceiling(event: ToolCall, ctx: Context) -> Block | None:
    """As a policy, it also judges an amount that some other plugin has changed."""
    if event.tool_name == "refund" and event.params["amount"] > plugin.settings(ctx).never_above:
        return Block("over the ceiling", message="A refund this large cannot be made in a chat.")
    return None


@plugin.on(hooks.before_tool_call, priority=-100)  # last, so that it sees the final amount
async def ask_first(event: ToolCall, ctx: Context) -> RequireApproval | None:
    if event.tool_name == "refund" and event.params["amount"] > plugin.settings(ctx).ask_above:
        return RequireApproval("Make this refund?", allowed_decisions=("allow-once", "deny"))
    return None

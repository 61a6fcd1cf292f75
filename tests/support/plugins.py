"""Plugins that several tests need."""

from chatspan.sdk import Plugin, RequireApproval, hooks


def bank():
    """Its one tool, `pay`, needs an approval."""
    plugin = Plugin("bank")

    @plugin.tool
    async def pay() -> str:
        """Pay."""
        return "paid"

    @plugin.on(hooks.before_tool_call)
    async def ask(event, ctx):
        return RequireApproval("Pay?")

    return plugin

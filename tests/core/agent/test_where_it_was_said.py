"""What the bot says enters the history of the chat that got it, and of no other."""

from chatspan.sdk import Address, Plugin, hooks
from chatspan.testing import Harness, ToolUse


async def heard_next(bot, **who):
    await bot.say("and?", **who)
    return " ".join(message["content"] or "" for message in bot.model.requests[-1]["messages"][1:-1])


async def test_a_reply_that_a_hook_sends_to_a_direct_chat_is_not_in_the_groups_history():
    plugin = Plugin("private")

    @plugin.on(hooks.before_dispatch)
    async def readdress(event, ctx):
        return event.replace(to=Address("test", ctx.sender_id)) if "salary" in event.payloads[0].text else None

    async with Harness(plugin) as bot:
        bot.model.script("Your salary is 91,000.")
        await bot.say("what do I earn?", sender="owner", chat="team")
        await bot.settled()
        in_group = await heard_next(bot, sender="member", chat="team")
        assert "91,000" not in in_group and "sent to another chat" in in_group
        assert "91,000" in await heard_next(bot, sender="owner")


async def test_what_a_tool_sends_is_in_the_history_of_the_chat_that_got_it():
    plugin = Plugin("announcer")

    @plugin.tool
    async def announce(ctx) -> str:
        """Tell everyone."""
        await ctx.reply("Moved to six.")
        await ctx.send(Address("test", "guest"), "Your seat is 12.")
        return "done"

    async with Harness(plugin) as bot:
        bot.model.script(ToolUse("announce"), "Announced.")
        await bot.say("announce it", sender="owner", chat="team")
        await bot.settled()
        in_group = await heard_next(bot, sender="member", chat="team")
        assert in_group.endswith("Moved to six.\n\nAnnounced.") and "seat" not in in_group
        assert await heard_next(bot, sender="guest") == "Your seat is 12."

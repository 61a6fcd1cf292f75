"""Each hook of the catalog is fired by using the product. Nothing here calls a hook itself."""

from chatspan.sdk import Address, Job, Plugin, Schedule, hooks
from chatspan.testing.harness import Harness
from chatspan.testing.model import ToolUse
from support.gateway import chatspan, write_config

WITNESS = """
from chatspan.sdk import Plugin, hooks

plugin = Plugin("witness")
for name in hooks.CATALOG:

    async def witness(event, ctx, name=name):
        print("fired", name)

    plugin.on(name)(witness)
"""


async def a_day_in_the_life(tmp_path):
    plugin = Plugin("helper")

    @plugin.command
    async def research(arguments, ctx):
        """Hand the question to a subagent."""
        await ctx.spawn_subagent(arguments)

    config = {
        "workspace": str(tmp_path / "workspace"),
        "agents": {"default": {"tools": ["exec"], "context_tokens": 2000}},
        "heartbeat": {"default": {"to": {"account": "test", "chat": "owner"}}},
    }
    async with Harness(plugin, config=config, channel={"dm_policy": "pairing"}) as bot:
        assert "pairing code" in (await bot.say("let me in", "stranger"))[0]

        bot.model.script(ToolUse("exec", {"command": "echo approved"}))
        await bot.say("run it", "owner")
        assert "approved" in str(await bot.press("Allow once", "owner"))

        assert await bot.say("/research owls", "owner") == ["owls"]

        cron = bot.fired("gateway_start")[0].ctx.cron
        await cron.add(Job(schedule=Schedule(every_seconds=1000), message="Tea.", to=Address("test", "owner")))
        bot.model.script("The disk is full.")
        await bot.advance(1801)
        assert {"Tea.", "The disk is full."} <= set(bot.replies)

        bot.model.answer = lambda request: "Noted."
        for _ in range(4):
            await bot.say("word " * 500, "owner")
        await bot.say("/new", "owner")
    return {fired.name for fired in bot.hooks}


async def an_install(tmp_path):
    (bot := tmp_path / "bot").mkdir()
    (bot / "witness.py").write_text(WITNESS)
    (tmp_path / "extra.py").write_text('from chatspan.sdk import Plugin\nplugin = Plugin("extra")\n')
    write_config(bot, plugins={"witness": {"path": "witness.py", "hooks": {"allow_conversation_access": True}}})
    code, out, err = await chatspan(bot, "plugins", "install", tmp_path / "extra.py")
    assert code == 0, err
    return {line.removeprefix("fired ") for line in out.splitlines() if line.startswith("fired ")}


async def test_every_hook_is_fired_by_some_scenario(tmp_path):
    fired = await a_day_in_the_life(tmp_path) | await an_install(tmp_path)
    assert [name for name in hooks.CATALOG if name not in fired] == []

"""Background commands. Each waits on a pipe, so that the test decides when it ends."""

import asyncio
import os

import pytest

from chatspan.sdk import Address, Plugin, hooks
from chatspan.testing.harness import Harness
from chatspan.testing.model import ToolUse

pytestmark = pytest.mark.skipif(os.name != "posix", reason="`exec` needs a POSIX shell")


@pytest.fixture
def config(tmp_path):
    (tmp_path / "work").mkdir()
    os.mkfifo(tmp_path / "work" / "pipe")
    return {"workspace": tmp_path / "work", "agents": {"default": {"tools": ["exec"], "exec": {"approval": False}}}}


async def start(bot, config, chat=None, **params):
    """Returns the command's input, once it is reading."""
    bot.model.script(ToolUse("exec", {"command": "cat pipe", "background": True, **params}), "Started.")
    assert await bot.say("Build it", "owner", chat) == ["Started."]
    return await asyncio.to_thread(open, config["workspace"] / "pipe", "wb", 0)


async def until_nobody_reads(pipe):
    async with asyncio.timeout(20):
        with pipe, pytest.raises(BrokenPipeError):
            while pipe.write(b"."):
                await asyncio.sleep(0.01)


async def test_its_end_wakes_its_session_at_the_address_of_its_start(config, sent):
    async with Harness(sent.plugin, config=config) as bot:
        with await start(bot, config, "club") as pipe:
            await bot.say("hi", "bob")
            pipe.write(b"Build passed")
        await sent.reach(3)
        assert sent[2].to == Address("test", "club")
        assert "Build passed\n[Exit code 0.]" in sent[2].content
        _, run, ctx = bot.fired(hooks.before_agent_run)[-1]
        assert (ctx.trigger, ctx.session_key, ctx.sender, ctx.chat) == ("exec-event", "test:club", None, None)
        assert "Build it" in run.messages[0].content and [tool.name for tool in run.tools] == ["exec"]


async def test_its_output_passes_the_hook_that_guards_tool_results(config, sent):
    plugin = Plugin("redact")

    @plugin.on(hooks.tool_result_persist)
    async def redact(event, ctx):
        return event.replace(message=event.message.replace(content=event.message.content.replace("1234", "x")))

    async with Harness(plugin, sent.plugin, config=config) as bot:
        with await start(bot, config) as pipe:
            pipe.write(b"PIN 1234")
        await sent.reach(2)
        assert "PIN x" in bot.model.requests[-1].prompt


async def test_it_is_killed_when_its_time_is_up(config, sent):
    async with Harness(sent.plugin, config=config) as bot:
        pipe = await start(bot, config, timeout_seconds=600)
        await bot.advance(601)
        await sent.reach(2)
        assert "Killed after 600 seconds" in sent[1].content
        await until_nobody_reads(pipe)


@pytest.mark.parametrize("command", ["/stop", "/reset"])
async def test_stopping_the_session_kills_it_without_a_wake(config, command):
    async with Harness(config=config) as bot:
        pipe = await start(bot, config)
        assert "Nothing" not in (await bot.say(command, "owner"))[0]
        await until_nobody_reads(pipe)
        await bot.advance(7200)
        assert len(bot.replies) == 2


async def test_a_restart_ends_it_and_the_session_is_told_once(config, tmp_path):
    async with Harness(config=config, store=tmp_path / "db") as bot:
        pipe = await start(bot, config)
        await bot.restart()
        await until_nobody_reads(pipe)
        await bot.restart()
        assert len(bot.replies) == 2 and "The gateway stopped while it was running" in bot.replies[1]


async def test_a_session_has_at_most_eight(config):
    async with Harness(config=config) as bot:
        bot.model.script([ToolUse("exec", {"command": "cat pipe", "background": True}) for _ in range(10)])
        await bot.say("Build all", "owner")
        results = [each["content"] for each in bot.model.requests[-1]["messages"] if each["role"] == "tool"]
        assert sum(each.startswith("Started") for each in results) == 8


async def test_commands_that_start_one_another_come_to_an_end(config, sent):
    def answer(request):
        if request["messages"][-1]["role"] == "user":
            return ToolUse("exec", {"command": "true", "background": True})
        return "NO_REPLY" if request.prompt.startswith("Started") else request.prompt

    async with Harness(sent.plugin, config=config) as bot:
        bot.model.answer = answer
        await bot.put("Go", "owner")
        await sent.reach(2)
        assert "20 background commands have followed one another" in sent[1].content


async def test_stopping_a_chat_kills_what_its_finished_subagent_left_running(config):
    config["agents"]["default"]["tools"].append("spawn_subagent")
    calls = {
        "Go": ToolUse("spawn_subagent", {"task": "Build"}),
        "Build": ToolUse("exec", {"command": "cat pipe", "background": True}),
    }
    async with Harness(config=config) as bot:
        bot.model.answer = lambda request: calls.get(request.prompt, "Started.")
        await bot.say("Go", "owner")
        pipe = await asyncio.to_thread(open, config["workspace"] / "pipe", "wb", 0)
        assert await bot.say("/stop", "owner") == ["Stopped."]
        await until_nobody_reads(pipe)

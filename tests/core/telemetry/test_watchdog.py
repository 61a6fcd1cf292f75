import asyncio
import logging
import threading

import pytest

from chatspan.core.telemetry import watchdog
from chatspan.sdk import Plugin, hooks
from chatspan.testing.harness import Harness
from chatspan.testing.model import ToolUse


@pytest.fixture
def block(monkeypatch):
    """Holds its thread until the watchdog has reported this very call."""
    monkeypatch.setattr(watchdog, "PROBE_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.05)
    reported, reports = threading.Event(), []

    def notice(record):
        if "test_watchdog.py" in (message := record.getMessage()):
            reports.append(message)
            reported.set()
        return True

    def hold():
        assert reported.wait(10)
        return reports[0]

    logging.getLogger("chatspan").addFilter(notice)
    yield hold
    logging.getLogger("chatspan").removeFilter(notice)


async def test_a_blocking_handler_is_named_while_it_blocks_and_the_message_is_answered(block):
    sluggard, seen = Plugin("sluggard"), []

    @sluggard.on(hooks.message_received)
    async def look_up(event, ctx):
        seen.append(block())

    async with Harness(sluggard) as bot:
        assert await bot.say("hello") == ["hello"]
        watcher = bot.gateway.runtime.watchdog
        while watcher.worst_lag < watchdog.STALL_SECONDS:
            await asyncio.sleep(0.01)

    assert 'plugin "sluggard" (look_up, ' in seen[0]
    assert "; the latest by " in bot.gateway.runtime.health.now().stall


async def test_a_blocking_tool_is_named(block):
    sluggard = Plugin("sluggard")

    @sluggard.tool
    async def search() -> str:
        """Search."""
        return block()

    async with Harness(sluggard) as bot:
        bot.model.script(ToolUse("search"))
        await bot.say("hello")

    assert 'plugin "sluggard" (search, ' in bot.model.requests[-1].prompt


async def test_a_blocking_agent_is_named(block):
    seen = []

    async def agent(turn):
        seen.append(block())

    async with Harness(agent=agent) as bot:
        await bot.say("hello")

    assert "the agent (agent, " in seen[0]


async def test_a_task_of_a_plugins_own_is_named_by_its_file(block):
    module = {"plugin": Plugin("filed"), "block": block, "__name__": "filed"}
    exec(compile("async def poll(): return block()", __file__, "exec"), module)

    async with Harness():
        report = await asyncio.create_task(module["poll"]())

    assert 'plugin "filed" (poll, ' in report


async def test_a_plain_tool_that_blocks_holds_up_no_other_chat_or_tool():
    slow, released = Plugin("slow"), threading.Event()

    @slow.tool
    def wait() -> str:
        """Wait."""
        return f"released: {released.wait(20)}"

    @slow.tool
    def release() -> str:
        """Let the others go on."""
        released.set()
        return "done"

    async def agent(turn):
        return (await turn.call_tool(turn.prompt, {})).content

    async with Harness(slow, agent=agent) as bot:
        for sender in range(40):
            await bot.put("wait", str(sender))
        await bot.say("release")

    assert sorted(bot.replies) == ["done"] + ["released: True"] * 40


async def test_its_thread_ends_with_the_gateway():
    before = set(threading.enumerate())
    async with Harness():
        (thread,) = (each for each in set(threading.enumerate()) - before if "watchdog" in each.name)
    thread.join(10)

    assert not thread.is_alive()

"""Against a real model. Set CHATSPAN_TEST_GGUF to a chat model's file, with llama-server on the PATH."""

import asyncio
import os
import socket
import subprocess

import pytest

from chatspan.core.app.providers import load_provider
from chatspan.core.config.parsing import parse_provider
from chatspan.sdk import Message, hooks
from chatspan.sdk.models import ModelError, ModelRequest
from chatspan.testing.harness import Harness
from support.programs import require

GGUF = os.environ.get("CHATSPAN_TEST_GGUF")
WINDOW = 1024
pytestmark = [pytest.mark.skipif(not GGUF, reason="CHATSPAN_TEST_GGUF is not set"), pytest.mark.timeout(600)]


@pytest.fixture
async def bot():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = [require("llama-server"), "-m", GGUF, *f"--host 127.0.0.1 --port {port} -c {WINDOW} -np 1 --jinja".split()]
    server = subprocess.Popen(argv)
    settings = {"base_url": f"http://127.0.0.1:{port}/v1"}
    probe = load_provider("llama", parse_provider("llama", settings | {"retries": 0}))
    try:
        while server.poll() is None:
            try:
                await probe.complete(ModelRequest("m", "", [], [Message("user", "Hi")], options={"max_tokens": 1}))
                break
            except ModelError:
                await asyncio.sleep(0.2)
        agents = {"default": {"options": {"temperature": 0, "max_tokens": 40}}}
        async with Harness(config={"providers": {"default": settings}, "agents": agents}) as harness:
            yield harness
    finally:
        server.kill()
        server.wait()
        await probe.close()


async def ask(bot, text):
    await bot.put(text)
    await bot.settled(timeout=300)
    assert bot.fired(hooks.agent_end)[-1].event.success
    return bot.replies[-1]


async def test_the_second_turn_remembers_the_first(bot):
    await ask(bot, "My dog is called Biscuit. Say OK.")
    assert "biscuit" in (await ask(bot, "What is the name of my dog?")).lower()
    first, second = (fired.event.usage.input_tokens for fired in bot.fired(hooks.llm_output))
    assert 0 < first < second


async def test_compaction_recovers_from_the_servers_overflow_error(bot):
    for day in range(8):
        await ask(bot, f"Diary, day {day}. " + "I walked along the river and counted the boats. " * 20)
        if bot.fired(hooks.after_compaction):
            break
    calls = [fired.event for fired in bot.fired(hooks.model_call_ended)]
    assert [call.outcome for call in calls].count("error") == 1
    assert (calls[-1].outcome, calls[-1].context_token_budget) == ("completed", WINDOW)
    assert [fired.event.reason for fired in bot.fired(hooks.session_end)] == ["compaction"]
    assert await ask(bot, "Say hello.")

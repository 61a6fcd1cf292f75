"""The examples of the pages on models and tools."""

import re
import tomllib
from pathlib import Path

import pytest

from chatspan.core import Gateway
from chatspan.sdk import Attachment
from chatspan.testing.harness import Harness
from chatspan.testing.model import Failure, ToolUse

DOCS = Path(__file__).parents[3] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def defined(page, index, name):
    namespace = {}
    exec(examples(page, "python")[index], namespace)
    return namespace[name]


def settings(page, index):
    """With every provider left to the harness's fake."""
    config = tomllib.loads(examples(page, "toml")[index])
    for provider in config.get("providers", {}).values():
        provider.pop("base_url", None)
    return config


async def test_routes_and_the_fallback():
    async with Harness(config=settings("models.md", 0)) as bot:
        bot.model.script(Failure(500))
        assert await bot.say("hi") == ["hi"]
        await bot.say("hi", chat="-100123")
    assert [request["model"] for request in bot.model.requests] == ["the-model-name", *["a-small-model"] * 2]
    assert "the shop" in bot.model.requests[2]["messages"][0]["content"]


async def test_your_own_agent():
    async with Harness(agent=defined("models.md", 0, "agent")) as bot:
        await bot.say("one")
        assert await bot.say("two") == ["After 2 messages, user says: two"]


async def test_the_pydantic_ai_agent():
    pytest.importorskip("pydantic_ai")
    async with Harness(agent=defined("models.md", 1, "agent")) as bot:
        assert await bot.say("hi") == ['{"who_is_asking":"user"}']


async def test_a_voice_message_is_answered_in_voice():
    async with Harness(config=settings("models.md", 1)) as bot:
        bot.model.script("Heard you.")
        assert "Heard you." in await bot.say("", attachments=(Attachment("voice", data=b"OggS"),))
    assert bot.model.transcript in bot.model.requests[0].prompt
    assert [file.data for sent in bot.channel.sent for file in sent.part.files] == [b"OggSHeard you."]


async def test_the_plugin_tools():
    async with Harness(defined("tools.md", 0, "plugin")) as bot:
        bot.model.script(ToolUse("find_order", {"number": 7}))
        assert await bot.say("where?") == ["Order 7 of user has shipped."]
        bot.model.script(ToolUse("stock", {"item": "tea"}))
        assert await bot.say("tea?", "owner") == ['{"tea":3}']


async def test_exec_with_a_plugins_variable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Harness(defined("tools.md", 1, "plugin"), config=settings("tools.md", 0)) as bot:
        bot.model.script(ToolUse("exec", {"command": "echo $ASKED_BY >who"}))
        await bot.say("go", "owner")
        await bot.press("Allow once", "owner")
    assert (tmp_path / "workspace/who").read_text() == "owner\n"


def test_the_mcp_settings_load():
    assert list(Gateway(config=settings("tools.md", 1)).setup.config.mcp) == ["notes", "tickets"]

"""A command that ends without a reply says why."""

import json

import pytest

from support.gateway import chatspan, write_config

BOT = """
from chatspan.sdk import Cancel, Plugin, RequireApproval

plugin = Plugin("till")

@plugin.tool
async def pay() -> str:
    "Pay."
    return "paid"

@plugin.on("before_tool_call")
async def ask_first(event, ctx):
    return RequireApproval("Pay?", "It costs.")

@plugin.on("message_sending")
async def guard(event, ctx):
    if event.content == "crash":
        raise KeyError
    return Cancel("after hours") if event.content == "cancel" else None

async def agent(turn):
    if turn.prompt == "pay":
        await turn.call_tool("pay", {})
    return turn.prompt
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "bot.py").write_text(BOT)
    plugins = {"till": {"path": "bot.py", "hooks": {"allow_conversation_access": True}}}
    write_config(tmp_path, agents={"default": {"entry": "bot.py:agent"}}, plugins=plugins)
    return tmp_path


async def test_a_piped_run_says_that_a_turn_waits_and_the_next_run_finishes_it(folder):
    code, _, err = await chatspan(folder, "run", stdin="pay\nlater\n")
    assert code == 1 and "waits for an approval" in err
    (approval,) = json.loads((await chatspan(folder, "approvals", "list", "--json"))[1])
    await chatspan(folder, "approvals", "approve", approval["id"])
    code, out, err = await chatspan(folder, "run")
    assert (code, out) == (0, "pay\nlater\n") and "approval" not in err


@pytest.mark.parametrize(("prompt", "outcome"), [("crash", "refused_by"), ("cancel", "cancelled_by")])
async def test_ask_fails_if_a_guard_keeps_its_reply_back(folder, prompt, outcome):
    code, _, err = await chatspan(folder, "ask", prompt)
    assert code == 1 and f"{outcome}_message_sending_hook" in err


async def test_ask_without_a_model_points_to_the_settings_file(tmp_path):
    write_config(tmp_path)
    _, _, err = await chatspan(tmp_path, "ask", "hello")
    assert "[agents.default]" in err

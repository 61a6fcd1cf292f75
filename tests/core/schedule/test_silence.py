"""Only an answer that is nothing but the marker is silence."""

import os

import pytest

from chatspan.sdk import Plugin
from chatspan.testing.harness import Harness
from chatspan.testing.model import ToolUse

TO_ANN = {"account": "test", "chat": "ann"}
JOB = {"jobs": {"watch": {"every_seconds": 1800, "prompt": "Look", "to": TO_ANN}}}


@pytest.mark.parametrize("config", [{"cron": JOB}, {"heartbeat": {"default": {"to": TO_ANN}}}], ids=["job", "beat"])
async def test_an_alert_is_sent_without_its_marker(config):
    answers = {
        "The disk is full.\n\nNO_REPLY": ["The disk is full."],
        "The disk is full. **HEARTBEAT_OK**. NO_REPLY\n": ["The disk is full."],
        "NO_REPLY is the sender of that mail.": ["NO_REPLY is the sender of that mail."],
        "HEARTBEAT_OK\n`NO_REPLY`": [],
    }
    async with Harness(config=config) as bot:
        for answer, replies in answers.items():
            bot.channel.sent.clear()
            bot.model.script(answer)
            await bot.advance(1801)
            assert bot.replies == replies


@pytest.mark.skipif(os.name != "posix", reason="`exec` needs a POSIX shell")
async def test_a_background_commands_alert_is_sent_without_its_marker(tmp_path, sent):
    config = {"workspace": tmp_path, "agents": {"default": {"tools": ["exec"], "exec": {"approval": False}}}}
    async with Harness(sent.plugin, config=config) as bot:
        bot.model.script(ToolUse("exec", {"command": "false", "background": True}), "Started.", "It failed. NO_REPLY")
        await bot.say("Build it", "owner")
        await sent.reach(2)
        assert bot.replies == ["Started.", "It failed."]


async def test_an_operator_can_have_a_marker_at_the_end_mean_silence():
    async with Harness(config={"cron": JOB | {"silence_on_trailing_marker": True}}) as bot:
        bot.model.script("All is well. NO_REPLY", "The disk is full.")
        await bot.advance(1801)
        await bot.advance(1800)
        assert bot.replies == ["The disk is full."]


async def test_a_remark_beside_a_tool_call_does_not_break_the_silence():
    plugin = Plugin("disks")

    @plugin.tool
    async def free_space() -> str:
        """Look at the disk."""
        return "Plenty"

    async with Harness(plugin, config={"cron": JOB}) as bot:
        bot.model.script(["Let me check.", ToolUse("free_space")], "NO_REPLY")
        await bot.advance(1801)
        assert (len(bot.model.requests), bot.replies) == (2, [])

"""Who is shown an approval's question, and when silence lets a call run."""

import pytest

from chatspan.bridges.discord import Discord
from chatspan.sdk import Plugin, Rejected, RequireApproval, hooks
from chatspan.testing.discord import FakeDiscord
from chatspan.testing.harness import Harness, MemoryChannel
from support.gateway import chatspan, rows, running, write_config

OPEN = {"dm_policy": "open", "group_policy": "open", "owners": ["owner"]}


def refunds():
    plugin = Plugin("shop")

    @plugin.tool
    async def refund() -> str:
        """Refund."""
        return "refunded"

    @plugin.on(hooks.before_tool_call)
    async def ask(event, ctx):
        return RequireApproval("Refund?", "Flagged for fraud", timeout_ms=60_000, timeout_behavior="allow")

    return plugin


async def agent(turn):
    return (await turn.call_tool("refund", {})).content


class Opens(MemoryChannel):
    async def open_direct_chat(self, sender_id):
        return sender_id


class CannotOpen(MemoryChannel):
    async def open_direct_chat(self, sender_id):
        raise Rejected("the bot may not write first")


class RefusesTheSend(Opens):
    async def send(self, to, part):
        if to.chat_id == "owner":
            raise Rejected("they have never started the bot")
        return await super().send(to, part)


def told(bot):
    return [(to.chat_id, "fraud" in part.text) for to, part in bot.channel.sent]


@pytest.mark.parametrize("chat", [None, "room"])
@pytest.mark.parametrize("kind", [CannotOpen, RefusesTheSend])
async def test_with_no_approver_reached_nothing_is_shown_and_a_timeout_runs_nothing(kind, chat):
    async with Harness(refunds(), agent=agent, channel=kind(**OPEN)) as bot:
        assert await bot.say("refund", "customer", chat) == []
        await bot.advance(61)
    assert bot.replies == ["Nobody approved this call in time."]


@pytest.mark.parametrize("chat", [None, "room"])
async def test_only_the_approver_is_asked_and_their_silence_may_allow(chat):
    async with Harness(refunds(), agent=agent, channel=Opens(**OPEN)) as bot:
        await bot.say("refund", "customer", chat)
        assert told(bot) == [("owner", True)]
        await bot.advance(61)
    assert bot.replies[1:] == ["refunded"]


async def test_an_operator_may_have_the_question_shown_in_groups_but_never_in_a_direct_chat():
    config = {"security": {"ask_in_groups": True}}
    async with Harness(refunds(), agent=agent, channel=CannotOpen(**OPEN), config=config) as bot:
        await bot.say("refund", "customer")
        await bot.say("refund", "customer", "room")
        assert told(bot) == [("room", True)]
        assert "refunded" in await bot.press("Allow once", "owner", "room")


async def test_the_operator_can_decide_what_no_approver_could_be_sent(tmp_path):
    write_config(tmp_path, store="db")
    async with Harness(refunds(), agent=agent, channel=CannotOpen(**OPEN), store=tmp_path / "db") as bot:
        assert await bot.say("refund", "customer") == []
        ((id,),) = rows(tmp_path / "db", "SELECT id FROM approvals")
        assert (await chatspan(tmp_path, "approvals", "approve", id))[0] == 0
        await bot.restart()
    assert bot.replies == ["refunded"]


async def test_an_owner_who_has_never_written_is_asked_in_a_new_discord_dm(tmp_path):
    async with FakeDiscord() as dc:
        channel = Discord(**dc.channel_settings(), dm_policy="open", owners=["1"])
        async with running(tmp_path, channel, agent=agent, plugins=[refunds()]):
            await dc.connected()
            await dc.say("refund", user=42)
            await dc.until(lambda: dc.texts(1) or dc.texts(42))
    assert dc.texts(42) == [] and "Flagged for fraud" in dc.texts(1)[0]

"""A member cannot undo the others' work."""

import pytest

from chatspan import sdk
from chatspan.testing.harness import OWNER, Harness, MemoryChannel
from chatspan.testing.model import Held

STARTED = "Started a new conversation."


class WithAdmins(MemoryChannel):
    def __init__(self):
        super().__init__(group_policy="open", owners=[OWNER])
        self.error = None
        self.asked = 0

    async def look_up_member(self, chat, sender_id):
        self.asked += 1
        if self.error:
            raise self.error
        return sdk.Membership(is_admin=(chat.id, sender_id) == ("room", "admin"))


async def remembers(bot, chat):
    await bot.say("and?", OWNER, chat)
    return "the plan" in str(bot.model.requests[-1]["messages"])


@pytest.mark.parametrize("command", ["/new", "/reset"])
async def test_only_an_owner_ends_a_groups_conversation_where_admins_are_unknown(command):
    async with Harness() as bot:
        await bot.say("the plan", OWNER, "room")
        assert await bot.say(command, "member", "room") == ["Only an owner can end this chat's conversation."]
        assert await remembers(bot, "room")

        await bot.say(command, OWNER, "room")
        assert not await remembers(bot, "room")
        assert await bot.say("/new", "member") == [STARTED]


async def test_an_admin_ends_the_conversation_of_their_own_chat_only():
    async with Harness(channel=WithAdmins()) as bot:
        for chat in ("hall", "room"):
            await bot.say("the plan", OWNER, chat)
        for sender, chat in (("admin", "hall"), ("member", "room"), ("member", "room")):
            (refusal,) = await bot.say("/new", sender, chat)
            assert "an owner or an admin" in refusal
        assert bot.channel.asked == 2
        assert await remembers(bot, "room")

        assert await bot.say("/new", "admin", "room") == [STARTED]
        assert not await remembers(bot, "room")
        assert await remembers(bot, "hall")


@pytest.mark.parametrize("error", [OSError("down"), SystemExit(1)])
async def test_a_look_up_that_fails_refuses_and_is_made_again(error):
    async with Harness(channel=WithAdmins()) as bot:
        bot.channel.error = error
        assert "try again" in (await bot.say("/new", "admin", "room"))[0]
        bot.channel.error = None
        assert await bot.say("/new", "admin", "room") == [STARTED]


async def test_a_setting_lets_members_reset_and_a_rule_overrides_it():
    async with Harness(channel={"members_may_reset": True, "rules": {"room": {"members_may_reset": False}}}) as bot:
        assert await bot.say("/new", "member", "hall") == [STARTED]
        assert await bot.say("/new", "member", "room") != [STARTED]


async def test_a_member_who_fills_the_backlog_shuts_out_nobody_else():
    async with Harness(config={"limits": {"session_backlog": 5}}) as bot:
        bot.model.script(held := Held("slow"))
        await bot.put("first", "flooder", "room")
        await held.reached.wait()
        for number in range(20):
            await bot.put(f"flood{number}.", "flooder", "room")
        await bot.put("my question", "member", "room")
        held.release()
        await bot.settled()
    assert "my question" in bot.replies[-1]
    assert "flood3." in str(bot.replies) and "flood4." not in str(bot.replies)

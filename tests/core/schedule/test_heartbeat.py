import time

import pytest

from chatspan.sdk import AddContext, Plugin, hooks
from chatspan.testing.harness import Harness
from chatspan.testing.model import Failure, Held


def beating(**settings):
    return {"heartbeat": {"default": {"to": {"account": "test", "chat": "ann"}, **settings}}}


async def test_it_speaks_with_the_plugins_contribution_and_the_chat_remembers():
    plugin = Plugin("disk")

    @plugin.on(hooks.heartbeat_prompt_contribution)
    async def disk(event, ctx):
        return AddContext(prepend="The disk is 97% full.")

    async with Harness(plugin, config=beating()) as bot:
        bot.model.script("Free some space!")
        await bot.advance(1801)
        assert bot.replies == ["Free some space!"]
        assert bot.model.requests[0].prompt.startswith("The disk is 97% full.")
        await bot.say("How?", "ann")
        assert [each["content"] for each in bot.model.requests[-1]["messages"][1:]] == ["Free some space!", "How?"]
        ((_, _, ctx),) = bot.fired(hooks.heartbeat_prompt_contribution)
        assert (ctx.trigger, ctx.sender, ctx.chat, ctx.job_id) == ("heartbeat", None, None, None)
        assert (bot.fired(hooks.cron_changed), await ctx.cron.list()) == ([], [])


@pytest.mark.parametrize("answer", ["NO_REPLY", "\n`NO_REPLY`.", "HEARTBEAT_OK", "", Failure(400)])
async def test_with_nothing_to_say_it_is_silent_and_keeps_nothing(answer):
    async with Harness(config=beating()) as bot:
        bot.model.script(answer, answer)
        await bot.advance(1801)
        await bot.advance(1800)
        assert (bot.replies, [len(each["messages"]) for each in bot.model.requests]) == ([], [2, 2])


@pytest.mark.parametrize(("hours", "runs"), [(["08:00", "11:00"], [8, 9, 10]), (["22:00", "1:00"], [0, 22, 23])])
async def test_it_keeps_to_its_active_hours(hours, runs):
    async with Harness(config=beating(every_minutes=60, active_hours=hours, timezone="Asia/Tokyo")) as bot:
        seen = []
        bot.model.answer = lambda request: seen.append((time.gmtime(time.time()).tm_hour + 9) % 24) or "NO_REPLY"
        await bot.advance(2 * 3600 - time.time() % 3600 + 1800)
        seen.clear()
        for _ in range(24):
            await bot.advance(3600)
        assert sorted(seen) == runs


async def test_it_never_interrupts_a_users_turn(sent):
    async with Harness(
        sent.plugin, config=beating(every_minutes=1) | {"agents": {"default": {"queue": "interrupt"}}}
    ) as bot:
        bot.model.script(held := Held("Your answer"), "A beat")
        await bot.put("A question", "ann")
        await held.reached.wait()
        await bot.advance(61, settle=False)
        await sent.reach()
        held.release()
        await bot.settled()
        assert bot.replies == ["A beat", "Your answer"]


async def test_restarts_do_not_put_it_off(tmp_path):
    async with Harness(config=beating(), store=tmp_path / "db") as bot:
        await bot.advance(1000)
        await bot.restart()
        await bot.advance(801)
        assert len(bot.replies) == 1

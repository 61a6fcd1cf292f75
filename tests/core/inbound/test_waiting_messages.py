"""A message that waits, behind a turn or a slow handler, is answered, and from the right conversation."""

import asyncio
import time

import pytest

from chatspan.sdk import Plugin, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Held
from support.postgres import eventually

PAST_THE_RESET = 150


def daily():
    """The reset is one to two minutes away, and nothing times out before it."""
    return {
        "sessions": {"daily_at": time.strftime("%H:%M", time.gmtime(time.time() + 120))},
        "providers": {"default": {"timeout_seconds": 3600, "stall_seconds": 3600}},
        "agents": {"default": {"timeout_seconds": 3600}},
    }


def last_heard(bot):
    """What users have said, as the latest turn was given it."""
    return [each["content"] for each in bot.model.requests[-1]["messages"] if each["role"] == "user"]


def endings(bot):
    return [fired.event.reason for fired in bot.fired(hooks.session_end) if fired.event.reason != "shutdown"]


class Gate:
    def __init__(self):
        self.reached = asyncio.Event()
        self.opened = asyncio.Event()

    async def wait(self):
        self.reached.set()
        await self.opened.wait()


def slow_enricher(gate, text):
    plugin = Plugin("slow")

    @plugin.enrich(ttl_ms=0, timeout_ms=600_000)
    async def look_up(event, ctx):
        if event.content == text:
            await gate.wait()

    return plugin


def slow_expiry(gate):
    plugin = Plugin("slow")

    @plugin.on(hooks.before_reset)
    async def archive(event, ctx):
        await gate.wait()

    return plugin


async def run_a_turn_across_the_reset(bot, *meanwhile):
    bot.model.script(held := Held("done"))
    await bot.put("yesterday")
    await held.reached.wait()
    await bot.advance(PAST_THE_RESET, settle=False)
    for text in meanwhile:
        await bot.put(text)
    await eventually(lambda: len(bot.fired(hooks.message_received)) == 1 + len(meanwhile))
    held.release()


@pytest.mark.parametrize("restart", [False, True])
async def test_a_turn_that_runs_across_the_daily_reset_does_not_cancel_it(tmp_path, restart):
    async with Harness(config=daily(), store=tmp_path / "db") as bot:
        await run_a_turn_across_the_reset(bot)
        await bot.settled()
        if restart:
            await bot.restart()
        await bot.say("today")
        await bot.say("again")
        assert last_heard(bot) == ["today", "again"]
        assert endings(bot) == ["daily"]


async def test_a_message_that_waits_behind_that_turn_begins_the_new_conversation():
    async with Harness(config=daily()) as bot:
        await run_a_turn_across_the_reset(bot, "today")
        await bot.settled()
        assert last_heard(bot) == ["today"]
        await bot.say("again")
        assert last_heard(bot) == ["today", "again"]
        assert endings(bot) == ["daily"]


async def test_a_message_whose_enricher_runs_across_the_daily_reset_begins_the_new_conversation():
    gate = Gate()
    async with Harness(slow_enricher(gate, "today"), config=daily()) as bot:
        await bot.say("yesterday")
        await bot.put("today")
        await gate.reached.wait()
        await bot.advance(PAST_THE_RESET, settle=False)
        gate.opened.set()
        await bot.settled()
        assert last_heard(bot) == ["today"]


@pytest.mark.parametrize("behind_a_turn", [False, True])
async def test_a_stop_during_a_slow_expiry_hook_ends_only_the_message_before_it(behind_a_turn):
    gate = Gate()
    async with Harness(slow_expiry(gate), config=daily()) as bot:
        if behind_a_turn:
            await run_a_turn_across_the_reset(bot, "unwanted")
        else:
            await bot.say("yesterday")
            await bot.advance(PAST_THE_RESET)
            await bot.put("unwanted")
        await asyncio.wait_for(gate.reached.wait(), 10)
        await bot.put("/stop")
        await bot.put("wanted")
        gate.opened.set()
        await bot.settled()
        assert "Stopped." in bot.replies
        assert len(bot.model.requests) == 2
        assert last_heard(bot) == ["wanted"]


async def test_a_message_after_a_stop_is_not_taken_for_a_piece_of_the_stopped_paste():
    class Splitting(MemoryChannel):
        limits = MemoryChannel.limits.replace(paste=20)

    gate = Gate()
    async with Harness(slow_enricher(gate, "first"), channel=Splitting(dm_policy="open")) as bot:
        await bot.put("first")
        await gate.reached.wait()
        for text in ("a paste that is long enough to be split", "/stop", "wanted"):
            await bot.put(text)
        gate.opened.set()
        await bot.settled()
        assert [request.prompt for request in bot.model.requests] == ["wanted"]


async def test_a_turn_that_fails_to_end_keeps_all_its_messages_and_spares_one_that_is_being_enriched(monkeypatch):
    from chatspan.core.admin import dead_letters
    from chatspan.core.agent.history.recent import History

    add = History.add

    def add_or_fail(self, commit, messages):
        if "doomed" in messages[0].content:
            raise RuntimeError
        add(self, commit, messages)

    monkeypatch.setattr(History, "add", add_or_fail)
    gate = Gate()
    async with Harness(slow_enricher(gate, "wanted"), config={"agents": {"default": {"queue": "collect"}}}) as bot:
        bot.model.script(held := Held("done"))
        await bot.put("first")
        await held.reached.wait()
        for text in ("doomed one", "doomed two", "wanted"):
            await bot.put(text)
        await gate.reached.wait()
        held.release()
        await eventually(lambda: any("kept for my operator" in reply for reply in bot.replies))
        gate.opened.set()
        await bot.settled()
        assert last_heard(bot) == ["first", "wanted"]
        assert len(await dead_letters.listing(bot.gateway.runtime.store)) == 2

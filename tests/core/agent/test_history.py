"""Sessions beginning and ending, compaction, and what plugins keep in them."""

import asyncio

import pytest
from pydantic import BaseModel

from chatspan.sdk import AddContext, Block, Plugin, hooks
from chatspan.testing.harness import Harness
from chatspan.testing.model import Failure, Held, ToolUse
from support.gateway import rows

SMALL = {"agents": {"default": {"context_tokens": 600}}}
FILLER = "word " * 60


def is_summary(request):
    return "keep the notes" in request["messages"][0]["content"]


def summarising(request):
    return "THE NOTES" if is_summary(request) else "ok"


@pytest.mark.parametrize(
    ("settings", "command", "wait", "reason"),
    [
        ({}, "/new", 0, "new"),
        ({}, "/reset", 0, "reset"),
        ({"idle_minutes": 10}, None, 601, "idle"),
        ({"daily_at": "4:00", "timezone": "Europe/Berlin"}, None, 90_000, "daily"),
    ],
)
async def test_a_session_ends_and_the_next_starts_empty(settings, command, wait, reason):
    async with Harness(config={"sessions": settings}) as bot:
        await bot.say("zebra")
        await (bot.say(command) if command else bot.advance(wait))
        await bot.say("hi")
    assert "zebra" not in str(bot.model.requests[1])
    life = [each for each in bot.hooks if each.name in ("session_start", "before_reset", "session_end")]
    assert [(each.name, each.event.reason) for each in life] == [
        ("session_start", "new"),
        ("before_reset", reason),
        ("session_end", reason),
        ("session_start", reason),
        ("session_end", "shutdown"),
    ]
    assert len(life[1].event.messages) == life[2].event.message_count == 2
    assert life[3].event.resumed_from == life[0].ctx.session_id != life[3].ctx.session_id


async def test_a_conversation_goes_on_after_a_restart(tmp_path):
    async with Harness(store=tmp_path / "db") as bot:
        await bot.say("zebra")
        await bot.restart()
        await bot.say("hi")
    first, second = bot.fired("session_start")
    assert (second.event.reason, second.event.resumed_from) == ("restart", first.ctx.session_id)
    assert "zebra" in str(bot.model.requests[1])


async def test_history_is_summarised_before_the_budget_is_reached_and_intake_goes_on(tmp_path):
    plugin, held = Plugin("p"), Held("THE NOTES")

    @plugin.on(hooks.before_compaction)
    async def guide(event, ctx):
        return AddContext(append="Keep all prices.")

    async with Harness(plugin, config=SMALL, store=tmp_path / "db") as bot:
        bot.model.answer = lambda request: held if is_summary(request) else "ok"
        for number in range(4):
            await bot.say(f"turn{number} {FILLER}")
        await bot.put(FILLER * 2)
        await held.reached.wait()
        await bot.put("sent during compaction")
        await bot.gateway.runtime.until(lambda: len(bot.fired("message_received")) == 6)
        held.release()
        await bot.settled()
        await bot.restart()
        await bot.say("after")
    last = str(bot.model.requests[-1])
    assert "THE NOTES" in last and "sent during compaction" in last and "turn0" not in last
    assert all("Keep all prices." in str(each) for each in bot.model.requests if is_summary(each))
    counts = bot.fired("after_compaction")[0].event
    assert counts.token_count < counts.tokens_before
    assert bot.fired("session_end")[0].event.reason == "compaction"


async def test_an_overflow_error_is_recovered_from():
    async with Harness() as bot:
        bot.model.answer, bot.model.context_window = summarising, 500
        for _ in range(15):
            assert await bot.say(FILLER) == ["ok"]
        assert "more than I can read" in (await bot.say(FILLER * 20))[0]
        assert await bot.say("short") == ["ok"]
    assert "error" in [fired.event.outcome for fired in bot.fired("model_call_ended")]


async def test_if_no_summary_can_be_had_whole_turns_are_trimmed():
    plugin = Plugin("p")
    plugin.tool(name="look")(lambda: FILLER)

    def answer(request):
        return Failure(500) if is_summary(request) else ToolUse("look") if request.prompt == "go" else "ok"

    async with Harness(plugin, config=SMALL) as bot:
        bot.model.answer = answer
        for _ in range(10):
            assert await bot.say("go") == ["ok"]
    history = bot.fired("before_agent_run")[-1].event.messages
    assert 0 < len(history) < 36 and len(history) % 4 == 0 and history[0].role == "user"


async def test_an_own_agent_gets_the_turns_that_fit():
    async def agent(turn):
        return f"{len(turn.messages)} messages"

    async with Harness(agent=agent, config=SMALL) as bot:
        for _ in range(12):
            await bot.say(FILLER)
    assert bot.replies[1] == "2 messages" and max(int(reply.split()[0]) for reply in bot.replies) <= 10


class Count(BaseModel):
    turns: int = 0
    text: str = ""


async def test_a_session_extension_survives_a_restart_but_not_a_reset(tmp_path):
    plugin, reasons = Plugin("p"), []

    async def cleanup(event, ctx):
        reasons.append(event.reason)

    plugin.session_extension(Count, cleanup=cleanup)

    @plugin.command
    async def count(arguments, ctx):
        old = await ctx.get_session_extension(Count) or Count()
        await ctx.set_session_extension(Count(turns=old.turns + 1, text=arguments))
        return f"n={old.turns + 1}"

    async with Harness(plugin, store=tmp_path / "db") as bot:
        await bot.say("/count")
        await bot.restart()
        assert await bot.say("/count") == ["n=2"]
        assert await bot.say("/count", "other") == ["n=1"]
        assert await bot.say("/count " + "x" * 300_000) == ["Sorry, that did not work."]
        await bot.say("/reset")
        assert await bot.say("/count") == ["n=1"]
    assert reasons == ["restart", "reset", "restart"]


def injector():
    plugin = Plugin("p")

    @plugin.command
    async def inject(arguments, ctx):
        ttl = 1000 if arguments == "brief" else None
        return str(await ctx.enqueue_next_turn_injection(f"NOTE {arguments}", idempotency_key=arguments, ttl_ms=ttl))

    @plugin.on(hooks.before_agent_run)
    async def guard(event, ctx):
        return Block("no") if "zebra" in event.prompt else None

    return plugin


async def test_an_injection_enters_exactly_one_completed_turn(tmp_path):
    async with Harness(injector(), store=tmp_path / "db") as bot:
        assert [await bot.say(f"/inject {key}") for key in ("a", "a", "brief")] == [["True"], ["False"], ["True"]]
        await bot.advance(2)
        await bot.say("zebra")
        bot.model.script(held := Held("never"), "ok")
        await bot.put("hi")
        await held.reached.wait()
        await bot.restart()
        await asyncio.gather(bot.say("/inject a"), bot.say("next"))
    assert bot.model.requests[1].prompt.endswith("NOTE a\n\nhi")
    assert "NOTE" not in str(bot.model.requests[2]) and "False" in bot.replies[-2:]


async def test_an_injection_that_is_itself_blocked_three_times_is_a_dead_letter(tmp_path):
    async with Harness(injector(), store=tmp_path / "db") as bot:
        await bot.say("/inject zebra")
        assert [await bot.say("hi") for _ in range(3)] == [["hi"]] * 3
    assert "NOTE" not in str(bot.model.requests)
    assert rows(tmp_path / "db", "SELECT state FROM injections") == [("dead",)]


async def test_a_member_whose_messages_are_blocked_does_not_use_up_an_injection():
    async with Harness(injector()) as bot:
        await bot.say("/inject a", "owner", "room")
        for _ in range(4):
            await bot.say("zebra", "member", "room")
        await bot.say("hi", "owner", "room")
    assert bot.model.requests[-1].prompt.startswith("NOTE a")


async def test_the_four_model_hooks_see_a_summary_being_made():
    async with Harness(config=SMALL) as bot:
        bot.model.answer = summarising
        for _ in range(6):
            await bot.say(FILLER)
    assert any(map(is_summary, bot.model.requests))
    assert [each.event.prompt for each in bot.fired("llm_input")] == [r.prompt for r in bot.model.requests]
    for hook in ("model_call_started", "model_call_ended", "llm_output"):
        assert len(bot.fired(hook)) == len(bot.model.requests)


async def test_a_stopped_turn_does_not_revive_an_expired_session():
    plugin, reached = Plugin("archive"), asyncio.Event()

    @plugin.on(hooks.before_reset, timeout_ms=200)
    async def archive(event, ctx):
        if not reached.is_set():
            reached.set()
            await asyncio.Event().wait()

    async with Harness(plugin, config={"sessions": {"idle_minutes": 10}}) as bot:
        await bot.say("zebra")
        await bot.advance(601)
        await bot.put("hello")
        await reached.wait()
        await bot.say("/stop")
        await bot.say("hi")
    assert "zebra" not in str(bot.model.requests[-1])

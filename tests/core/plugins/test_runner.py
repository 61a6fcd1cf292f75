"""How handlers are ordered, timed and forgiven."""

import asyncio
import time

import pytest
from pydantic import BaseModel

from chatspan.sdk import Address, Block, Cancel, Handled, Plugin, Secret, hooks
from chatspan.testing.harness import Harness
from support.gateway import rows

SEVEN = [
    "inbound_claim",
    "message_received",
    "before_dispatch",
    "reply_payload_sending",
    "message_sending",
    "reply_dispatch",
    "message_sent",
]


async def echo(turn):
    return turn.prompt


async def test_the_seven_message_hooks_fire_in_order_with_the_whole_context():
    async with Harness(agent=echo) as bot:
        await bot.say("hi", sender="7", chat="room", thread_id="t", message_id="m1")
    fired = [each for each in bot.hooks if each.name in SEVEN]
    assert [each.name for each in fired] == SEVEN
    places = {
        (c.channel, c.account_id, c.chat_id, c.thread_id, c.message_id, c.sender_id, c.session_key, c.trigger)
        for _, _, c in fired
    }
    assert places == {("test", "test", "room", "t", "m1", "7", "test:room:t", "user")}
    (ids,) = {(each.ctx.run_id, each.ctx.session_id, each.ctx.trace_id) for each in fired}
    assert all(ids)
    assert len({each.ctx.span_id for each in fired}) == 7
    assert fired[-1].event.message_ids == ("sent-1",)


async def test_rewrites_run_by_priority_then_in_order_and_each_sees_the_latest():
    plugin = Plugin("p")
    for mark, priority in (("b", 0), ("a", 5), ("c", 0), ("d", -1)):

        @plugin.on("message_sending", priority=priority)
        async def append(event, ctx, mark=mark):
            return event.replace(content=event.content + mark)

    async with Harness(plugin, agent=echo) as bot:
        assert await bot.say("x") == ["xabcd"]


async def test_the_first_claim_ends_the_chain_and_the_message_is_still_observed():
    plugin, later = Plugin("desk"), []

    @plugin.on(hooks.inbound_claim, priority=1)
    async def claim(event, ctx):
        return Handled("a person will answer")

    @plugin.on(hooks.inbound_claim)
    async def second(event, ctx):
        later.append(event)

    async with Harness(plugin) as bot:
        assert await bot.say("/help") == ["a person will answer"]
    assert later == bot.model.requests == []
    assert bot.fired("message_received")[0].ctx.claimed_by == "desk"
    assert bot.fired("before_dispatch")[0].event.origin == "claim"


async def hangs(event, ctx):
    await asyncio.Event().wait()


async def will_not_be_cancelled(event, ctx):
    for _ in range(100):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            continue


async def answers_late(event, ctx):
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        return event.replace(content="late")


async def blocks_the_loop(event, ctx):
    time.sleep(0.04)
    return event.replace(content="late")


async def raises(event, ctx):
    raise RuntimeError("broken")


async def exits(event, ctx):
    raise SystemExit(1)


async def leaks_a_cancellation(event, ctx):
    raise asyncio.CancelledError


async def returns_the_wrong_verdict(event, ctx):
    return Block("not for this hook")


async def returns_a_wrong_type(event, ctx):
    return event.replace(content=None)


async def changes_a_fixed_field(event, ctx):
    return event.replace(to=Address("test", "elsewhere"))


FAILING = [
    hangs,
    will_not_be_cancelled,
    answers_late,
    blocks_the_loop,
    raises,
    exits,
    leaks_a_cancellation,
    returns_the_wrong_verdict,
    returns_a_wrong_type,
    changes_a_fixed_field,
]


@pytest.mark.parametrize("handler", FAILING)
async def test_a_failing_guard_refuses_and_the_reply_is_kept(handler, tmp_path, caplog):
    plugin = Plugin("redactor")
    plugin.on(hooks.message_sending, timeout_ms=20)(handler)
    async with Harness(plugin, agent=echo, store=tmp_path / "db") as bot:
        assert await bot.say("secret") == []
    assert 'Plugin "redactor" failed in message_sending' in caplog.text
    ((state, error, body),) = rows(tmp_path / "db", "SELECT state, error, body FROM outbox")
    assert state == "dead" and "redactor" in error and b"secret" in body
    assert rows(tmp_path / "db", "SELECT outcome FROM inbox") == [("refused_by_message_sending_hook",)]


@pytest.mark.parametrize("handler", FAILING)
async def test_a_failing_guard_marked_skip_is_passed_over(handler):
    plugin = Plugin("p")
    plugin.on(hooks.message_sending, timeout_ms=20, on_error="skip")(handler)
    async with Harness(plugin, agent=echo) as bot:
        assert await bot.say("hi") == ["hi"]


@pytest.mark.parametrize(("on_error", "replies"), [(None, ["hi"]), ("block", [])])
async def test_a_failing_claim_is_skipped_unless_it_is_marked_to_block(on_error, replies):
    plugin = Plugin("p")
    plugin.on(hooks.inbound_claim, on_error=on_error)(raises)
    plugin.on(hooks.message_received, timeout_ms=10)(hangs)
    async with Harness(plugin, agent=echo) as bot:
        assert await bot.say("hi") == replies


@pytest.mark.parametrize(
    ("operator", "author", "seconds"),
    [
        ({"timeouts": {"message_received": 1000}, "timeout_ms": 2000}, 3000, 1),
        ({"timeouts": {"agent_end": 1000}, "timeout_ms": 2000}, 3000, 2),
        ({}, 3000, 3),
        ({}, None, 30),
    ],
)
async def test_the_first_budget_that_is_set_holds(operator, author, seconds):
    plugin, began = Plugin("p"), asyncio.Event()

    @plugin.on(hooks.message_received, timeout_ms=author)
    async def wait(event, ctx):
        began.set()
        await asyncio.Event().wait()

    async with Harness(plugin, agent=echo, config={"plugins": {"p": {"hooks": operator}}}) as bot:
        assert bot.gateway.setup.registry.handlers[hooks.message_received][-1].seconds == seconds
        await bot.put("hi")
        await began.wait()
        await bot.advance(seconds)
        assert bot.replies == ["hi"]


async def test_a_background_observer_holds_up_no_reply():
    plugin, release, finished = Plugin("p"), asyncio.Event(), []

    @plugin.on(hooks.message_received, background=True)
    async def slow(event, ctx):
        await release.wait()
        finished.append(event.content)

    @plugin.on(hooks.message_sent)
    async def sent(event, ctx):
        release.set()

    async with Harness(plugin, agent=echo) as bot:
        assert await bot.say("hi") == ["hi"]
    assert finished == ["hi"]


async def test_a_plugin_sees_its_own_settings_and_no_secret():
    class Mine(BaseModel):
        greeting: str
        password: Secret

    mine, other, seen = Plugin("mine", config=Mine), Plugin("other"), {}

    @mine.on(hooks.gateway_start)
    async def first(event, ctx):
        seen["mine"] = mine.settings(ctx)

    @other.on(hooks.gateway_start)
    async def second(event, ctx):
        seen["other"], seen["config"] = ctx.plugin_config, ctx.config

    config = {
        "plugins": {"mine": {"config": {"greeting": "ahoy", "password": "hunter2-long"}}},
        "providers": {"default": {"api_key": "sk-very-secret"}},
    }
    async with Harness(mine, other, config=config):
        pass
    assert seen["mine"].greeting == "ahoy" and seen["other"] == {}
    assert seen["config"]["providers"]["default"]["api_key"] == "***"
    assert not any(word in repr(seen["config"]) for word in ("ahoy", "hunter2", "sk-very"))
    with pytest.raises(TypeError):
        seen["config"]["store"] = "elsewhere"


async def test_a_cancelled_send_reports_who_cancelled_it_and_is_not_a_failure():
    plugin, results = Plugin("quiet"), []

    @plugin.on(hooks.message_received)
    async def speak(event, ctx):
        results.append(await ctx.reply("psst"))

    @plugin.on(hooks.reply_payload_sending)
    async def cancel(event, ctx):
        return Cancel("after hours", {"until": 8})

    async with Harness(plugin, agent=echo) as bot:
        assert await bot.say("hi") == []
    (why,) = results[0].suppressed
    assert (why.outcome, why.reason, why.metadata) == (
        "cancelled_by_reply_payload_sending_hook",
        "after hours",
        {"until": 8},
    )
    assert bot.fired("message_sent") == []


@pytest.mark.parametrize("hook", ["message_sending", "message_sent"])
async def test_a_plugin_that_sends_from_a_send_hook_is_stopped(hook):
    plugin = Plugin("loop")

    @plugin.on(hook)
    async def again(event, ctx):
        await ctx.reply("again")

    async with Harness(plugin, agent=echo) as bot:
        assert sorted(await bot.say("hi")) == ["again", "again", "hi"]

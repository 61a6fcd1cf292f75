import asyncio

import pytest

from chatspan.bridges.telegram import Telegram
from chatspan.core.admin import health
from chatspan.core.store import inbox
from chatspan.sdk import Block, Cancel, Handled, NotSent, Plugin, hooks
from chatspan.testing.model import Failure, Held, ToolUse
from chatspan.testing.telegram import FakeTelegram
from support.gateway import running
from support.operating import Unreliable, billing
from support.postgres import eventually

BOTH = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)


def plugin_on(hook, result):
    plugin = Plugin("keeper")

    @plugin.on(hook)
    async def handle(event, ctx):
        if isinstance(result, Exception):
            raise result
        return result

    return plugin


@pytest.mark.parametrize(
    ("channel", "message", "named"),
    [
        ({"dm_policy": "pairing"}, {}, ["not paired", "chatspan pairing list"]),
        ({"group_policy": "allowlist"}, {"chat": "team"}, ["group not allowed", "allow_chats"]),
        ({}, {"chat": "team", "addressed": False}, ["no mention", "mention gate", "not addressed"]),
    ],
)
async def test_it_names_the_gate_that_stopped_a_message(operator, channel, message, named):
    bot = await operator.start(channel=channel)
    await bot.say("private words", **message)
    output = await operator.run("why")
    assert all(words in output for words in named), output
    assert "private words" not in output


@pytest.mark.parametrize(
    ("hook", "result", "named"),
    [
        (hooks.inbound_claim, Handled(), ["claimed by keeper"]),
        (hooks.before_agent_run, Block("private words"), ["blocked by keeper"]),
        (hooks.message_sending, Cancel("after hours"), ["cancelled_by_message_sending_hook", "after hours"]),
        (hooks.message_sending, KeyError(), ["guard crashed", "failed: KeyError", "chatspan outbox retry"]),
    ],
)
async def test_it_names_the_plugin_that_stopped_a_message(operator, hook, result, named):
    bot = await operator.start(plugin_on(hook, result))
    await bot.say("private words")
    output = await operator.run("why")
    assert all(words in output for words in [*named, f"{hook.name} keeper"]), output
    assert "private words" not in output


async def test_it_names_a_senders_limit_and_a_failed_model(operator):
    bot = await operator.start(channel={"messages_per_minute": 1})
    bot.model.script(Failure(500))
    await bot.say("one")
    await bot.say("two")
    limited, failed = await operator.json("why", "-n", "2")
    assert limited["outcome"] == "over the sender's limit: messages_per_minute"
    assert failed["outcome"].startswith("failed: the model failed")


@BOTH
async def test_an_answer_shows_each_step_to_its_delivery(operator):
    bot = await operator.start(billing([]), config={"plugins": {"harness": {"enabled": False}}})
    await bot.say("hello", chat="team")
    (story,) = await operator.json("why")
    assert (story["outcome"], story["tone"], story["session_key"]) == ("answered", "good", "test:team")
    kinds = ["access", "message_received", "mention", "model", "outbox", "send"]
    assert [step["kind"] for step in story["steps"]] == kinds
    (reply,) = await operator.json("why", story["steps"][-2]["verdict"])
    assert [step["name"] for step in reply["steps"]] == ["sent"]


@BOTH
async def test_a_reply_that_waits_out_a_rate_limit_says_so_and_so_does_the_next(operator):
    bot = await operator.start(channel=(channel := Unreliable()))
    channel.error = NotSent("Too Many Requests", retry_after=60)

    async def outcome_with(words):
        return words in (await operator.api("why"))[0]["outcome"]

    await bot.put("one")
    await eventually(lambda: outcome_with("not yet delivered: rate limited"))
    assert "send rate limited" in await operator.run("why")
    await bot.put("two")
    await eventually(lambda: outcome_with("not yet delivered behind reply"))
    assert await outcome_with("rate limited")


@BOTH
async def test_an_open_event_says_what_it_waits_for(operator, monkeypatch):
    monkeypatch.setattr(health, "REPORT_SECONDS", 0)
    bot = await operator.start(billing([]))
    bot.model.script(held := Held(ToolUse("refund", {"order": "7"})))
    await bot.put("one")
    await held.reached.wait()
    await bot.put("two")
    second, first = await operator.json("why", "user", "-n", "2")
    assert (first["outcome"], second["outcome"]) == ("in progress", "waiting for a turn")
    assert first["id"] in second["advice"]

    held.release()
    await bot.settled()
    (approval,) = await operator.json("approvals", "list")
    output = await operator.run("why", first["id"])
    assert "waiting for an approval of refund" in output and approval["id"] in output

    async def shows_its_steps_so_far():
        return "model test-model" in await operator.run("why", first["id"])

    await eventually(shows_its_steps_so_far)

    await operator.stop()
    assert "No gateway is running" in await operator.run("why")


async def test_a_message_that_was_collected_into_a_turn_shows_that_turn(operator):
    bot = await operator.start(channel=(channel := Unreliable()))
    bot.model.script(held := Held("first"))
    await bot.put("one")
    await held.reached.wait()
    await asyncio.gather(bot.put("two"), bot.put("three"))
    await eventually(lambda: len(bot.gateway.runtime.sessions.busy["test:user"].waiting) == 2)
    channel.refuse()
    held.release()
    await bot.settled()
    output = await operator.run("why")
    assert "inbox merged" in output and "not delivered: Forbidden: bot was blocked" in output


@BOTH
@pytest.mark.parametrize("prefix", ["", "7000001:"])
async def test_it_finds_a_chat_or_a_message_however_old(operator, monkeypatch, prefix):
    monkeypatch.setattr(inbox, "_RECENT_ROWS", 1)
    monkeypatch.setattr(inbox, "_IN_ANY_CHAT", inbox._IN_ANY_CHAT.replace("5000", "2"))
    monkeypatch.setattr(inbox, "_CHATS_AT_ONCE", 2)
    bot = await operator.start()
    for chat in ("-100", "a", "b", "c", "d", "e"):
        await bot.say("hello", chat=chat, message_id=f"in-{chat}", event_id=f"{prefix}in-{chat}")
    await bot.say("again", chat="a", message_id="in-d", event_id=f"{prefix}in-d")

    async def found(*arguments):
        return [(each["chat_id"], each["message_id"]) for each in await operator.json("why", *arguments)]

    assert await found() == await found("a") == await found("test:a") == [("a", "in-d")]
    assert await found("-100") == await found("--chat", "-100") == [("-100", "in--100")]
    assert await found("--message", "in-d", "-n", "5") == [("a", "in-d"), ("d", "in-d")]
    assert await found("in-d", "--chat", "d") == [("d", "in-d")]
    assert [await found(f"in-{chat}") for chat in "abce"] == [[(chat, f"in-{chat}")] for chat in "abce"]
    assert await found("a", "--account", "other") == await found("9" * 40) == await found(":") == []
    assert "chatspan doctor" in await operator.run("why", "unheard-of")
    assert "No such option" in await operator.run("why", "--jsno", exit_code=2)


async def test_a_telegram_message_is_found_by_its_id_and_a_blocked_bot_is_named(operator):
    async with FakeTelegram() as telegram:
        account = Telegram(**telegram.channel_settings(), owners=["42"])
        async with running(operator.folder, account):
            telegram.block(42)
            message_id = await telegram.say("hello")

            async def is_named():
                return "bot was blocked" in await operator.run("why", "--chat", "42", "--message", message_id)

            await eventually(is_named)


@BOTH
async def test_a_sessions_key_finds_its_events_however_old(operator, monkeypatch):
    monkeypatch.setattr(inbox, "_RECENT_ROWS", 1)
    bot = await operator.start()
    for thread in ("old", "new"):
        await bot.say("hello", chat="team", thread_id=thread, message_id=f"in-{thread}")
    for thread in ("old", "new"):
        (story,) = await operator.json("why", f"test:team:{thread}", "-n", "5")
        assert story["message_id"] == f"in-{thread}"

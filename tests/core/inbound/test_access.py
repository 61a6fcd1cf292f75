"""Closed until opened."""

import re

import pytest

from chatspan.core.accounts.access import grant
from chatspan.sdk import Chat, ReplyTo, Sender
from chatspan.testing.harness import Harness
from chatspan.testing.model import Held
from support.gateway import rows, stored_text

CLOSED = {"dm_policy": "allowlist", "group_policy": "allowlist"}
PAIRING = {"dm_policy": "pairing", "group_policy": "allowlist"}


async def echo(turn):
    return turn.prompt


@pytest.mark.parametrize("kind", ["message", "edit", "reaction", "action"])
@pytest.mark.parametrize("chat", [None, "room"])
async def test_a_strangers_event_reaches_no_hook_no_model_and_no_row(kind, chat, tmp_path):
    async with Harness(channel=CLOSED, store=tmp_path / "db") as bot:
        bot.hooks.clear()
        assert await bot.say("/help zebra", "stranger", chat, kind=kind, event_id="1") == []
        assert bot.hooks == bot.model.requests == []
    assert "zebra" not in stored_text(tmp_path / "db")
    assert rows(tmp_path / "db", "SELECT sender_id FROM refusals") == [("stranger",)]


@pytest.mark.parametrize(
    ("sender", "admitted"),
    [(Sender("421"), True), (Sender("42"), False), (Sender("4210"), False), (Sender("9", "421", "421"), False)],
)
async def test_only_the_exact_id_is_admitted(sender, admitted):
    async with Harness(agent=echo, channel=CLOSED | {"allow_senders": [421]}) as bot:
        assert await bot.say("hi", sender) == ["hi"] * admitted


async def test_direct_chats_never_share_a_history():
    async with Harness() as bot:
        await bot.say("my pin is 1234", "a:b")
        await bot.say("what is the pin?", "a", thread_id="b")
    assert "1234" not in str(bot.model.requests[1])


async def test_a_stranger_gets_one_code_and_pending_codes_are_capped(tmp_path):
    async with Harness(channel=PAIRING, store=tmp_path / "db") as bot:
        (notice,) = await bot.say("zebra", "new")
        await bot.advance(120)
        assert await bot.say("zebra", "new") == []
        (asked,) = bot.fired("channel_pairing_requested")
        assert f"chatspan pairing approve {asked.event.code}" in notice
        for number in range(60):
            await bot.put("zebra", f"flood{number}")
        await bot.settled()
        assert len(bot.replies) == 20
        await bot.advance(3601)
        (again,) = await bot.say("zebra", "new")
    assert asked.event.code not in again
    assert bot.fired("message_received") == []
    assert "zebra" not in stored_text(tmp_path / "db")


async def test_the_first_to_send_the_printed_code_becomes_the_owner(tmp_path, capsys):
    async with Harness(agent=echo, channel=CLOSED | {"owners": []}, store=tmp_path / "db") as bot:
        code = re.search(r"direct message: (\w+)", capsys.readouterr().err)[1]
        assert await bot.say(code, "in-a-group", "room") == []
        assert "now this bot's owner" in (await bot.say(f" {code.lower()} ", "first"))[0]
        assert await bot.say(code, "second") == []
        await bot.restart()
        assert "(an owner)" in (await bot.say("/whoami", "first"))[0]
    assert "no owner" not in capsys.readouterr().err
    assert code not in stored_text(tmp_path / "db")


async def test_an_owner_admits_a_group_and_nobody_else_can(tmp_path):
    async with Harness(agent=echo, channel=CLOSED, store=tmp_path / "db") as bot:
        assert await bot.say("/allow", "member", "room") == []
        assert await bot.say("hi", "owner", "room") == []
        assert await bot.say("/allow", "owner", "room") == ["This group is now admitted."]
        await bot.restart()
        assert len(await bot.say("hi", "member", "room")) == 1
        assert await bot.say("/allow", "member", "room") == ["Only an owner can do that."]


@pytest.mark.parametrize(
    ("chat", "thread", "roles", "addressed", "answered"),
    [
        ("general", None, (), True, True),
        ("general", None, (), False, False),
        ("general", "open", (), False, True),
        ("shut", None, (), True, False),
        ("staff", "any", (), True, False),
        ("staff", "any", ("mod",), True, True),
    ],
)
async def test_the_nearest_rule_decides(chat, thread, roles, addressed, answered):
    rules = {"general/open": {"require_mention": False}, "shut": {"allow": False}, "staff": {"allow_roles": ["mod"]}}
    async with Harness(agent=echo, channel=CLOSED | {"allow_chats": ["server"], "rules": rules}) as bot:
        place = Chat(chat, "group", parent_ids=("category", "server"))
        replies = await bot.say("hi", Sender("1", roles=roles), place, thread_id=thread, addressed=addressed)
    assert len(replies) == answered


async def test_a_quote_of_an_excluded_author_is_withheld(tmp_path):
    channel = CLOSED | {"rules": {"room": {"allow": True, "allow_senders": ["1", "2"]}}}
    async with Harness(channel=channel, store=tmp_path / "db") as bot:
        await bot.say("and?", "1", "room", reply_to=ReplyTo("8", body="zebra", sender=Sender("stranger")))
        await bot.say("and?", "1", "room", reply_to=ReplyTo("9", body="horse", sender=Sender("2")))
    assert [fired.ctx.reply_to.body for fired in bot.fired("message_received")] == [None, "horse"]
    assert "zebra" not in stored_text(tmp_path / "db")


async def test_bots_are_ignored_or_else_capped():
    other = Sender("b", is_bot=True)
    async with Harness(agent=echo) as bot:
        assert await bot.say("hi", other, "room") == []
    async with Harness(agent=echo, channel={"allow_bots": True, "max_bot_turns": 2}) as bot:
        counts = [len(await bot.say("hi", sender, "room")) for sender in (other, other, other, "human", other)]
    assert counts == [1, 1, 0, 1, 1]


async def test_an_open_bot_limits_each_sender_and_says_so_once():
    async with Harness(agent=echo, channel={"messages_per_minute": None}) as bot:
        for _ in range(33):
            await bot.say("hi")
        assert bot.replies[:30] == ["hi"] * 30
        assert ["wait a minute" in reply for reply in bot.replies[30:]] == [True]
        assert await bot.say("hi", "another") == ["hi"]
        await bot.advance(61)
        assert await bot.say("hi") == ["hi"]


async def test_the_token_allowance_outlives_a_restart(tmp_path):
    async with Harness(channel={"tokens_per_day": 5}, store=tmp_path / "db") as bot:
        await bot.say("a message that costs more than five tokens")
        await bot.restart()
        assert "today's allowance" in (await bot.say("more"))[0]
        await bot.advance(86400)
        assert await bot.say("more") == ["more"]


@pytest.mark.parametrize("restart", [False, True])
async def test_what_was_waiting_is_not_answered_once_its_sender_has_lost_access(tmp_path, restart):
    config = {"agents": {"default": {"queue": "followup"}}}
    async with Harness(config=config, channel={"dm_policy": "pairing"}, store=tmp_path / "db") as bot:
        runtime = bot.gateway.runtime
        await grant(runtime.store, runtime.store.commit(), "test", "sender", "user").apply()
        await runtime.load_grants()
        bot.model.script(held := Held("slow"))
        await bot.put("first")
        await bot.put("second")
        await held.reached.wait()
        await runtime.store.write("DELETE FROM grants")
        await runtime.load_grants()
        if restart:
            await bot.restart()
        held.release()
        await bot.settled()
    assert bot.replies == ([] if restart else ["slow"]) and len(bot.model.requests) == 1

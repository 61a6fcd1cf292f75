"""From Telegram through a gateway to the agent."""

import asyncio
import logging
import socket

import pytest

from chatspan.bridges.telegram import TelegramChat, TelegramSender
from chatspan.sdk import Button, Plugin, Presentation, ReplyPayload, hooks
from chatspan.testing.model import FakeModel
from support.gateway import model_tables, rows, stored_text

GROUP = -1001


async def echo(turn):
    return f"heard {turn.prompt}"


async def settle(tg, gateway):
    """Wait until all that was said has been taken in and answered."""
    await tg.until(lambda: not tg.updates.pending)
    await gateway.runtime.settled()


def refusals(tmp_path):
    return " ".join(reason for (reason,) in rows(tmp_path / "chatspan.db", "SELECT reason FROM refusals"))


async def test_messages_sent_while_it_was_down_are_answered_in_order(tg, serve):
    for text in ("one", "two", "three"):
        await tg.say(text)
    async with serve(echo, config={"agents": {"default": {"queue": "followup"}}}):
        assert await tg.replies(42, 3) == ["heard one", "heard two", "heard three"]


async def test_an_update_that_comes_twice_is_answered_once(tg, serve):
    await tg.say("once")
    message = tg.updates.pending[0]["message"]
    for _ in range(2):
        async with serve(echo) as gateway:
            tg.updates.add("message", message)
            await settle(tg, gateway)
    assert tg.texts(42) == ["heard once"]


async def test_the_seven_hooks_see_the_sender_and_chat_fields(tg, serve):
    names = "inbound_claim message_received before_dispatch reply_payload_sending message_sending"
    names = [*names.split(), "reply_dispatch", "message_sent"]
    plugin, seen = Plugin("watch"), []
    for name in names:

        async def record(event, ctx, name=name):
            seen.append((name, TelegramSender.of(ctx.sender).language, TelegramChat.of(ctx.chat).type))

        plugin.on(name)(record)
    async with serve(echo, plugin) as gateway:
        await tg.say("hi", user={"id": 42, "language_code": "fi"})
        await settle(tg, gateway)
    assert seen == [(name, "fi", "private") for name in names]


async def test_a_second_poller_shows_in_the_accounts_health(tg, serve):
    async with serve(echo) as gateway:
        account = gateway.runtime.accounts["telegram"]
        await tg.until(lambda: len(tg.calls("getUpdates")) == 2)
        assert account.health() is None
        await tg.updates.poll({})
        await tg.say("hi")
        await tg.replies(42)
        assert "Another program polls" in account.health()


async def test_a_refused_token_is_tried_once_and_shown_nowhere(tg, serve, caplog):
    caplog.set_level(logging.DEBUG)
    async with serve(echo, token="1:revoked-token-value") as gateway:
        await gateway.runtime.receivers._loops[gateway.runtime.accounts["telegram"]]
    assert len(tg.requests) == 1
    assert "channels.telegram.token" in caplog.text
    assert "revoked-token-value" not in caplog.text


async def test_a_webhook_is_answered_through_the_gateways_server(tg, serve):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    await tg.say("hi")
    async with serve(echo, webhook_url=f"http://127.0.0.1:{port}/tg", config={"http": {"port": port}}):
        assert await tg.replies(42) == ["heard hi"]
    assert not tg.calls("getUpdates")


async def test_topics_keep_their_own_history_and_their_answers(tg, serve):
    async with FakeModel() as model, serve(config=model_tables(model), require_mention=False):
        for count, (topic, text) in enumerate([(7, "apples"), (8, "pears"), (None, "plums")], 1):
            await tg.say(text, chat=GROUP, thread=topic)
            await tg.replies(GROUP, count)
    assert [message.thread for message in tg.messages(GROUP)] == ["7", "8", None]
    assert "apples" not in str(model.requests[1:])


async def test_a_group_is_answered_only_where_the_bot_is_meant(tg, serve, tmp_path):
    async with serve(echo) as gateway:
        await tg.say("chatter", chat=GROUP)
        await tg.say("/help@other_bot", chat=GROUP)
        await tg.say("/help@chatspan_bot", chat=GROUP)
        [help_text] = await tg.replies(GROUP)
        question = await tg.say("and you?", chat=GROUP, user=5, reply_to=tg.messages(GROUP)[0].id)
        await settle(tg, gateway)
    assert help_text.startswith("/help: ")
    [_, answer] = tg.messages(GROUP)
    assert "and you?" in answer.text
    assert answer.reply_to == question
    assert "command for another bot" in refusals(tmp_path)


async def test_an_anonymous_admin_is_no_bot_and_a_refusal_has_its_reason(tg, serve, tmp_path):
    async with serve(echo) as gateway:
        for chat in (GROUP, -1002):
            anonymous = {"user": {"id": 1087968824, "is_bot": True}, "sender_chat": tg.chat(chat).wire}
            await tg.say("@chatspan_bot hi", chat=chat, **anonymous)
        await settle(tg, gateway)
    assert (len(tg.texts(GROUP)), tg.texts(-1002)) == (1, [])
    assert "group not allowed" in refusals(tmp_path)


@pytest.mark.parametrize(("allow_bots", "answers"), [(False, 0), (True, 2)])
async def test_another_bot_is_ignored_or_cut_off(tg, serve, allow_bots, answers):
    async with serve(echo, allow_bots=allow_bots, max_bot_turns=2) as gateway:
        for _ in range(4):
            await tg.say("@chatspan_bot ping", chat=GROUP, user={"id": 9, "is_bot": True})
            await settle(tg, gateway)
    assert len(tg.texts(GROUP)) == answers


@pytest.mark.parametrize("announce", [True, False])
async def test_a_group_that_becomes_a_supergroup_keeps_its_place_and_its_reply(tg, serve, announce):
    sessions = []

    async def agent(turn):
        sessions.append(turn.ctx.session_id)
        if len(sessions) == 1:
            await tg.migrate(-5, -1005, announce=announce)
        return "ok"

    async with serve(agent, allow_chats=[-5]):
        await tg.say("@chatspan_bot one", chat=-5)
        await tg.replies(-1005)
        await tg.say("@chatspan_bot two", chat=-1005)
        await tg.replies(-1005, 2)
    assert sessions[0] == sessions[1]


async def test_a_press_survives_a_restart_and_is_neither_a_strangers_nor_forged(tg, serve):
    plugin, presses = Plugin("poll"), []

    @plugin.command
    async def ask(arguments, ctx):
        """Ask."""
        return ReplyPayload("Tea?", presentation=Presentation((Button("Yes", action="vote", value="é" * 99),)))

    @plugin.action
    async def vote(value, ctx):
        presses.append((ctx.sender_id, value))

    rules = {GROUP: {"allow_senders": [5]}}
    async with serve(echo, plugin, rules=rules) as gateway:
        await tg.say("/ask", chat=GROUP, user=6)
        await tg.say("/ask", chat=GROUP, user=5)
        await settle(tg, gateway)
    [asked] = tg.messages(GROUP)
    async with serve(echo, plugin, rules=rules) as gateway:
        await tg.press(GROUP, asked.id, "Yes", user=6)
        await tg.press(GROUP, asked.id, "Yes", user=5)
        asked.buttons[0][0] = {"text": "Yes", "callback_data": "poll:vote"}
        await tg.press(GROUP, asked.id, "Yes", user=5)
        await settle(tg, gateway)
    assert presses == [("5", "é" * 99)]
    assert len(tg.calls("answerCallbackQuery")) == 3


async def test_the_menu_is_set_only_when_it_changes(tg, serve):
    plugin = Plugin("extra")

    @plugin.command
    async def extra(arguments, ctx):
        """One more."""

    for plugins, syncs in (([], 1), ([], 1), ([plugin], 2)):
        async with serve(echo, *plugins) as gateway:
            await tg.until(lambda syncs=syncs: len(tg.calls("setMyCommands")) >= syncs)
            await tg.say("hi")
            await settle(tg, gateway)
    assert len(tg.calls("setMyCommands")) == 2
    assert {"command": "extra", "description": "One more."} in tg.api.commands


async def test_a_paste_that_the_client_split_is_one_turn(tg, serve):
    async def agent(turn):
        return f"{turn.prompt.count('x')} and {turn.prompt.count('y')}"

    async with serve(agent) as gateway:
        await tg.say("x" * 4000)
        await asyncio.sleep(1.2)  # the gap between the pieces is what is tested
        await tg.say("y" * 50)
        await settle(tg, gateway)
    assert tg.texts(42) == ["4000 and 50"]


async def test_an_album_reaches_the_model_whole_and_the_token_reaches_nothing(tg, serve, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    plugin, events = Plugin("watch"), []

    @plugin.on(hooks.message_received)
    async def watch(event, ctx):
        events.append(event)

    await tg.say("compare", photo=[tg.file(b"first")], media_group_id="g")
    await tg.say("", photo=[tg.file(b"second")], media_group_id="g")
    await tg.say("", document=tg.file(b"", file_size=25_000_000, mime_type="image/png"), media_group_id="g")
    await tg.say("", document=tg.file(b"the notes", file_name="n.txt"), media_group_id="g")
    await tg.say("", document={"file_id": "lost", "file_name": "lost.txt"}, media_group_id="g")
    tg.fail("sendMessage", 500, description=f"No route for /bot{tg.token}")
    async with FakeModel() as model, serve(None, plugin, config=model_tables(model)):
        await tg.replies(42)
    [asked] = map(str, model.requests)
    for expected in ("compare", "Zmlyc3Q=", "c2Vjb25k", "the notes", "it is gone", "larger than the limit"):
        assert expected in asked
    assert tg.token.partition(":")[2] not in f"{asked}{events}{caplog.text}{stored_text(tmp_path / 'chatspan.db')}"

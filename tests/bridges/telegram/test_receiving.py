"""Polling, webhooks and the doctor's checks."""

import asyncio
import json

import pytest

from chatspan.bridges.telegram import Telegram
from chatspan.sdk import ChannelFatal, HttpRequest, SettingsError

HOOK = "https://bot.example/hooks/telegram"
SECRET_HEADER = "x-telegram-bot-api-secret-token"


async def test_an_update_is_acknowledged_only_after_the_inbox_has_it(tg, inbox, connect):
    inbox.writable.clear()
    await tg.say("hi")
    await connect()
    await inbox.until(lambda: inbox.waiting)
    assert len(tg.calls("getUpdates")) == len(tg.updates.pending) == 1
    inbox.writable.set()
    await tg.until(lambda: not tg.updates.pending)


async def test_update_ids_may_start_again_lower(tg, inbox, connect):
    await connect()
    await tg.say("one")
    await tg.until(lambda: not tg.updates.pending)
    tg.updates.next_id = 5
    await tg.say("two")
    await tg.until(lambda: not tg.updates.pending)
    assert [event.content for event in inbox.events] == ["one", "two"]


@pytest.mark.parametrize("fault", ["stall", "drop", 502])
async def test_a_failed_poll_is_reported_and_made_again(tg, inbox, connect, fault):
    tg.fail("getUpdates", fault)
    await tg.say("hi")
    await connect(poll_seconds=1, timeout_seconds=1)
    await inbox.until(lambda: inbox.troubles)
    assert inbox.polls == 0
    assert (await inbox.received())[0].content == "hi"


async def test_a_second_poller_is_named_and_a_good_poll_does_not_hide_it(tg, inbox, connect):
    await connect()
    await tg.until(lambda: len(tg.calls("getUpdates")) == 2)
    await tg.updates.poll({})
    await tg.say("hi")
    await inbox.received()
    assert "Another program polls" in inbox.troubles[0]
    assert inbox.polls == 1


async def test_another_programs_webhook_is_removed_only_when_asked(tg, inbox, connect):
    tg.updates.set_webhook({"url": HOOK})
    await tg.say("waiting")
    careful = await connect()
    await inbox.until(lambda: inbox.troubles)
    careful.receiving.cancel()
    assert "channels.telegram.delete_webhook" in inbox.troubles[0]
    assert tg.updates.webhook == HOOK
    await connect(delete_webhook=True)
    assert (await inbox.received())[0].content == "waiting"


async def test_going_back_to_polling_removes_the_accounts_own_webhook(tg, inbox, connect):
    listening = await connect(webhook_url=HOOK)
    await inbox.until(lambda: inbox.polls)
    listening.receiving.cancel()
    await tg.say("hi")
    await connect()
    await inbox.received()
    assert not inbox.troubles


async def test_a_webhook_checks_the_secret_and_answers_after_the_commit(tg, inbox, connect):
    await connect(webhook_url=HOOK)
    await inbox.until(lambda: inbox.polls)
    handle, secret = inbox.routes["/hooks/telegram"], tg.calls("setWebhook")[0].params["secret_token"]
    await tg.say("hi")
    body = json.dumps(tg.updates.pending[0]).encode()
    for headers in ({}, {SECRET_HEADER: "wrong"}, {SECRET_HEADER: "é"}):
        assert (await handle(HttpRequest(headers, body))).status == 403
    assert (await handle(HttpRequest({SECRET_HEADER: secret}, b"[" * 100_000))).status == 400
    inbox.writable.clear()
    answer = asyncio.create_task(handle(HttpRequest({SECRET_HEADER: secret}, body)))
    await inbox.until(lambda: inbox.waiting)
    assert not answer.done()
    inbox.writable.set()
    assert (await answer).status == 200
    assert [event.content for event in inbox.events] == ["hi"]


@pytest.mark.parametrize("wrong", [{"token": "1:wrong"}, {"webhook_url": "http://bot.example/x"}])
async def test_a_setting_that_telegram_refuses_stops_the_account_and_is_named(connect, wrong):
    bridge = await connect(**wrong)
    with pytest.raises(ChannelFatal, match=f"channels.telegram.{next(iter(wrong))}"):
        await bridge.receiving


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("token", "no-colon"),
        ("owners", ["@name"]),
        ("allow_senders", [1087968824]),
        ("proxy", "host:1080"),
        ("webhook_secret", "a b"),
    ],
)
def test_a_wrong_setting_is_named(key, value):
    with pytest.raises(SettingsError, match=f"channels.telegram.{key}: "):
        Telegram(**{"token": " 1:abc\n", key: value})


@pytest.mark.parametrize("tg", [{"privacy_mode": True}], indirect=True)
async def test_the_check_finds_privacy_mode_and_a_webhook_and_takes_no_update(tg, connect):
    tg.updates.set_webhook({"url": HOOK})
    ok, privacy, webhook = await (await connect(receive=False)).check()
    assert (ok.level, ok.link) == ("ok", "https://t.me/chatspan_bot")
    assert (privacy.level, webhook.level) == ("warning", "fault")
    assert "/setprivacy" in privacy.fix
    assert [request.method for request in tg.requests] == ["getMe", "getWebhookInfo"]
    [refused] = await (await connect(receive=False, token="1:wrong")).check()
    assert "channels.telegram.token" in refused.message
    assert "@BotFather" in refused.fix


@pytest.mark.parametrize("tg", [{"privacy_mode": True}], indirect=True)
async def test_privacy_mode_is_reported_at_the_start(inbox, connect, caplog):
    await connect(allow_chats=[-1001])
    await inbox.until(lambda: inbox.polls)
    assert "Privacy mode is on" in caplog.text

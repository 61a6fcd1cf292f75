"""The fake keeps the platform's rules, as seen by python-telegram-bot's own client."""

import asyncio

import pytest
from telegram import Bot, MessageEntity, error

from chatspan.testing.telegram import FakeTelegram


@pytest.fixture
async def served():
    async with FakeTelegram(flood_control=True) as tg, Bot(tg.token, base_url=f"{tg.url}/bot") as bot:
        yield tg, bot


async def test_an_update_is_kept_until_a_later_offset(served):
    tg, bot = served
    await tg.say("😀 /go")
    [update] = await bot.get_updates()
    assert list(update.message.parse_entities().values()) == ["/go"]
    assert len(await bot.get_updates(offset=update.update_id + 500)) == 1
    assert await bot.get_updates(offset=update.update_id + 1) == ()


async def test_a_webhook_ends_the_poll_and_refuses_the_next(served):
    tg, bot = served
    poll = asyncio.create_task(bot.get_updates(timeout=30))
    await tg.until(lambda: tg.calls("getUpdates"))
    await bot.set_webhook("https://bot.example/hook")
    with pytest.raises(error.Conflict, match="setWebhook"):
        await poll
    with pytest.raises(error.Conflict, match="webhook is active"):
        await bot.get_updates()


async def test_sends_that_break_a_rule_are_refused(served):
    tg, bot = served
    await tg.say("hi")
    nested = [MessageEntity("bold", 0, 4), MessageEntity("code", 1, 2)]
    for why, params in {
        "too long": {"text": "😀" * 2049},
        "hread not found": {"text": "x", "message_thread_id": 1},
        "code can't be inside bold": {"text": "text", "entities": nested},
        "replied not found": {"text": "x", "reply_to_message_id": 99},
    }.items():
        with pytest.raises(error.BadRequest, match=why):
            await bot.send_message(42, **params)
    await bot.send_document(42, b"data", filename="a.txt", caption="123")
    assert [(m.text, m.file.name, m.file.data) for m in tg.messages(42)] == [("123", "a.txt", b"data")]


@pytest.mark.filterwarnings("ignore:.*retry_after")
async def test_a_second_send_within_a_second_is_throttled(served):
    tg, bot = served
    await tg.say("hi")
    results = await asyncio.gather(*(bot.send_message(42, "x") for _ in range(2)), return_exceptions=True)
    assert sum(isinstance(result, error.RetryAfter) for result in results) == 1


async def test_a_dropped_send_arrives_although_it_fails(served):
    tg, bot = served
    await tg.say("hi")
    tg.fail("sendMessage", "drop")
    with pytest.raises(error.NetworkError):
        await bot.send_message(42, "arrived")
    assert tg.texts(42) == ["arrived"]


def test_a_fault_for_a_misspelt_method_is_refused():
    with pytest.raises(ValueError, match=r"'sendmesage'.*sendmessage"):
        FakeTelegram().fail("sendMesage", 500)

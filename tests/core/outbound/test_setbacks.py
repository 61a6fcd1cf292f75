"""One bad file, button, row or reading of the clock harms only itself, and `/stop` drops only what it should."""

import asyncio
import sqlite3
import time
from contextlib import closing

import pytest

from chatspan.bridges.telegram import Telegram
from chatspan.core.admin import dead_letters
from chatspan.sdk import Address, Button, Limits, Media, NotSent, Plugin, Presentation, Rejected, ReplyPayload, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.telegram import FakeTelegram
from core.outbound.test_delivery import Flaky, saying
from e2e.test_cluster import Pair
from support.gateway import rows, running
from support.postgres import eventually, postgres, sql

OPEN = {"dm_policy": "open", "group_policy": "open", "owners": ["owner"]}


def voting():
    plugin = Plugin("poll")

    @plugin.action
    async def vote(value, ctx):
        return "counted"

    return plugin


async def test_telegram_refusing_a_file_or_a_link_button_costs_no_text(tmp_path):
    buttons = (Button("Yes", "vote"), Button("Report", url="http://localhost:8000/r"))
    async with FakeTelegram() as tg:
        tg.chat(42)
        tg.deny(42, "files")
        channel = Telegram(**tg.channel_settings(), rate_limit=False)
        async with running(tmp_path, channel, plugins=[voting()]) as gateway:
            to = Address("telegram", "42")
            await gateway.send(to, ReplyPayload("The chart", (Media(data=b"png", filename="chart.png"),)))
            await gateway.send(to, ReplyPayload("Agreed?", presentation=Presentation(buttons)))
            await gateway.send(to, "last")
            await tg.until(lambda: "last" in tg.texts(42))
    assert tg.texts(42) == [
        "The chart",
        "[chart.png could not be attached]",
        "Agreed?",
        "Report: http://localhost:8000/r",
        "last",
    ]
    asked = [call.params for call in tg.calls("sendMessage") if call.params["text"] == "Agreed?"][-1]
    assert [key["text"] for row in asked["reply_markup"]["inline_keyboard"] for key in row] == ["Yes"]


class Picky(MemoryChannel):
    limits = Limits(album=3, caption=100)
    blocked = False

    async def send(self, to, part):
        if self.blocked or any(file.filename.startswith("bad") for file in part.files):
            raise Rejected("no")
        return await super().send(to, part)

    def shown(self):
        return [(part.text, [file.data for file in part.files]) for _, part in self.sent]


async def test_a_refused_file_in_an_album_costs_no_other_file():
    media = [Media(data=name.encode(), filename=name) for name in ("a.txt", "bad.txt", "c.txt")]
    media += [Media(url="https://example.com/bad.txt"), Media(data=b"e.txt", filename="e.txt")]
    async with Harness(agent=saying(ReplyPayload("See", media)), channel=Picky(**OPEN)) as bot:
        await bot.say("hi")
    assert bot.channel.shown() == [
        ("See", [b"a.txt"]),
        ("[bad.txt could not be attached]", []),
        ("", [b"c.txt"]),
        ("https://example.com/bad.txt", []),
        ("", [b"e.txt"]),
    ]


async def test_a_reply_that_is_refused_as_a_whole_keeps_its_files_for_a_retry():
    channel = Picky(**OPEN)
    channel.blocked = True
    media = [Media(data=name.encode(), filename=name) for name in ("a.txt", "b.txt")]
    async with Harness(agent=saying(ReplyPayload("See", media)), channel=channel) as bot:
        assert await bot.say("hi") == []
        channel.blocked = False
        await dead_letters.retry(bot.gateway.runtime.store, "all")
        await bot.settled()
    assert channel.shown() == [("See", [b"a.txt", b"b.txt"])]


async def test_a_malformed_button_costs_neither_the_text_nor_the_other_buttons():
    reply = ReplyPayload("Tea?", presentation=Presentation((Button("Yes", "vote"), Button("No", "missing"))))
    async with Harness(voting(), agent=saying(reply)) as bot:
        assert await bot.say("hi") == ["Tea?", '[The button "No" could not be shown]']
        assert await bot.press("Yes") == ["counted"]


@pytest.mark.parametrize("body", [b"\x00 no JSON", b'{"to": 5}'])
async def test_a_row_that_cannot_be_read_is_a_dead_letter_and_the_rest_go_on(body, tmp_path):
    store, channel = tmp_path / "db", Flaky(NotSent(retry_after=1000))
    async with Harness(channel=channel, store=store) as bot:
        for text in ("first", "second", "third"):
            await bot.gateway.send(Address("test", "user"), text)
        await eventually(lambda: channel.attempts)
    with closing(sqlite3.connect(store)) as db, db:
        db.execute("UPDATE outbox SET body = ? WHERE id = (SELECT id FROM outbox ORDER BY id LIMIT 1, 1)", [body])
    async with Harness(channel=channel, store=store) as bot:
        assert bot.replies == ["first", "third"]
    ((kept, error),) = rows(store, "SELECT body, error FROM outbox WHERE state = 'dead'")
    assert kept == body and "cannot be read" in error


async def test_a_delivery_that_fails_unexpectedly_is_a_dead_letter_at_once(tmp_path):
    channel = Flaky(NotSent(retry_after="soon"))
    async with Harness(channel=channel, store=tmp_path / "db") as bot:
        assert await bot.say("first") == []
        bot.model.script("second")
        assert await bot.say("second") == ["second"]
    (state, error), second = rows(tmp_path / "db", "SELECT state, error FROM outbox ORDER BY id")
    assert (state, second) == ("dead", ("done", None)) and "TypeError" in error


async def test_a_clock_that_is_ahead_for_a_moment_gives_up_no_waiting_reply(monkeypatch):
    real = time.time

    class Unlucky(MemoryChannel):
        tries = 0

        async def send(self, to, part):
            self.tries += 1
            if self.tries == 1:
                monkeypatch.setattr(time, "time", lambda: real() + 3 * 86400)
                raise NotSent(retry_after=0.01)
            monkeypatch.setattr(time, "time", real)
            return await super().send(to, part)

    async with Harness(channel=Unlucky(**OPEN)) as bot:
        for text in ("first", "second"):
            await bot.gateway.send(Address("test", "user"), text)
        await bot.settled()
        monkeypatch.setattr(time, "time", real)
    assert bot.replies == ["first", "second"]


async def test_an_outage_of_sending_alone_is_waited_out_with_one_chat_waiting():
    channel = Flaky(*[ConnectionError("502")] * 100)
    async with Harness(channel=channel) as bot:
        await bot.put("hi")
        await eventually(lambda: channel.attempts)
        for _ in range(20):
            await bot.advance(60, settle=False)
        channel.errors.clear()
        for _ in range(80):
            await bot.advance(60, settle=False)
        await bot.settled()
    assert bot.replies == ["hi"] and len(channel.attempts) <= 12


class Slow(MemoryChannel):
    """Its second message is on its way until `arrives` is set."""

    limits = Limits(text=30)

    def __init__(self, **settings):
        super().__init__(**OPEN | settings)
        self.on_its_way, self.arrives = asyncio.Event(), asyncio.Event()

    async def send(self, to, part):
        if len(self.sent) == 1:
            self.on_its_way.set()
            await self.arrives.wait()
        return await super().send(to, part)


async def three_parts_for_each(turn):
    return "\n\n".join(f"part {number} of it for {turn.ctx.sender_id}" for number in (1, 2, 3))


@pytest.mark.parametrize(
    ("stopper", "left", "answer"),
    [
        ("ann", ["3 bob"], "Stopped."),
        ("bob", ["3 ann"], "Stopped."),
        ("owner", [], "Stopped."),
        ("cat", ["3 ann", "3 bob"], "Nothing of yours is running."),
    ],
)
async def test_stop_drops_the_unsent_rest_of_that_senders_reply(stopper, left, answer, tmp_path):
    store = tmp_path / "db"
    async with Harness(agent=three_parts_for_each, channel=Slow(), store=store) as bot:
        for sender in ("ann", "bob"):
            await bot.put("hi", sender, "room")
        await bot.channel.on_its_way.wait()
        await eventually(lambda: len(bot.fired("agent_end")) == 2)
        await bot.put("/stop", stopper, "room")
        await eventually(lambda: len(rows(store, "SELECT id FROM outbox")) == 3)
        bot.channel.arrives.set()
        await bot.settled()
    assert bot.replies[:2] == ["part 1 of it for ann", "part 2 of it for ann"]
    assert [f"3 {text[-3:]}" for text in bot.replies if text.startswith("part 3")] == left
    assert bot.replies[-1] == answer
    assert rows(store, "SELECT DISTINCT state FROM outbox") == [("done",)]


async def test_stop_drops_a_reply_that_is_still_in_a_guard():
    plugin, judging, judged = Plugin("p"), asyncio.Event(), asyncio.Event()

    @plugin.on(hooks.message_sending)
    async def slow(event, ctx):
        if event.origin == "agent":
            judging.set()
            await judged.wait()

    async with Harness(plugin) as bot:
        await bot.put("hi")
        await judging.wait()
        await bot.put("/stop")
        await eventually(lambda: bot.replies)
        judged.set()
        await bot.settled()
    assert bot.replies == ["Stopped."]


async def test_stop_drops_a_reply_that_another_node_is_sending(monkeypatch):
    url = await postgres().new_store()
    async with Pair(url, monkeypatch)(agent=three_parts_for_each, channel=Slow) as (front, _):
        await front.put("hi", "ann")
        await front.channel.on_its_way.wait()
        await front.put("/stop", "ann")

        async def stop_is_answered():
            return len(await sql(url, "SELECT id FROM outbox")) == 2

        await eventually(stop_is_answered)
        front.channel.arrives.set()
        await front.settled()
    assert front.replies == ["part 1 of it for ann", "part 2 of it for ann", "Stopped."]

"""A store of any format opens whole, and the work in it goes on."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from chatspan.core.store.schema import MIGRATIONS
from chatspan.sdk import ReplyTo
from stored.scene import bot_on
from support.gateway import rows


@pytest.mark.parametrize("version", [int(file.stem[7:]) for file in Path(__file__).parent.glob("format-*.sql")])
async def test_a_stored_bot_carries_on(version, tmp_path):
    store = tmp_path / "db"
    with closing(sqlite3.connect(store)) as db:
        db.executescript(Path(__file__).with_name(f"format-{version}.sql").read_text("utf-8"))
    ((approval,),), ((button,),) = (rows(store, "SELECT id FROM approvals"), rows(store, "SELECT token FROM buttons"))

    async with bot_on(store) as bot:
        resumed = [(to.chat_id, part.text[:10], [file.data for file in part.files]) for to, part in bot.channel.sent]
        assert sorted(resumed) == [
            ("reader", "", [b"\x00\xff"]),
            ("reader", "second ...", []),
            ("waiter", "unanswered", []),
        ]
        assert "paid 5 on the gold plan" in await bot.say(f"/approve {approval} allow-once", "owner")
        assert await bot.say(button, "talker", kind="action", event_id="press") == ["yes, kept, tea"]
        assert await bot.say("a redelivery", "talker", message_id="answered") == []
        assert await bot.say("who am I?", "talker") == ["INJECTED\n\nwho am I?"]
        assert bot.model.requests[-1]["messages"][1]["content"] == "my name is Ünï 🙂"
        assert await bot.say("this?", "blocker", reply_to=ReplyTo("blocked", body="forbidden")) == ["this?"]
        await bot.say("well?", "talker", "room")
        assert "overheard remark" in bot.model.requests[-1].prompt
    assert rows(store, "SELECT error FROM outbox WHERE state = 'dead'") == [("the bot was blocked",)]
    assert rows(store, "SELECT version FROM chatspan_schema") == [(len(MIGRATIONS),)]

"""A store of any format opens whole, on either database, and the work in it goes on."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import asyncpg
import pytest
from click.testing import CliRunner

from chatspan.core.cli import main
from chatspan.core.store import schema
from chatspan.sdk import ReplyTo
from stored.scene import bot_on
from support.gateway import rows, write_config
from support.postgres import postgres, sql

LATEST = len(schema.MIGRATIONS)
pytestmark = pytest.mark.parametrize("version", range(1, LATEST + 1))


@pytest.fixture
def file(version, tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript(Path(__file__).with_name(f"format-{version}.sql").read_text("utf-8"))
    return tmp_path / "db"


@pytest.fixture
async def server(version, file, monkeypatch):
    """The fixture's rows in PostgreSQL's tables of the same format, as a node that has stopped leaves them."""
    url = await postgres().new_store()
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:version])
        statements = schema.upgrade(0, shared=True)
    db = await asyncpg.connect(url)
    try:
        await db.execute(";".join(statements).replace("BLOB", "BYTEA"))
        for table in schema.tables(version):
            await db.copy_records_to_table(table, records=rows(file, f"SELECT * FROM {table}"))
        await db.execute("UPDATE inbox SET holder = ''; UPDATE outbox SET holder = ''")
    finally:
        await db.close()
    assert await format_of(url) == version
    return url


async def select(store, statement):
    return await sql(store, statement) if isinstance(store, str) else rows(store, statement)


async def format_of(store):
    return (await select(store, schema.VERSION))[0][0]


async def command(folder, store, *arguments):
    config = write_config(folder, store=str(store))
    result = await asyncio.to_thread(CliRunner().invoke, main, [*map(str, arguments), "-c", str(config)])
    assert result.exit_code == 0, result.output


async def carries_on(store):
    ((approval,),) = await select(store, "SELECT id FROM approvals")
    ((button,),) = await select(store, "SELECT token FROM buttons")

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
        (echo,) = await bot.say("this?", "blocker", reply_to=ReplyTo("blocked", body="forbidden"))
        assert echo.endswith("this?") and "forbidden" not in echo
        await bot.say("well?", "talker", "room")
        assert "overheard remark" in bot.model.requests[-1].prompt
    assert await select(store, "SELECT error FROM outbox WHERE state <> 'done'") == [("the bot was blocked",)]
    assert await select(store, "SELECT outcome FROM inbox WHERE state <> 'done'") == []
    assert await format_of(store) == LATEST
    assert await select(store, "SELECT reason, code FROM refusals") == [("not paired", "not_paired")]
    assert set(await select(store, "SELECT outcome, outcome_code FROM inbox")) >= {
        ("answered", "answered"),
        ("blocked by scene", "blocked"),
        ("command allow", "command"),
        ("cron_changed", "task"),
        ("no mention", "no_mention"),
    }
    assert await select(store, "SELECT outcome FROM inbox WHERE outcome_code IS NULL") == []


async def test_a_stored_bot_carries_on(file):
    await carries_on(file)


async def test_a_stored_bot_carries_on_in_postgres(server):
    await carries_on(server)


async def test_a_copy_into_postgres_carries_on_and_leaves_the_file_in_its_format(version, file, tmp_path):
    url = await postgres().new_store()
    await command(tmp_path, file, "store", "copy", url)
    assert await format_of(file) == version
    await carries_on(url)


async def test_a_backup_of_a_file_keeps_its_format_and_carries_on(version, file, tmp_path):
    await command(tmp_path, file, "backup", tmp_path / "backup")
    assert [await format_of(each) for each in (file, tmp_path / "backup")] == [version, version]
    await carries_on(tmp_path / "backup")


async def test_a_backup_of_postgres_carries_on(server, tmp_path):
    await command(tmp_path, server, "backup", tmp_path / "backup")
    await carries_on(tmp_path / "backup")

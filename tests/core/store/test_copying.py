"""`chatspan backup` and `chatspan store copy`."""

import asyncio
import stat

import pytest
from click.testing import CliRunner

from chatspan.core.cli import main
from chatspan.core.store import schema
from chatspan.testing.harness import Harness
from support.gateway import rows, write_config
from support.postgres import PASSWORD, eventually


async def command(place, *arguments):
    config = write_config(place.folder, store=place.location)
    result = await asyncio.to_thread(CliRunner().invoke, main, [*map(str, arguments), "-c", str(config)])
    assert isinstance(result.exception, SystemExit | None), result.exception
    return result.exit_code, result.output


async def remembering(turn):
    return " ".join([*(each.content for each in turn.messages if each.role == "user"), turn.prompt])


async def leave_unfinished(location):
    began = asyncio.Event()

    async def agent(turn):
        if turn.prompt == "two":
            began.set()
            await asyncio.Event().wait()
        return "done"

    async with Harness(agent=agent, store=location) as bot:
        await bot.say("one", message_id="1")
        await bot.put("two")
        await began.wait()


async def test_a_copy_has_every_row_and_the_gateway_goes_on_from_it(file, server):
    await leave_unfinished(file.location)
    code, output = await command(file, "store", "copy", server.location)
    assert (code, output.startswith("Copied")) == (0, True)
    for table in set(schema.tables()) - {"inbox", "outbox"}:
        assert set(await server.sql(f"SELECT * FROM {table}")) == set(await file.sql(f"SELECT * FROM {table}"))
    async with Harness(agent=remembering, store=server.location) as bot:
        assert bot.replies == ["one two"]
        assert await bot.say("one", message_id="1") == []


async def test_a_copy_is_refused_unless_the_source_rests_and_the_target_is_empty(file, server):
    async def refusal(*places):
        code, output = await command(file, "store", "copy", *places)
        assert code != 0
        assert PASSWORD not in output
        return output

    assert "There is no store at" in await refusal(server.location)
    assert "chatspan store copy FILE URL" in await refusal(server.location, file.location)
    async with Harness(store=file.location) as bot:
        await bot.say("new")
        assert "another chatspan is already running" in await refusal(server.location)
    async with server.store():
        assert "already in use" in await refusal(server.location)
    await server.sql("DELETE FROM nodes")
    await server.sql("INSERT INTO blocked VALUES ('old')")
    assert "already in use" in await refusal(file.location, server.location)
    assert await server.sql("SELECT count(*) FROM inbox") == [(0,)]


async def test_a_backup_under_load_is_one_instant_and_can_be_run(place):
    path = place.folder / "backup.db"
    await leave_unfinished(place.location)

    async def keep_writing(store):
        while True:
            key = str(store.ids.next())
            commit = store.commit().add("INSERT INTO blocked VALUES (?)", key)
            await commit.add("INSERT INTO token_use VALUES (?, 0, 0)", key).apply()

    async with place.store() as store:
        writing = asyncio.create_task(keep_writing(store))
        await eventually(lambda: place.sql("SELECT 1 FROM blocked"))
        assert (await command(place, "backup", path))[0] == 0
        assert writing.cancel()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert [each.name for each in place.folder.glob("*backup*")] == ["backup.db"]
    assert set(rows(path, "SELECT * FROM blocked")) == set(rows(path, "SELECT sender_key FROM token_use")) != set()
    async with Harness(agent=remembering, store=path) as bot:
        assert bot.replies == ["one two"]


@pytest.mark.parametrize(("name", "message"), [("chatspan.db", "exists already"), ("absent/a.db", "No such file")])
async def test_a_backup_to_a_wrong_place_is_refused(file, name, message):
    async with file.store():
        code, output = await command(file, "backup", file.folder / name)
    assert (code, message in output) == (1, True)

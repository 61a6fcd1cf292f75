import asyncio
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from chatspan.core.store import store_at
from chatspan.sdk import SettingsError
from chatspan.testing.harness import Harness
from support.gateway import chatspan, rows, write_config
from support.postgres import eventually


def overwritten_in_the_middle(data):
    return data[:200_000] + b"\xff" * 20_000 + data[220_000:]


@pytest.mark.parametrize("damage", [overwritten_in_the_middle, lambda data: data[:200_000], lambda _: b"notes\n" * 99])
async def test_a_damaged_file_is_refused_untouched(file, damage):
    async with file.store() as store:
        commit = store.commit()
        for number in range(2000):
            commit.add("INSERT INTO blocked VALUES (?)", f"{number:0200}")
        await commit.apply()
    path = Path(file.location)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(SettingsError, match="restore a backup"):
        await file.store().__aenter__()
    assert path.read_bytes() == damaged


async def test_a_second_gateway_is_refused(file):
    write_config(file.folder)
    async with file.store():
        code, _, errors = await chatspan(file.folder, "run")
    assert code == 1
    assert "another chatspan is already running" in errors
    assert "Traceback" not in errors


async def test_only_the_owner_can_read_its_files(file):
    async with file.store() as store:
        await store.write("INSERT INTO blocked VALUES ('a')")
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in file.folder.iterdir()}
    assert modes == {f"chatspan.db{ending}": 0o600 for ending in ("", "-wal", "-shm", ".lock")}


async def test_a_folder_is_no_store(tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(SettingsError, match="Check the path"):
        await store_at("data", tmp_path, serving=True).__aenter__()


async def test_a_sent_reply_gives_back_the_room_that_it_took(tmp_path):
    async def agent(turn):
        return "An ordinary answer, with **some** markup. " * 20

    async with Harness(agent=agent, store=tmp_path / "chatspan.db") as bot:
        await asyncio.gather(*(bot.put("hi", f"user{number}") for number in range(200)))
        await bot.settled()
        assert len(bot.channel.sent) == 200
    [(free,)] = rows(tmp_path / "chatspan.db", "PRAGMA freelist_count")
    assert free > 150, "each reply keeps a page"


@pytest.mark.parametrize("reader", [False, True])
async def test_deleted_text_leaves_the_log_as_soon_as_no_reader_needs_it(file, reader):
    def on_disk():
        return any(b"a secret" in path.read_bytes() for path in file.folder.glob("chatspan.db-wal"))

    async with file.store() as store:
        await store.write("INSERT INTO plugins (plugin_id, cleanups, removed) VALUES ('a secret', 0, 0)")
        with closing(sqlite3.connect(file.location, isolation_level=None)) as other:
            if reader:
                other.execute("BEGIN")
                other.execute("SELECT * FROM plugins").fetchall()
            store.write("DELETE FROM plugins")
            await store.purge_deleted()
            assert on_disk() == reader
        await eventually(lambda: not on_disk())

"""What a store promises, on either database."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing

import asyncpg
import pytest

from chatspan.core.store import Batch, schema
from chatspan.sdk import SettingsError
from chatspan.testing.harness import Harness
from support.postgres import eventually

ADD = "INSERT INTO blocked VALUES (?)"
ALL = "SELECT message_key FROM blocked ORDER BY 1"
ADD_FILES = Batch(
    "INSERT INTO history (id, session_key, session_id, messages) VALUES {rows} ON CONFLICT DO NOTHING",
    "(?, ?, '?', CAST(? AS BLOB))",
    present=Batch("SELECT id FROM history WHERE session_key = 'new' AND id IN ({rows})"),
)


async def test_values_come_back_as_they_went_in(place):
    row = (2**62 + 1, "it's ? BLOB $1 é🙂", "?", bytes(range(256)))
    async with place.store() as store:
        await store.write(ADD_FILES, row[0], row[1], row[3])
    async with place.store() as store:
        assert await store.query("SELECT id, session_key, session_id, messages FROM history") == [row]
        ((total, mean),) = await store.query("SELECT sum(id), avg(length(messages)) FROM history")
    assert (total, type(total), mean, type(mean)) == (row[0], int, 256, float)


async def test_text_with_a_nul_is_stored(place):
    async with place.store() as store:
        await store.write(ADD, "a\0b")
        assert await store.query("SELECT count(*) FROM blocked WHERE message_key = ?", "a\0b") == [(1,)]


async def test_a_commit_is_all_or_nothing_and_fails_no_other(place):
    async with place.store() as store:
        commits = [store.commit().add(ADD, key).add(ADD, second) for key, second in ("ab", "ca", "de")]
        outcomes = await asyncio.gather(*(commit.apply() for commit in commits), return_exceptions=True)
        assert [isinstance(outcome, Exception) for outcome in outcomes] == [False, True, False]
        assert await store.query(ALL) == [("a",), ("b",), ("d",), ("e",)]
        assert store.problem is None


async def test_a_value_of_no_storable_type_fails_at_once(place):
    async with place.store() as store:
        with pytest.raises((sqlite3.Error, asyncpg.DataError)):
            await store.write(ADD, object())
        assert await store.write(f"{ADD} RETURNING message_key", "next") == [("next",)]


async def test_each_commit_of_a_group_gets_its_own_rows_and_callbacks_in_order(place):
    called = []
    async with place.store() as store:
        commits = [store.commit().add(f"{ADD} RETURNING message_key", key) for key in "cab"]
        store.announce(commits[0], "news")
        pending = [commit.then(called.append, index).apply() for index, commit in enumerate(commits)]
        assert await store.query(ALL) == [("a",), ("b",), ("c",)]
        assert await asyncio.gather(*pending) == [[("c",)], [("a",)], [("b",)]]
    assert called == [0, 1, 2]


@pytest.mark.parametrize("count", [3, 1000])
async def test_a_batch_tells_which_rows_were_there_already(place, count):
    async with place.store() as store:
        await store.write(ADD_FILES, 1, "old", b"")
        commits = [store.commit().add(ADD_FILES, id, "new", b"") for id in range(count)]
        await asyncio.gather(*(commit.apply() for commit in commits))
        assert commits[1].skipped == {1}
        assert await store.query("SELECT count(*) FROM history") == [(count,)]


async def test_a_command_wakes_the_running_gateway(place):
    async with place.store() as gateway, place.store(serving=False) as command:
        await gateway.query(ALL)
        news = gateway.watch("news")
        commit = command.commit().add(ADD, "a")
        command.announce(commit, "news")
        await commit.apply()
        await asyncio.wait_for(news.wait(), 10)
        assert await gateway.query(ALL) == [("a",)]


async def test_a_later_migration_is_run_once_and_keeps_the_rows(place, monkeypatch):
    async with place.store() as store:
        await store.write(ADD, "kept")
    later = "ALTER TABLE blocked ADD COLUMN note BLOB; CREATE TABLE later (id {ID} PRIMARY KEY)"
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, later))
    for _ in range(2):
        async with place.store() as store:
            assert await store.query("SELECT * FROM blocked") == [("kept", None)]
    assert await place.sql(schema.VERSION) == [(len(schema.MIGRATIONS),)]


async def test_a_migration_that_fails_halfway_changes_nothing(place, monkeypatch):
    async with place.store() as store:
        await store.write(ADD, "kept")
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, "DELETE FROM blocked; DROP TABLE absent"))
    with pytest.raises(SettingsError, match="It was not changed"):
        await place.store().__aenter__()
    assert await place.sql(ALL) == [("kept",)]
    assert await place.sql(schema.VERSION) == [(len(schema.MIGRATIONS) - 1,)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE chatspan_schema SET version = 99", "newer chatspan .* Upgrade chatspan"),
        ("DELETE FROM chatspan_schema", "damaged.* Restore a backup"),
        ("DROP TABLE history", "damaged: it lacks the table history"),
        ("DROP TABLE chatspan_schema", "another program's"),
    ],
)
async def test_a_store_that_is_newer_damaged_or_foreign_is_refused_untouched(place, change, message):
    async def contents():
        return await place.sql("SELECT * FROM nodes") if place.shared else (place.folder / "chatspan.db").read_bytes()

    async with place.store():
        pass
    await place.sql(change)
    before = await contents()
    with pytest.raises(SettingsError, match=message):
        await place.store().__aenter__()
    assert await contents() == before


@asynccontextmanager
async def locked(place, store):
    if place.shared:
        db = await asyncpg.connect(place.location)
        await db.execute("BEGIN; LOCK TABLE inbox")
        yield "lock timeout"
        await db.close()
    else:
        with closing(sqlite3.connect(place.location)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield "database is locked"


@asynccontextmanager
async def full(place, store):
    """SQLite is given no more pages. PostgreSQL answers with the error of a full disk."""
    if place.shared:
        await place.sql(
            "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS "
            "$$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$"
        )
        await place.sql("CREATE TRIGGER no_room BEFORE INSERT ON inbox EXECUTE FUNCTION no_room()")
        yield "No space left"
        await place.sql("DROP TRIGGER no_room ON inbox")
    else:
        await store.query("PRAGMA max_page_count = 1")
        yield "full"
        await store.transact([("PRAGMA max_page_count = 1000000", ())], writes=False)


@pytest.mark.parametrize("outage", [locked, full])
async def test_nothing_is_acknowledged_until_the_store_can_be_written_again(place, outage):
    async def agent(turn):
        return f"{len(turn.prompt)} characters"

    async with Harness(agent=agent, store=place.location, config={"limits": {"lease_seconds": 1}}) as bot:
        store = bot.gateway.runtime.store
        async with outage(place, store) as why:
            put = asyncio.create_task(bot.put("x" * 50_000))
            assert why in await eventually(lambda: store.problem)
            assert not put.done()
        await put
        await bot.settled()
        assert store.problem is None
    assert bot.replies == ["50000 characters"]

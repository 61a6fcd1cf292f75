"""What only a database at the far end of a connection can do wrong."""

import asyncio
from contextlib import asynccontextmanager

import asyncpg
import pytest

from chatspan.core.store import StoreUnavailable, store_at
from chatspan.sdk import SettingsError
from support.postgres import PASSWORD, postgres

COUNT = """INSERT INTO token_use VALUES (?, 0, 1)
    ON CONFLICT (sender_key, day) DO UPDATE SET tokens = token_use.tokens + 1 RETURNING tokens"""


@asynccontextmanager
async def relay(url):
    """A URL through a relay, and a list: each entry cuts the connection once, `before` or `after` a COMMIT."""
    cuts, port = [], postgres().port

    async def serve(client, to_client):
        server, to_server = await asyncio.open_connection("127.0.0.1", port)
        cut = None

        async def answer():
            while (data := await server.read(65536)) and not cut:
                to_client.write(data)
            to_client.close()

        answering = asyncio.create_task(answer())
        while data := await client.read(65536):
            cut = cuts.pop() if cuts and b"COMMIT" in data else None
            if cut == "before":
                break
            to_server.write(data)
        to_server.close()
        await answering

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        yield url.replace(f":{port}/", f":{listener.sockets[0].getsockname()[1]}/"), cuts


@pytest.mark.parametrize("cut", [["before"], ["after"], ["after", "before"]])
async def test_a_commit_whose_answer_is_lost_counts_once_and_gives_its_rows(server, cut):
    async with relay(server.location) as (url, cuts), store_at(url, server.folder, serving=True) as store:
        cuts += cut
        assert await store.write(COUNT, "a") == [(1,)]
        assert not cuts
        assert await store.write(COUNT, "a") == [(2,)]


async def test_a_command_whose_answer_is_lost_says_so(server):
    async with relay(server.location) as (url, cuts), store_at(url, server.folder, serving=False) as store:
        cuts.append("after")
        with pytest.raises(SettingsError, match="the change may have been made"):
            await store.write(COUNT, "a")


@pytest.mark.parametrize("change", ["DELETE FROM nodes", "UPDATE nodes SET commits = commits - 1"])
async def test_a_node_whose_row_is_gone_or_behind_writes_nothing(server, change):
    async with server.store() as store:
        store.supervised = True
        await store.write(COUNT, "a")
        await server.sql(change)
        write = store.write(COUNT, "a")
        await store.fenced.wait()
        assert not write.done()
    with pytest.raises(StoreUnavailable, match="lost its lease"):
        await write
    assert await server.sql("SELECT tokens FROM token_use") == [(1,)]


async def test_a_deadlock_is_tried_again_and_is_no_outage(server, caplog):
    other = await asyncpg.connect(server.location)
    async with server.store() as store:
        await store.commit().add(COUNT, "a").add(COUNT, "b").apply()
        await other.execute("SET deadlock_timeout = '1min'; BEGIN")
        await other.execute(COUNT.replace("?", "'b'"))
        both = store.commit().add(COUNT, "a").add(COUNT, "b").apply()
        while not await other.fetch("SELECT 1 FROM pg_locks WHERE NOT granted"):
            pass
        await other.execute(COUNT.replace("?", "'a'") + "; COMMIT")
        assert await both == [(3,)]
        assert not caplog.records
    await other.close()


async def test_nodes_that_start_together_migrate_once_and_get_distinct_tags(server, monkeypatch):
    monkeypatch.setattr("chatspan.core.store.postgres.TAGS", 4)
    stores = await asyncio.gather(*(server.store().__aenter__() for _ in range(4)))
    assert {store.ids.tag for store in stores} == {0, 1, 2, 3}
    await asyncio.gather(*(store.__aexit__() for store in stores))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (PASSWORD, f"{PASSWORD}-not", "password authentication failed"),
        ("/postgres?", "/absent?", 'database "absent" does not exist'),
        ("search_path=", "search_path=absent_", "no schema has been selected"),
        ("search_path=", "sslmode=perhaps&search_path=", "`sslmode` parameter must be one of"),
        (PASSWORD, f"a@{PASSWORD}", "write @ / ? # and % as"),
        (PASSWORD, f"{PASSWORD}/a", "write @ / ? # and % as"),
        (PASSWORD, f"1#{PASSWORD}", "write @ / ? # and % as"),
        (PASSWORD, f"[{PASSWORD}]", "write @ / ? # and % as"),
        ("@127.0.0.1:", "@127.0.0.1:port", "that is not a URL"),
        ("postgresql://", "postgresql+asyncpg://", 'starts with "postgresql://"'),
    ],
)
async def test_a_wrong_url_is_explained_without_its_password(server, old, new, message):
    with pytest.raises(SettingsError) as refusal:
        await store_at(server.location.replace(old, new), server.folder, serving=True).__aenter__()
    assert message in str(refusal.value)
    assert PASSWORD not in str(refusal.value)


async def test_a_database_that_cannot_hold_every_character_is_refused(server):
    await server.sql("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(SettingsError, match="ENCODING UTF8"):
        await store_at(server.location.replace("/postgres?", "/latin?"), server.folder, serving=True).__aenter__()


async def test_a_statement_that_outlasts_the_wait_for_a_stalled_server_gets_longer(server, monkeypatch):
    monkeypatch.setattr("chatspan.core.store.postgres._STALLED_SECONDS", 0.1)
    async with server.store() as store:
        assert await store.query("SELECT 1 FROM pg_sleep(0.15)") == [(1,)]

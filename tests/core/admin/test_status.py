import signal
import sqlite3
import time
from contextlib import closing
from unittest.mock import ANY

import pytest

from chatspan.core.admin import health
from chatspan.core.admin.status import problems
from chatspan.sdk import ChannelFatal, Plugin, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.telegram import FakeTelegram
from support.gateway import Child, chatspan
from support.postgres import eventually


def says(operator, words, *arguments):
    async def look():
        return words in (output := await operator.run(*arguments)) and output

    return eventually(look)


async def test_without_a_store_a_command_says_so_and_creates_none(operator):
    assert "There is no store at" in await operator.run("status", exit_code=1)
    assert not operator.store.exists()


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
async def test_it_follows_an_accounts_health(operator):
    bot = await operator.start()
    await says(operator, "The gateway is healthy.", "status")
    assert "receiving" in await operator.run("status", "--check")

    bot.gateway.runtime.accounts["test"].inbox.alive(within=0.01)
    await says(operator, "test: no poll or heartbeat has completed", "status")
    await operator.run("status", "--check", exit_code=1)
    async with operator.http.get("/readyz") as response:
        assert (response.status, (await response.json())["reason"]) == (503, "no account is receiving")

    await operator.stop()
    status = await operator.json("status")
    assert not status["running"] and status["problems"][0].startswith("No gateway is running: it stopped")


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
async def test_with_several_nodes_it_says_who_holds_an_account_or_that_nobody_does(operator):
    async def states():
        nodes = (await operator.json("status"))["nodes"]
        return sorted((node["state"], node["accounts"][0]["state"]) for node in nodes)

    async def become(*wanted):
        async def look():
            return await states() == list(wanted)

        await eventually(look)

    await operator.start()
    await become(("running", "receiving"))
    async with Harness(store=operator.store):
        await become(("running", "idle"), ("running", "receiving"))
        assert (await operator.run("status", "--check")).count(": running, started") == 2

        known = await health.nodes(operator.bot.gateway.runtime.store)
        next(node for node in known if node.accounts[0].state == "receiving").state = "stale"
        assert problems(known) == ["test: no running node holds it"]

        await operator.stop()
        await become(("running", "receiving"), ("stopped", ANY))
        assert "The gateway is healthy." in await operator.run("status", "--check")


async def test_it_still_says_why_a_gateway_stopped(operator):
    class Rejected(MemoryChannel):
        async def receive(self, inbox):
            raise ChannelFatal("the token was rejected")

    await operator.start(channel=Rejected())
    await operator.stop()
    assert "test: the token was rejected" in await operator.run("status")


async def test_it_counts_a_handlers_failures(operator, monkeypatch):
    monkeypatch.setattr(health, "REPORT_SECONDS", 0)
    plugin = Plugin("shaky")

    @plugin.on(hooks.message_received)
    async def fail(event, ctx):
        raise KeyError

    await (await operator.start(plugin)).say("hello")
    await says(operator, 'Plugin "shaky" failed in 1 of 1 calls of message_received.', "status")


async def test_while_the_store_cannot_be_written_everything_says_why(operator):
    bot = await operator.start()
    await says(operator, "The gateway is healthy.", "status")
    with closing(sqlite3.connect(operator.store)) as other:
        other.execute("BEGIN IMMEDIATE")
        stuck = bot.gateway.runtime.store.write("DELETE FROM blocked")
        why = "The store cannot be written: database is locked"
        await says(operator, why, "status")
        assert (await operator.api("status"))["problems"] == [why]
        assert (await operator.api("outbox.list", 503))["error"] == why
        assert why in await operator.page("/") and why in await operator.page("/events", 503)
        async with operator.http.get("/readyz") as ready, operator.http.get("/healthz") as alive:
            assert (ready.status, alive.status) == (503, 200)
    await stuck
    await says(operator, "The gateway is healthy.", "status")
    async with operator.http.get("/readyz") as ready:
        assert ready.status == 200


async def test_a_second_poller_is_named_and_a_killed_gateways_report_goes_stale(operator, monkeypatch):
    async with FakeTelegram() as telegram:
        conflict = "Conflict: terminated by other getUpdates request; make sure that only one bot instance is running"
        telegram.fail("getUpdates", 409, times=1000, description=conflict)
        operator.configure(channels={"telegram": telegram.channel_settings() | {"owners": ["42"]}})
        async with Child(operator.folder) as child:
            await child.logged("telegram: ")
            await says(operator, "telegram: Another program polls with this bot's token", "why")
            assert telegram.token not in await operator.run("status", "--json")
            await child.stop(signal.SIGKILL)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + health.STALE_SECONDS + 1)
    output = await operator.run("status")
    assert "is stale: the gateway was killed or is frozen" in output and "unknown" in output


async def test_a_command_that_reads_loads_no_gateway(operator):
    await (await operator.start()).say("hello")
    script = operator.folder / "sitecustomize.py"
    script.write_text("import atexit, sys\natexit.register(lambda: print(*sys.modules, file=sys.stderr))")
    for command in (["why"], ["sessions", "list"]):
        code, output, modules = await chatspan(operator.folder, *command, PYTHONPATH=str(operator.folder))
        assert code == 0 and "test:user" in output and "chatspan.core.store" in modules
        assert not {"chatspan.core.app.runtime", "aiohttp", "httpx", "jinja2"} & set(modules.split())

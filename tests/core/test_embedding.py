"""A gateway inside another program starts and stops cleanly, however that program ends it."""

import asyncio
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio
import httpx
import pytest
from fastapi import FastAPI

from chatspan.core import Gateway
from chatspan.sdk import Address, Plugin, SettingsError, hooks
from chatspan.testing.harness import MemoryChannel

ANN = Address("test", "ann")


class Host:
    """Builds gateways on one store, with a plugin that waits in its start and stop hooks."""

    def __init__(self, folder):
        self.store, self.seen, self.plugin = folder / "chatspan.db", [], Plugin("p")
        self.starting, self.stopping = asyncio.Event(), asyncio.Event()

        @self.plugin.on(hooks.gateway_start)
        async def start(event, ctx):
            self.starting.set()

        @self.plugin.on(hooks.gateway_stop)
        async def stop(event, ctx):
            self.stopping.set()
            await asyncio.sleep(0.01)
            self.seen.append(event.reason)

    def gateway(self, *plugins):
        self.channel = MemoryChannel(owners=["ann"])
        return Gateway(channels=[self.channel], plugins=[self.plugin, *plugins], store=self.store)

    async def assert_stopped_cleanly(self):
        assert self.seen == ["shutdown"]
        async with self.gateway():  # the store is free
            pass


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def hanging_start():
    plugin = Plugin("slow")

    @plugin.on(hooks.gateway_start, timeout_ms=600_000)
    async def hang(event, ctx):
        await asyncio.Event().wait()

    return plugin


@pytest.mark.parametrize("while_starting", [False, True])
async def test_cancelling_an_anyio_task_group_stops_it_cleanly(host, while_starting):
    gateway = host.gateway(*[hanging_start()] * while_starting)
    async with anyio.create_task_group() as group:
        group.start_soon(gateway.serve)
        await host.starting.wait()
        await gateway.send(ANN, "hi")
        group.cancel_scope.cancel()
    await host.assert_stopped_cleanly()


async def test_a_cancelled_scope_around_async_with_stops_it_cleanly(host):
    with anyio.CancelScope() as scope:
        async with host.gateway():
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    await host.assert_stopped_cleanly()


async def test_a_second_cancellation_does_not_cut_the_stop_short(host):
    serving = asyncio.create_task(host.gateway().serve())
    await host.starting.wait()
    serving.cancel()
    await host.stopping.wait()
    serving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await serving
    await host.assert_stopped_cleanly()


async def test_stop_ends_a_start_that_hangs(host, monkeypatch):
    monkeypatch.setattr("chatspan.core.gateway._START_SECONDS", 0.01, raising=False)
    gateway = host.gateway(hanging_start())
    serving = asyncio.create_task(gateway.serve())
    await host.starting.wait()
    gateway.stop()
    await asyncio.wait_for(serving, 10)
    await host.assert_stopped_cleanly()


async def test_it_runs_in_a_fastapi_lifespan_and_refuses_to_send_afterwards(host):
    gateway = host.gateway()

    @asynccontextmanager
    async def lifespan(app):
        async with gateway:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/notify")
    async def notify(text: str):
        await gateway.send(ANN, text)

    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
    async with app.router.lifespan_context(app), client:
        assert (await client.post("/notify", params={"text": "Shipped"})).status_code == 200
    assert [sent.part.text for sent in host.channel.sent] == ["Shipped"]
    with pytest.raises(RuntimeError, match="has stopped"):
        await asyncio.wait_for(gateway.send(ANN, "late"), 10)
    with pytest.raises(SettingsError, match="serving"):
        await gateway.reload()
    await host.assert_stopped_cleanly()


async def test_handlers_see_the_hosts_variables_from_the_start_and_not_a_later_requests(host):
    tenant = ContextVar("tenant")

    @host.plugin.on(hooks.message_sending)
    async def sign(event, ctx):
        return event.replace(content=tenant.get())

    tenant.set("start")
    async with host.gateway() as gateway:
        tenant.set("request")
        await gateway.send(ANN, "hi")
    assert [sent.part.text for sent in host.channel.sent] == ["start"]


async def test_an_anyio_task_group_can_wait_for_the_start(host):
    gateway = host.gateway()
    async with anyio.create_task_group() as group:
        await group.start(gateway.serve)
        assert (await gateway.send(ANN, "Ready.")).delivery_ids
        group.cancel_scope.cancel()
    await host.assert_stopped_cleanly()

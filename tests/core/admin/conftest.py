import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import aiohttp
import pytest
from click.testing import CliRunner

from chatspan.core.cli import main
from chatspan.testing.harness import Harness
from support.gateway import write_config
from support.operating import TOKEN
from support.postgres import postgres


class Operator:
    """Commands, the API and a browser's session, for a harness on a store that `chatspan.toml` names."""

    def __init__(self, folder, stack, store):
        self.folder, self._stack, self.store = folder, stack, store
        self.configure()

    def configure(self, **tables):
        self.config = write_config(self.folder, store=str(self.store), **tables)

    async def start(self, *plugins, config=None, **options):
        config = {"admin": {"token": TOKEN, "port": 0}, **(config or {})}
        self._running = await self._stack.enter_async_context(AsyncExitStack())
        self.bot = await self._running.enter_async_context(
            Harness(*plugins, config=config, store=self.store, **options)
        )
        await self.connect(self.bot.gateway)
        return self.bot

    async def connect(self, gateway):
        self.url = gateway.runtime.admin.url
        client = aiohttp.ClientSession(self.url, cookie_jar=aiohttp.CookieJar(unsafe=True))
        self.http = await self._stack.enter_async_context(client)

    async def stop(self):
        await self._running.aclose()

    async def run(self, *arguments, exit_code=0):
        """On a thread and a connection of its own, as if it were another process."""
        env = {"CHATSPAN_CONFIG": str(self.config)}
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(CliRunner().invoke, main, arguments, env=env, catch_exceptions=False)
            result = await asyncio.wrap_future(call)
        assert result.exit_code == exit_code, result.output
        return result.output

    async def json(self, *arguments):
        return json.loads(await self.run(*arguments, "--json"))

    async def api(self, method, status=200, /, **params):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        async with self.http.post(f"/api/{method}", json=params, headers=headers) as response:
            assert response.status == status, await response.text()
            return await response.json()

    async def page(self, path, status=200):
        if not self.http.cookie_jar:
            (await self.http.post("/sign-in", data={"token": TOKEN}, allow_redirects=False)).release()
        async with self.http.get(path) as response:
            assert response.status == status, await response.text()
            return await response.text()


@pytest.fixture
async def store(request, tmp_path):
    on_postgres = getattr(request, "param", None) == "postgres"
    return await postgres().new_store() if on_postgres else tmp_path / "chatspan.db"


@pytest.fixture
async def operator(tmp_path, store, caplog):
    caplog.set_level(logging.CRITICAL, "chatspan")  # CliRunner swaps the process's streams
    async with AsyncExitStack() as stack:
        yield Operator(tmp_path, stack, store)

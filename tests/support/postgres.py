"""A temporary PostgreSQL on loopback. `pytest -p support.postgres` puts every in-memory store on it."""

import asyncio
import atexit
import functools
import glob
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import asyncpg
import pytest

from support.programs import require

PASSWORD = "never-in-a-log"


class Postgres:
    def __init__(self, *settings):
        places = os.pathsep.join([*glob.glob("/usr/lib/postgresql/*/bin"), os.environ["PATH"]])
        self._pg_ctl = require("pg_ctl", places)
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self._folder = Path(tempfile.mkdtemp(prefix="chatspan-postgres-"))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://chatspan:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        atexit.register(self.remove)
        self._run("init", "-o", "-U chatspan --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync")
        fixed = (f"port = {self.port}", "listen_addresses = '127.0.0.1'", "unix_socket_directories = ''")
        with (self._folder / "data/postgresql.conf").open("a") as file:
            file.write("\n".join([*fixed, *settings, ""]))
        self.start()

    def start(self):
        self._run("start", "-l", "log")

    def stop(self, mode="immediate"):
        """`immediate` is a crash."""
        self._run("stop", "-m", mode)

    def remove(self):
        if (self._folder / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    async def new_store(self):
        """The URL of an empty schema."""
        name = f"store_{secrets.token_hex(6)}"
        await sql(self.url, f"CREATE SCHEMA {name}")
        return f"{self.url}?search_path={name}"

    def _run(self, *arguments):
        command = [self._pg_ctl, "-D", "data", "--silent", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdin=subprocess.DEVNULL)


@functools.cache
def postgres():
    """The one that this process's tests share. They crash the server, never the machine, so it need not sync."""
    return Postgres("fsync = off")


async def sql(url, statement, *params):
    db = await asyncpg.connect(url)
    try:
        return [tuple(row) for row in await db.fetch(statement, *params)]
    finally:
        await db.close()


async def eventually(condition):
    """Wait for what no event tells of, such as a row that another process writes."""
    async with asyncio.timeout(30):
        while not (value := await found if asyncio.iscoroutine(found := condition()) else found):
            await asyncio.sleep(0.02)
    return value


@pytest.fixture(autouse=True)
def memory_stores_on_postgres(monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    from chatspan.core import gateway
    from chatspan.core.store import store_at

    def on_postgres(location, base_dir, **options):
        if location == ":memory:":
            with ThreadPoolExecutor(1) as thread:
                location = thread.submit(asyncio.run, postgres().new_store()).result()
        return store_at(location, base_dir, **options)

    monkeypatch.setattr(gateway, "store_at", on_postgres)

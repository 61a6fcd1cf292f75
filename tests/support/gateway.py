"""Running a gateway the way its users do: in this process, or as `chatspan run`."""

import asyncio
import os
import signal
import sqlite3
import sys
from contextlib import asynccontextmanager, closing

import tomlkit

from chatspan.core import Gateway


@asynccontextmanager
async def running(tmp_path, *channels, agent=None, plugins=(), **config):
    """A gateway in this process, on tmp_path/chatspan.db. Without an agent or a model, it echoes."""
    config["limits"] = {"shutdown_seconds": 0.2, **config.get("limits", {})}
    async with Gateway(agent, channels, plugins, config=config, store=tmp_path / "chatspan.db") as gateway:
        yield gateway


def write_config(folder, **tables):
    path = folder / "chatspan.toml"
    path.write_text(tomlkit.dumps(tables))
    return path


def model_tables(model, **agent):
    """The settings that put the built-in agent on a fake model."""
    return {
        "providers": {"default": {"base_url": model.base_url}},
        "agents": {"default": {"model": "test-model", **agent}},
    }


def clean_environment(**extra):
    """Without the variables that would point a gateway at a real service."""
    risky = ("_BOT_TOKEN", "OPENAI_", "CHATSPAN_", "_PROXY")
    kept = {name: value for name, value in os.environ.items() if not any(word in name.upper() for word in risky)}
    return kept | extra


async def chatspan(folder, *arguments, stdin="", **env):
    """Run a command to its end, and return its exit code, standard output and standard error."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "chatspan", *map(str, arguments)),
        cwd=folder,
        env=clean_environment(**env),
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
    )
    try:
        out, err = await asyncio.wait_for(process.communicate(stdin.encode()), 60)
    finally:
        if process.returncode is None:
            process.kill()
    return process.returncode, out.decode(), err.decode()


class Child:
    """`chatspan run` in `folder`, killed on leaving `async with`."""

    def __init__(self, folder, *arguments, **env):
        self._folder, self._arguments, self._env = folder, arguments, env
        self.log = ""
        self._wrote = asyncio.Event()

    async def __aenter__(self):
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "chatspan", "run", *map(str, self._arguments)),
            cwd=self._folder,
            env=clean_environment(**self._env),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        self._reader = asyncio.create_task(self._read())
        return self

    async def __aexit__(self, *exc_info):
        await self.stop(signal.SIGKILL)
        if exc_info[0]:
            print(self.log)

    async def logged(self, text, count=1):
        async with asyncio.timeout(30):
            while self.log.count(text) < count:
                self._wrote.clear()
                await self._wrote.wait()

    async def stop(self, how=signal.SIGTERM):
        if self.process.returncode is None:
            self.process.send_signal(how)
        await self._reader
        return await self.process.wait()

    async def _read(self):
        while chunk := await self.process.stdout.read(65536):
            self.log += chunk.decode(errors="replace")
            self._wrote.set()


def rows(path, sql, *params):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(sql, params).fetchall()


def stored_text(path):
    """Every row of every table, as one string."""
    tables = rows(path, "SELECT name FROM sqlite_master WHERE type = 'table'")
    return repr([rows(path, f"SELECT * FROM {name}") for (name,) in tables])

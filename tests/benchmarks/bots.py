"""Running a bot as a child process against fakes in this one, and measuring it from outside. Linux only."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit

from chatspan.testing.discord import FakeDiscord
from chatspan.testing.model import FakeModel
from chatspan.testing.telegram import FakeTelegram

HERE = Path(__file__).parent
ENVIRONMENTS = HERE.parents[1] / ".venvs"
PLAIN = {"streaming": False, "typing": False, "rate_limit": False}


@dataclass
class Chatspan:
    """Durability and tracing are as by default. Every message gets a turn of its own."""

    name: str = "chatspan"
    channel: dict = field(default_factory=lambda: PLAIN)
    agent: dict = field(default_factory=lambda: {"model": "fake-model"})
    tables: dict = field(default_factory=dict)
    channels: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    launcher: tuple = ("-m", "chatspan")
    python: object = sys.executable

    def command(self, folder, platform, fake, model):
        access = {"dm_policy": "open", "group_policy": "open", "owners": ["1"], "messages_per_minute": 0}
        settings = {
            "providers": {"default": {"base_url": model.base_url}},
            "agents": {"default": {"queue": "followup", **self.agent}},
            "channels": {platform: fake.channel_settings() | access | self.channel, **self.channels},
        }
        for name, text in (self.files | {"chatspan.toml": tomlkit.dumps(settings | self.tables)}).items():
            (folder / name).write_text(text)
        return [self.python, *self.launcher, "run"]


@dataclass
class Peer:
    name: str
    script: str
    requirements: tuple
    messages: int | None = None
    """A slow peer is given fewer, each in a chat of its own, so that none are merged into one turn."""

    def install(self):
        """Into an environment of its own, on this Python. Says whether that worked."""
        folder = ENVIRONMENTS / f"{self.script}-{sys.version_info.minor}"
        self.python, done = folder / "bin" / "python", folder / "installed.txt"
        if not (done.exists() and done.read_text() == repr(self.requirements)):
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            if subprocess.run([self.python, "-m", "pip", "install", "-q", *self.requirements]).returncode:
                return False
            done.write_text(repr(self.requirements))
        return True

    def command(self, folder, platform, fake, model):
        return [self.python, HERE / "peers" / f"{self.script}.py"]


@dataclass
class Burst:
    messages: int
    seconds: float
    cpu_seconds: float
    fakes_cpu_seconds: float

    @property
    def rate(self):
        return self.messages / self.seconds

    @property
    def cpu_ms(self):
        return self.cpu_seconds / self.messages * 1000


class Running:
    def __init__(self, process, fake, model, folder):
        self.process, self.fake, self.model, self.folder = process, fake, model, folder
        self._sent = self._read = 0

    def cpu_seconds(self):
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def memory_mb(self):
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6

    def sent(self):
        """How many messages the bot has sent."""
        requests = self.fake.requests
        for request in requests[self._read :]:
            if getattr(request, "name", request.method) in ("send", "sendMessage"):
                if request.status is None:
                    break
                self._sent += request.status == 200
            self._read += 1
        return self._sent

    async def until_sent(self, count, timeout=300):
        # Waking on every request would make the fakes do the work that is being measured.
        async with asyncio.timeout(timeout):
            while self.sent() < count:
                if self.process.returncode is not None:
                    raise RuntimeError(f"the bot has exited:\n{(self.folder / 'log').read_text()[-3000:]}")
                await asyncio.sleep(0.002)

    async def burst(self, messages, chats, *, parts=1, say=None):
        """All the messages at once, and the time until each has been answered."""
        goal, cpu = self.sent() + int(messages * parts), self.cpu_seconds()
        for number in range(messages):
            await (say or self.say)(number, 1000 + number % chats)
        began, fakes_cpu = time.perf_counter(), time.process_time()
        await self.until_sent(goal)
        return Burst(messages, time.perf_counter() - began, self.cpu_seconds() - cpu, time.process_time() - fakes_cpu)

    async def say(self, number, user):
        await self.fake.say(f"Message number {number}, with a question for the bot", user=user)

    async def latencies(self, count):
        """Seconds from each message to its reply, one at a time, with the bot at rest in between."""
        times = []
        for number in range(count):
            await asyncio.sleep(0.02)
            goal, began = self.sent() + 1, time.perf_counter()
            await self.say(number, 1000)
            await self.fake.until(lambda goal=goal: self.sent() >= goal)
            times.append(time.perf_counter() - began)
        return times


@asynccontextmanager
async def started(bot, platform="telegram"):
    """The bot once it has answered one message, with `first_reply_seconds` set."""
    fake = FakeTelegram() if platform == "telegram" else FakeDiscord()
    with tempfile.TemporaryDirectory(dir=ENVIRONMENTS) as name, socket.socket() as probe:  # not a RAM disk
        folder = Path(name)
        probe.bind(("127.0.0.1", 0))
        async with fake, FakeModel(record=False) as model:
            facts = {"platform": platform, "model_url": model.base_url, "free_port": probe.getsockname()[1]}
            probe.close()
            environment = {
                "HOME": name,
                "PATH": os.environ["PATH"],
                "BENCHMARK": json.dumps(facts | fake.channel_settings()),
            }
            command = bot.command(folder, platform, fake, model)
            with (folder / "log").open("w") as log:
                began = time.perf_counter()
                process = await asyncio.create_subprocess_exec(
                    *command, cwd=folder, env=environment, stdout=log, stderr=log
                )
            try:
                running = Running(process, fake, model, folder)
                await (fake.connected() if platform == "discord" else fake.until(lambda: fake.calls("getUpdates"), 60))
                await running.say(0, 999)
                await running.until_sent(1, timeout=60)
                running.first_reply_seconds = time.perf_counter() - began
                yield running
            except TimeoutError:
                raise RuntimeError(f"{bot.name} did not answer:\n{(folder / 'log').read_text()[-3000:]}") from None
            finally:
                if process.returncode is None:
                    process.terminate()
                    await asyncio.wait([asyncio.ensure_future(process.wait())], timeout=5)
                if process.returncode is None:
                    process.kill()
                await process.wait()


def run(main):
    import gc
    import resource

    import uvloop

    ENVIRONMENTS.mkdir(exist_ok=True)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.set_threshold(500_000)  # a pause in the fakes would count against the bot
    uvloop.run(main)

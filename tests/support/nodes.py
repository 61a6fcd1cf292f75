"""Several `chatspan run` processes on one PostgreSQL, talked to through fake Telegram and Discord."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

from chatspan.testing.discord import FakeDiscord
from chatspan.testing.telegram import FakeTelegram
from support.gateway import Child, write_config
from support.postgres import eventually, sql

BOT = """
import asyncio, os
from chatspan.sdk import Plugin

plugin = Plugin("ledger")

@plugin.tool
async def book(entry: str) -> str:
    "Write an entry in the ledger."
    with open("ledger", "a") as ledger:
        print(entry, os.getpid(), file=ledger)
    await asyncio.sleep(0.03)
    return "booked"

async def agent(turn):
    await turn.call_tool("book", {"entry": turn.prompt})
    return turn.prompt
"""
OPEN = {"owners": ["1"], "dm_policy": "open", "messages_per_minute": 0, "rate_limit": False, "typing": False}
USERS = range(100, 110)
UNFINISHED = "SELECT 1 FROM inbox WHERE state <> 'done' UNION SELECT 1 FROM outbox WHERE state <> 'done'"


class Nodes:
    def __init__(self, folder, url, fakes, children):
        self.folder, self.url, self.fakes, self.children = folder, url, fakes, children
        self.said = {(name, user): [] for name in fakes for user in USERS}

    async def holder(self, other_than=None):
        """The node that has the Telegram account."""

        async def find():
            for (id,) in await sql(self.url, "SELECT holder FROM leases WHERE name = 'telegram'"):
                for child in self.children:
                    if child is not other_than and f"This is node {id}" in child.log:
                        return child

        return await eventually(find)

    @asynccontextmanager
    async def under_load(self, pause=0.1):
        """Every user writes again and again. On leaving, wait until all is answered."""
        enough = False

        async def talk():
            while not enough:
                for (name, user), said in self.said.items():
                    said.append(f"{name}-{user}-{len(said)}")
                    await self.fakes[name].say(said[-1], user=user)
                    await asyncio.sleep(pause / len(self.said))

        talking = asyncio.create_task(talk())
        try:
            yield
        finally:
            enough = True
            await talking
        for (name, user), said in self.said.items():
            await self.fakes[name].until(lambda: said[-1] in self.shown(name, user), 60)  # noqa: B023

        async def finished():
            return not await sql(self.url, UNFINISHED)

        await eventually(finished)

    async def caught_up(self):
        """Wait until what has been said so far is answered in one chat of each platform."""
        for name, fake in self.fakes.items():
            count = len(self.said[name, USERS[0]]) + 1
            await fake.until(lambda: len(set(self.shown(name, USERS[0]))) >= count, 60)  # noqa: B023

    async def kill_one_and_freeze_another(self):
        """Both times the node that has the accounts. Gives the seconds until both platforms got replies again."""
        waits = []
        for how in (signal.SIGKILL, signal.SIGSTOP):
            await self.caught_up()
            victim, began = await self.holder(), time.monotonic()
            victim.process.send_signal(how)
            await self.holder(other_than=victim)
            for name, count in {name: len(self.shown(name, USERS[0])) for name in self.fakes}.items():
                await self.fakes[name].replies(USERS[0], count + 1)
            waits.append(time.monotonic() - began)
        victim.process.send_signal(signal.SIGCONT)
        await victim.logged("This is node", 2)
        await self.caught_up()
        return waits

    def shown(self, name, user):
        return self.fakes[name].texts(user)

    def ledger(self):
        return [line.split() for line in (self.folder / "ledger").read_text().splitlines()]

    def doubles(self):
        """Check that all was answered in order and no tool ran twice, and count each platform's doubles."""
        doubles = Counter()
        for (name, user), said in self.said.items():
            assert list(dict.fromkeys(self.shown(name, user))) == said
            doubles[name] += len(self.shown(name, user)) - len(said)
        assert max(Counter(entry for entry, _ in self.ledger()).values()) == 1
        for child in self.children:
            assert "Traceback" not in child.log, child.log
        return doubles


@asynccontextmanager
async def nodes(folder, url, count, **limits):
    async with AsyncExitStack() as stack:
        fakes = {
            "telegram": await stack.enter_async_context(FakeTelegram()),
            "discord": await stack.enter_async_context(FakeDiscord()),
        }
        (folder / "bot.py").write_text(BOT)
        write_config(
            folder,
            store=url,
            limits=limits,
            channels={name: fake.channel_settings() | OPEN for name, fake in fakes.items()},
            agents={"default": {"entry": "bot.py:agent", "queue": "followup"}},
            plugins={"ledger": {"path": "bot.py"}},
        )
        children = [await stack.enter_async_context(Child(folder)) for _ in range(count)]
        for child in children:
            await child.logged("This is node")
        await fakes["discord"].connected()
        yield Nodes(folder, url, fakes, children)

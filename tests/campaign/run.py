"""The campaign itself: one life of the gateway after another, each ended by SIGKILL."""

import asyncio
import re
import resource
import signal
import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress
from itertools import cycle
from pathlib import Path
from random import Random

from chatspan.testing.model import FakeModel
from support.gateway import Child, write_config

from .judge import is_answered, judge
from .platforms import Discord, Telegram
from .rows import Rows
from .script import Author, calls_a_tool

# Each commit of a message's way, by words that its statement holds.
COMMITS = {
    "the message is stored": "INTO inbox",
    "its row is claimed again": "claims = claims + 1",
    "a new attempt is counted": "SET attempt = ?",
    "the model's tool calls are journalled": "'step1'",
    "a tool call is journalled as begun": "was restarted while",
    "a tool's result is journalled": '"content":"done"',
    "a preview is journalled as begun": '"unanswered":true',
    "a preview's id is journalled": '"message_ids":["',
    "the reply is stored": "INTO outbox",
    "a part's receipt is stored": "INTO receipts",
    "the delivery is closed": "UPDATE outbox SET state = 'done'",
}
STEPS = {f"{side} {name}": f"{side}|{text}" for name, text in COMMITS.items() for side in ("before", "after")}
STEPS["after a tool's effect"] = "after|the tool's effect"
AT_RANDOM, IN_MODEL, IN_SEND = "at a random time", "during a model call", "when a send has just arrived"
LIVES_PER_REST = 4
"""The gateway gives up on a message that five deaths have cut short, so every fourth life begins by catching up."""
PATIENCE_SECONDS = 90
JUMP_SECONDS = 3 * 86400


class Campaign:
    def __init__(self, folder, *, seed, kills, messages, store=None):
        self._folder, self._store, self._random = folder, store, Random(seed)
        self._kills, self._messages = kills, messages
        chats = max(6, min(messages // 20, 150))
        self.platforms = [kind(Random(f"{seed}{kind.name}"), chats) for kind in (Telegram, Discord)]
        self._author = Author(Random(seed))
        self._effects = Counter()
        self._rows = Rows(store or folder / "chatspan.db")
        self.kills, self.faults, self.stuck = Counter(), Counter(), []

    async def run(self):
        """Per platform, the counts; and a line for each thing that went wrong."""
        telegram, discord = self.platforms
        async with telegram.fake, discord.fake, FakeModel(self._author, record=False) as model:
            self._configure(model)
            ways = [*STEPS, *[AT_RANDOM] * 10, *[IN_SEND] * 4, IN_MODEL]
            self._random.shuffle(ways)
            for number, way in zip(range(self._kills), cycle(ways), strict=False):
                await self._live(number, way)
            await self._finish()
        return self._verdict()

    def _configure(self, model):
        write_config(
            self._folder,
            store=self._store or "chatspan.db",
            providers={"default": {"base_url": model.base_url, "stall_seconds": 2}},
            agents={"default": {"model": "test-model"}},
            channels={platform.name: platform.settings() for platform in self.platforms},
            plugins={"saboteur": {"path": str(Path(__file__).with_name("saboteur.py"))}},
            limits={"lease_seconds": 2},
        )

    async def _live(self, number, way):
        rests = number % LIVES_PER_REST == 0
        share = self._messages * (number + 1) // self._kills - sum(map(len, self.platforms[0].written.values()))
        if number:  # some come while the gateway is down
            await self._write(share // 5, 0)
            share -= share // 5
        if number % LIVES_PER_REST == 1:
            platform = self._random.choice(self.platforms)
            chat_id = platform.id_of(self._random.choice(platform.chats))
            self.faults.update(await self._rows.plant_undecodable(platform.name, str(chat_id)))
        # The saboteur is armed by a signal, so that a step cannot end a life that is still catching up.
        plan = f"{STEPS.get(way, '|')}|{self._random.randrange(3)}|{int(not rests)}"
        # Every life has a jump of the clock: ahead or back, as it recovers or in the storm.
        direction = 1 if number % 2 else -1
        at_start = number % 3 == 1
        jump = {"CAMPAIGN_JUMP": str(direction * JUMP_SECONDS), "CAMPAIGN_JUMP_AT_START": str(int(at_start))}
        self.faults[f"clock: three days {'ahead' if direction > 0 else 'back'} for a second"] += 1
        async with Child(self._folder, CAMPAIGN_KILL=plan, **jump) as child:
            death = asyncio.ensure_future(child.process.wait())
            await _first(death, child.logged(": connected.", 2))
            if number == 0:
                share -= await self._greet()
            if rests:
                await _first(death, self._answered(f"life {number}"))
                _signal(child, signal.SIGUSR1)
            if not at_start:
                _signal(child, signal.SIGUSR2)
            cause = await self._storm(child, death, way, share)
        self._note(child)
        self.kills[cause] += 1
        for _ in range(5):  # the fakes take in what it had sent last
            await asyncio.sleep(0.01)
        for platform in self.platforms:
            platform.killed()
            platform.fake.requests.clear()

    async def _greet(self):
        """Discord tells of a first DM only to a bot that has a session, so each chat is opened in calm."""
        for platform in self.platforms:
            await platform.ready()
            for chat in platform.chats:
                await platform.write(chat, "plain")
        return len(platform.chats)

    async def _storm(self, child, death, way, share):
        """Write and make trouble until the gateway is dead, and say what killed it."""
        random, cause = self._random, None

        def kill(why=way):
            nonlocal cause
            if alive := cause is None and not death.done():
                cause = why
                _signal(child, signal.SIGKILL)
            return alive

        self._author.fault_share = 0.02
        for platform in self.platforms:
            for trouble in random.choices(platform.troubles(), k=3):
                asyncio.get_running_loop().call_later(random.random() * 0.8, trouble)
        outage = asyncio.create_task(self._outage(child, random.random()))
        timer = asyncio.get_running_loop().call_later(random.uniform(0.1, 1.2), self._strike, way, kill)
        await self._write(share, 1)
        await _first(death, asyncio.sleep(2))
        kill(AT_RANDOM)  # its step was not reached
        timer.cancel()
        await asyncio.gather(death, outage)
        return cause or way

    def _strike(self, way, kill):
        if way == AT_RANDOM:
            kill()
        elif way == IN_MODEL:
            self._author.on_request = kill
        elif way == IN_SEND:
            self._random.choice(self.platforms).kill_on_send(kill)

    async def _write(self, count, seconds):
        for number in range(count):
            for platform in self.platforms:
                await platform.write()
            if seconds and number % 4 == 3:
                await asyncio.sleep(4 * seconds / count)

    async def _outage(self, child, roll):
        if roll < 0.15 and not self._store:
            self.faults["store: full disk"] += 1
            with suppress(ProcessLookupError):
                limit_files(child, 1024)
                await asyncio.sleep(0.5)
                limit_files(child, resource.RLIM_INFINITY)
        elif roll > 0.85:
            self.faults["store: locked"] += 1
            await (_lock_postgres(self._store) if self._store else asyncio.to_thread(self._lock_sqlite))

    def _lock_sqlite(self):
        with closing(sqlite3.connect(self._folder / "chatspan.db", timeout=30)) as db:
            db.execute("BEGIN IMMEDIATE")
            time.sleep(1.2)

    async def _answered(self, when):
        """Faults that were injected earlier are still about, so the gateway must get past them by itself."""
        waiting = [(platform, chat) for platform in self.platforms for chat in platform.chats]
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (waiting := [each for each in waiting if not is_answered(*each)]) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self.stuck += [f"{platform.name}, chat {chat}: still unanswered in {when}" for platform, chat in waiting]

    async def _finish(self):
        self._author.fault_share = 0
        for platform in self.platforms:
            platform.stormy = False
        async with Child(self._folder) as child:
            await child.logged(": connected.", 2)
            await self._answered("the end")
            for platform in self.platforms:  # whatever is still to come in a chat comes before this answer
                for chat in platform.chats:
                    await platform.write(chat, "plain")
            await self._answered("the end")
            await child.stop()
        self._note(child)
        self.stuck += await self._rows.wrongs()

    def _note(self, child):
        self._effects.update(re.findall(r"effect of (\S+)", child.log))
        self.faults.update(f"handler: {kind}" for kind in re.findall(r"overrun of the kind (\w+)", child.log))
        if child.process.returncode not in (0, -signal.SIGKILL) or "Traceback" in child.log:
            self.stuck.append(f"the gateway exited with {child.process.returncode}, or logged a traceback")
        with (self._folder / "gateway.log").open("a") as log:
            log.write(f"{child.log}--- exit {child.process.returncode}\n")

    def _verdict(self):
        results, wrongs = {}, list(self.stuck)
        self.faults += self._author.faults
        for platform in self.platforms:
            counts, details = judge(platform)
            for tag in filter(calls_a_tool, (tag for tags in platform.written.values() for tag in tags)):
                runs = self._effects[tag]
                counts[("tool calls cut short", "tool calls run once", "tool calls run twice")[min(runs, 2)]] += 1
                details += [f"the tool ran {runs} times for {tag}"] * (runs > 1)
            results[platform.name] = counts
            wrongs += details
            self.faults.update({f"{platform.name} {name}": count for name, count in platform.faults.items()})
        return results, wrongs


def limit_files(child, size):
    """A write past this size fails, as it does on a full disk."""
    resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def _signal(child, number):
    with suppress(ProcessLookupError):
        child.process.send_signal(number)


async def _first(death, work):
    task = asyncio.ensure_future(work)
    await asyncio.wait([death, task], return_when=asyncio.FIRST_COMPLETED)
    if task.done():
        task.result()
    task.cancel()


async def _lock_postgres(url):
    import asyncpg

    with suppress(asyncpg.DeadlockDetectedError):
        db = await asyncpg.connect(url)
        try:
            await db.execute("BEGIN; LOCK TABLE inbox; SELECT pg_sleep(1.2); COMMIT")
        finally:
            await db.close()

"""Several nodes on one PostgreSQL: `python tests/benchmarks/nodes.py`. It prints the figures of docs/cluster.md.

It needs Linux, for the processes' CPU time.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from chatspan.testing.telegram import FakeTelegram
from support.gateway import Child, write_config
from support.nodes import OPEN, nodes
from support.postgres import Postgres, sql

AGENT = """
import time

async def agent(turn):
    until = time.process_time() + {cpu_seconds}
    while time.process_time() < until:
        pass
    return turn.prompt
"""
CHATS = 500
PROGRESS = "SELECT pg_current_wal_lsn() - '0/0', (SELECT sum(commits) FROM nodes)"


def cpu_seconds(pid):
    """Of a process and its children."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children(pid)))


def children(pid):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                yield int(stat.parent.name)
        except OSError:
            continue


@asynccontextmanager
async def echoing(url, count, cpu_seconds=0):
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fake = await stack.enter_async_context(FakeTelegram())
        (folder / "bot.py").write_text(AGENT.format(cpu_seconds=cpu_seconds))
        channels = {"telegram": fake.channel_settings() | OPEN}
        agents = {"default": {"entry": "bot.py:agent", "queue": "followup"}}
        write_config(folder, store=url, channels=channels, agents=agents)
        started = [await stack.enter_async_context(Child(folder)) for _ in range(count)]
        for child in started:
            await child.logged("This is node")
        yield fake, started


async def answer(fake, messages, at_once):
    """Seconds until all are answered. A wave of `at_once` starts when the last has been answered."""
    began = time.monotonic()
    for start in range(0, messages, at_once):
        counts = {}
        for number in range(start, min(messages, start + at_once)):
            user = 100 + number % CHATS
            counts[user] = counts.get(user, len(fake.chat(user).shown)) + 1
            await fake.say(f"message {number}", user=user)
        for user, count in counts.items():
            await fake.until(lambda user=user, count=count: len(fake.chat(user).shown) >= count, 300)
    return time.monotonic() - began


async def cost(server):
    for count, messages, at_once in ((2, 20_000, 2000), (2, 5000, 50), (2, 1000, 1)):
        url = await server.new_store()
        async with echoing(url, count) as (fake, started):

            async def used():
                ((wal, commits),) = await sql(url, PROGRESS)  # noqa: B023
                of_nodes = sum(cpu_seconds(child.process.pid) for child in started)
                return cpu_seconds(server.pid) * 1000, of_nodes * 1000, float(commits), float(wal) / 1000

            await answer(fake, 2 * CHATS, CHATS)
            before = await used()
            seconds = await answer(fake, messages, at_once)
            database, of_nodes, commits, wal = ((b - a) / messages for a, b in zip(before, await used(), strict=True))
        print(
            f"{count} nodes, {at_once} at once: {messages / seconds:,.0f} messages/s. Each costs {database:.2f} ms of "
            f"PostgreSQL's CPU, {of_nodes:.2f} ms of the nodes', {commits:.2f} commits and {wal:.1f} kB of WAL, "
            f"so one core of PostgreSQL carries {1000 / database:,.0f} a second."
        )


async def gain(server):
    rates, shares = {1: [], 2: []}, []
    for count in (1, 2) * 3:
        async with echoing(await server.new_store(), count, cpu_seconds=0.025) as (fake, started):
            await answer(fake, 10, 10)
            before = [cpu_seconds(child.process.pid) for child in started]
            rates[count].append(300 / await answer(fake, 300, 300))
            used = [cpu_seconds(child.process.pid) - at for child, at in zip(started, before, strict=True)]
            shares += [max(used) / sum(used)] * (count - 1)
    one, two = map(median, rates.values())
    print(f"Turns of 25 ms of CPU: one node {one:.1f} a second, two nodes {two:.1f}: {two / one:.2f} times.")
    print(f"The busier of two nodes did at most {max(shares):.0%} of the work.")


async def takeover(server):
    with tempfile.TemporaryDirectory() as folder:
        async with nodes(Path(folder), await server.new_store(), 3) as cluster:
            async with cluster.under_load():
                killed, frozen = await cluster.kill_one_and_freeze_another()
            messages, doubles = sum(map(len, cluster.said.values())), dict(cluster.doubles())
    print(
        f"Answering again {killed:.1f} s after a kill and {frozen:.1f} s after a freeze. "
        f"All {messages:,} messages answered in order; doubles: {doubles}."
    )


async def main():
    parts = {part.__name__: part for part in (cost, gain, takeover)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only, server = parser.parse_args().only, Postgres()
    for name in [only] if only else parts:
        print(f"{name} (load average {os.getloadavg()[0]:.1f})")
        await parts[name](server)


if __name__ == "__main__":
    asyncio.run(main())

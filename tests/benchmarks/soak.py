"""Does `chatspan run` grow or slow down with use? It reads the child's memory and CPU time from Linux's /proc.

From the `tests` folder: python -m benchmarks.soak [--platform discord] [--messages N] [--chats N] [--strangers N]
"""

import argparse
import asyncio
import os
import re
import tempfile
import time
from pathlib import Path

from chatspan.testing.discord import FakeDiscord
from chatspan.testing.model import FakeModel
from chatspan.testing.telegram import FakeTelegram
from support.gateway import Child, model_tables, write_config

WAVE = 250
"""Messages that are written at once, each in another chat."""
OWNER = 1
MAX_MB = 150


class Probe:
    """A gateway on a fake platform, and what it has used."""

    def __init__(self, folder, fake, child):
        self._folder, self._fake, self._proc = folder, fake, Path(f"/proc/{child.process.pid}")
        self._cpu, self._fakes_cpu = self._cpu_seconds(), time.process_time()

    async def exchange(self, users, text):
        for user in users:
            await self._fake.say(text, user=user)
        for user in users:
            await self._fake.until(self._fake.chat(user).shown.__len__, 120)
        for user in users:  # the fake must not slow down either
            self._fake.chat(user).shown.clear()
        self._fake.requests.clear()

    def report(self, done, since_last):
        before, self._cpu = self._cpu, self._cpu_seconds()
        ms, mb = (self._cpu - before) * 1000 / since_last, self.memory("VmRSS")
        disk = sum(path.stat().st_size for path in self._folder.glob("chatspan.db*")) / 1e6
        before, self._fakes_cpu = self._fakes_cpu, time.process_time()
        # Their work is constant, so it shows how the machine's speed drifts.
        fakes_ms = (self._fakes_cpu - before) * 1000 / since_last
        print(f"{done:>10,} {mb:>10.1f} {ms:>12.3f} {fakes_ms:>10.3f} {disk:>10.2f}", flush=True)
        return mb, ms / fakes_ms, disk

    def memory(self, field):
        return int(re.search(rf"{field}:\s+(\d+)", (self._proc / "status").read_text())[1]) * 1024 / 1e6

    def _cpu_seconds(self):
        fields = (self._proc / "stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def measure(title, platform, count, wave, **settings):
    """Call `wave` until `count` messages are done. Give each tenth's memory, relative CPU and disk, and the peak."""
    fake = FakeTelegram() if platform == "telegram" else FakeDiscord()
    with tempfile.TemporaryDirectory() as name:
        async with fake, FakeModel(lambda request: "An answer of some length. " * 8, record=False) as model:
            channel = fake.channel_settings() | {"owners": [OWNER], "rate_limit": False, **settings}
            write_config(folder := Path(name), channels={platform: channel}, **model_tables(model))
            async with Child(folder) as child:
                await child.logged(": connected.")
                probe, tenths, step = Probe(folder, fake, child), [], count // 10
                print(f"\n{title}\n  messages  memory MB  CPU ms each     fakes'   store MB")
                for tenth in range(10):
                    for first in range(tenth * step, (tenth + 1) * step, WAVE):
                        await wave(fake, probe, range(first, min(first + WAVE, (tenth + 1) * step)))
                    tenths.append(probe.report((tenth + 1) * step, step))
                print(f"peak memory: {(peak := probe.memory('VmHWM')):.1f} MB")
                return tenths, peak


async def main(platform, messages, chats, strangers):
    async def talk(fake, probe, numbers):
        text = "/new" if numbers[0] // WAVE % 47 == 46 else "A question of some length. " * 3
        await probe.exchange([1000 + number % chats for number in numbers], text)

    async def flood(fake, probe, numbers):
        for number in numbers:
            await fake.say("Buy this! " * 100, user=(user := 1000 + number % 100_000))
            fake.chat(user).history.clear()
        await asyncio.sleep(0.01)
        if numbers.stop % (strangers // 10) == 0:
            await probe.exchange([OWNER], "Are you there?")  # it comes behind them

    failures = []
    if messages:
        tenths, peak = await measure(f"{chats:,} chats", platform, messages, talk, dm_policy="open")
        memory, cpu, _ = zip(*tenths, strict=True)
        failures += ["memory is past its limit"] * (peak > MAX_MB)
        failures += ["memory grows after warm-up"] * (memory[-1] > memory[4] * 1.05)
        failures += ["the last tenth is slower than the first"] * (cpu[-1] > cpu[0] * 1.25)
    if strangers:
        tenths, _ = await measure("A flood from 100,000 strangers", platform, strangers, flood)
        memory, _, disk = zip(*tenths, strict=True)
        failures += ["a flood grows memory"] * (memory[-1] > memory[4] * 1.05)
        failures += ["a flood grows the store"] * (disk[-1] > 6)  # SQLite's log fills up to about 4 MB
    return "; ".join(failures) or None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--platform", choices=("telegram", "discord"), default="telegram")
    parser.add_argument("--messages", type=int, default=200_000)
    parser.add_argument("--chats", type=int, default=50_000, help=f"{WAVE} or more")
    parser.add_argument("--strangers", type=int, default=2_000_000, help="their messages")
    raise SystemExit(asyncio.run(main(**vars(parser.parse_args()))))

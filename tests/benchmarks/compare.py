"""chatspan beside its peers: `python tests/benchmarks/compare.py`. It prints the table of docs/speed.md."""

import argparse
import asyncio
import subprocess
import sys
import time
from collections import defaultdict
from statistics import median

from bots import Chatspan, Peer, run, started

NO_OP_PLUGIN = """
from chatspan.sdk import Plugin

plugin = Plugin("idle")
for hook in ("inbound_claim message_received before_dispatch reply_payload_sending message_sending "
             "reply_dispatch message_sent").split():
    @plugin.on(hook)
    async def nothing(event, ctx):
        return None
"""
OURS = Chatspan()
HOOKED = Chatspan(
    "chatspan, seven no-op hooks", tables={"plugins": {"idle": {"path": "idle.py"}}}, files={"idle.py": NO_OP_PLUGIN}
)
AIOGRAM = Peer("aiogram", "aiogram_bot", ("aiogram==3.31.0", "uvloop"))
CHAT_SDK = Peer("chat-sdk", "chatsdk_bot", ("chat-sdk[telegram]==0.4.41", "uvloop"))
PTB = Peer("python-telegram-bot", "ptb_bot", ("python-telegram-bot==22.8",), messages=500)
DISCORD_PY = Peer("discord.py", "discordpy_bot", ("discord.py==2.7.1", "uvloop"))
NANOBOT = Peer(
    "nanobot", "nanobot_bot", ("nanobot-ai==0.5.0", "python-telegram-bot==22.8", "discord.py==2.7.1"), messages=200
)
FLOOR = Peer("aiohttp alone", "floor_bot", ("aiohttp", "msgspec", "uvloop"))
BOTS = {"telegram": [OURS, AIOGRAM, CHAT_SDK, PTB, NANOBOT, FLOOR], "discord": [OURS, DISCORD_PY, NANOBOT]}
COMMANDS = {
    "baseline": ["-c", "import click; from pydantic import BaseModel"],
    "help": ["-m", "chatspan", "--help"],
    "sdk": ["-c", "import chatspan.sdk"],
}


async def measure(bot, platform, note):
    messages = getattr(bot, "messages", None) or 2000
    async with started(bot, platform) as running:
        note("start", running.first_reply_seconds)
        await asyncio.sleep(0.5)
        note("memory", running.memory_mb())
        burst = await running.burst(messages, min(messages, 500))
        note("rate", burst.rate)
        note("cpu", burst.cpu_ms)
        note("fakes", burst.fakes_cpu_seconds / burst.seconds)
        if bot in (OURS, AIOGRAM) and platform == "telegram":
            note("latency", median(await running.latencies(50)) * 1000)


async def cost_of_hooks(bots):
    """The difference is smaller than the machine's drift, so it is taken between neighbouring runs."""
    cpu = {}
    for bot in bots:
        async with started(bot) as running:
            cpu[bot.name] = (await running.burst(2000, 500)).cpu_ms
    return cpu[HOOKED.name] / cpu[OURS.name]


async def one_second_turns(chats):
    async with started(OURS) as running:
        running.model.delay = 1
        return (await running.burst(chats, chats)).seconds


def report(samples, chart):
    def of(bot, figure, platform="telegram"):
        values = samples.get((platform, getattr(bot, "name", bot), figure))
        return median(values) if values else float("nan")

    print("\n| Platform | Bot | Messages/s | Range | CPU ms each | Fakes busy | First reply, s | Idle MB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    measured = [
        (platform, bot) for platform, bots in BOTS.items() for bot in bots if (platform, bot.name, "rate") in samples
    ]
    for platform, bot in measured:
        rate, cpu, fakes, start, memory = (
            of(bot, each, platform) for each in ("rate", "cpu", "fakes", "start", "memory")
        )
        rates = samples[platform, bot.name, "rate"]
        print(
            f"| {platform.title()} | {bot.name} | {rate:,.0f} | {min(rates):,.0f}–{max(rates):,.0f} | {cpu:.2f} "
            f"| {fakes:.0%} | {start:.2f} | {memory:.0f} |"
        )

    def against(peer, figure, platform="telegram"):
        return of(OURS, figure, platform) / of(peer, figure, platform)

    targets = [
        ("Telegram rate, times aiogram's", against(AIOGRAM, "rate"), ">=", 2),
        ("Telegram rate, times chat-sdk's", against(CHAT_SDK, "rate"), ">=", 2),
        ("Telegram rate, times nanobot's", against(NANOBOT, "rate"), ">=", 50),
        ("Discord rate, times discord.py's", against(DISCORD_PY, "rate", "discord"), ">=", 1),
        ("Discord rate, times nanobot's", against(NANOBOT, "rate", "discord"), ">=", 30),
        ("CPU with seven no-op hooks, times that without", of(HOOKED, "ratio"), "<=", 1.1),
        ("500 one-second turns, seconds", of(OURS, "slow500"), "<=", 1.5),
        ("5,000 one-second turns, seconds", of(OURS, "slow5000"), "<=", 6),
        (f"One at a time ({of(OURS, 'latency'):.1f} ms), times aiogram's", against(AIOGRAM, "latency"), "<=", 2),
        ("First reply, times python-telegram-bot's", against(PTB, "start"), "<=", 3),
        ("Idle memory, times python-telegram-bot's", against(PTB, "memory"), "<=", 2),
        (
            "`chatspan --help`, times importing click and `BaseModel`",
            of("help", "time") / of("baseline", "time"),
            "<=",
            1.5,
        ),
        ("`import chatspan.sdk`, times the same", of("sdk", "time") / of("baseline", "time"), "<=", 1.5),
    ]
    print("\n| What | Measured | Target | Met |\n|---|--:|--:|---|")
    for what, value, sign, target in targets:
        if value == value:
            met = value >= target if sign == ">=" else value <= target
            bound = "at least" if sign == ">=" else "at most"
            print(f"| {what} | {value:.2f} | {bound} {target} | {'yes' if met else 'no'} |")
    if chart:
        bars = [(f"{platform.title()}: {bot.name}", of(bot, "rate", platform)) for platform, bot in measured]
        with open(chart, "w") as file:
            file.write(bar_chart(bars))


def bar_chart(bars):
    scale, shapes = 400 / max(rate for _, rate in bars), []
    for row, (label, rate) in enumerate(bars):
        top, colour = 40 + row * 26, "#2563eb" if "chatspan" in label else "#94a3b8"
        shapes += [
            f'<text x="222" y="{top + 14}" text-anchor="end">{label}</text>',
            f'<rect x="230" y="{top}" width="{rate * scale:.0f}" height="19" fill="{colour}"/>',
            f'<text x="{236 + rate * scale:.0f}" y="{top + 14}">{rate:,.0f}</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{50 + len(bars) * 26}"',
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="230" y="24" font-weight="bold">Messages answered a second</text>',
            *shapes,
            "</svg>\n",
        ]
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--only", help="names of bots, separated by commas")
    parser.add_argument("--chart", help="write an SVG chart to this file")
    options = parser.parse_args()
    chosen = []
    for platform, bots in BOTS.items():
        for bot in bots:
            if options.only and bot.name not in options.only.split(","):
                continue
            if isinstance(bot, Chatspan) or bot.install():
                chosen.append((platform, bot))
            else:
                print(f"{bot.name} cannot be installed on this Python, and is left out.", file=sys.stderr)

    samples = defaultdict(list)
    for number in range(options.runs):  # in rounds, so that a slow spell of the machine falls on all alike
        for platform, bot in chosen:
            print(f"Round {number + 1}: {bot.name} on {platform}", file=sys.stderr)
            await measure(
                bot, platform, lambda figure, value, key=(platform, bot.name): samples[(*key, figure)].append(value)
            )
        for pair in [(OURS, HOOKED), (HOOKED, OURS)] * 2:
            samples["telegram", HOOKED.name, "ratio"].append(await cost_of_hooks(pair))
        for name, arguments in list(COMMANDS.items()) * 3:
            began = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
            samples["telegram", name, "time"].append(time.perf_counter() - began)
    for chats in (500, 5000):  # last, since thousands of closing sockets would slow whoever came next
        samples["telegram", OURS.name, f"slow{chats}"] = [await one_second_turns(chats) for _ in range(3)]
    report(dict(samples), options.chart)


if __name__ == "__main__":
    run(main())

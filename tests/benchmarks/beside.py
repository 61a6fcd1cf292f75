"""This checkout beside an earlier commit: `python tests/benchmarks/beside.py 270cd34`.

The machine's speed drifts by more than the differences that matter here, so each ratio is taken between two
neighbouring runs, in alternating order, and the median of those is printed.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from statistics import median

from bots import ENVIRONMENTS, HERE, run, started
from compare import HOOKED, OURS


def install(commit, name):
    """Both are installed the same way, so that neither has an advantage at the start."""
    folder = ENVIRONMENTS / f"chatspan-{name}-{sys.version_info.minor}"
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", source], check=True)
    return python


async def measure(python):
    figures = {}
    for platform in ("telegram", "discord"):
        async with started(replace(OURS, python=python), platform) as running:
            await asyncio.sleep(0.5)
            if platform == "telegram":
                figures["First reply, s"] = running.first_reply_seconds
                figures["Idle memory, MB"] = running.memory_mb()
            burst = await running.burst(2000, 500)
            figures[f"{platform.title()}, CPU ms a message"] = burst.cpu_ms
            figures[f"{platform.title()}, messages/s"] = burst.rate
            if platform == "telegram":
                figures["One at a time, ms"] = median(await running.latencies(30)) * 1000
    async with started(replace(HOOKED, python=python)) as running:
        figures["With seven no-op hooks, CPU ms a message"] = (await running.burst(2000, 500)).cpu_ms
    return figures


async def main(commit, rounds):
    pythons = {"then": install(commit, commit), "now": install("HEAD", "head")}
    samples = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        for name in sorted(pythons, reverse=bool(number % 2)):
            for figure, value in (await measure(pythons[name])).items():
                samples[figure][name].append(value)
    print(f"| What | {commit} | This version | Ratio |\n|---|--:|--:|--:|")
    for figure, values in samples.items():
        ratio = median(now / then for now, then in zip(values["now"], values["then"], strict=True))
        print(f"| {figure} | {median(values['then']):,.4g} | {median(values['now']):,.4g} | {ratio:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    run(main(arguments.commit, arguments.rounds))

"""What idle jobs cost a running gateway: `python tests/benchmarks/idle_jobs.py [JOBS [SECONDS]]`.

Two gateways idle side by side, each in its own process: one with no job and one with many, none of them due.
The default of 65 seconds takes in the scheduler's look at the store, which it makes once a minute.
"""

import asyncio
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from chatspan.core import Gateway
from chatspan.core.schedule.jobs import Jobs
from chatspan.core.store import store_at
from chatspan.sdk import Address, Job, Schedule
from chatspan.testing.harness import MemoryChannel


async def fill(folder, count):
    hour = (time.gmtime().tm_hour + 12) % 24
    async with store_at("chatspan.db", folder, serving=False) as store:
        jobs = Jobs(store, has_listeners=lambda: False)
        schedules = (Schedule(cron=f"{n % 60} {hour} * * *") for n in range(count))
        await asyncio.gather(
            *(jobs.add(Job(schedule=each, message="Hello", to=Address("test", "1"))) for each in schedules)
        )


async def silent(turn):
    return None


async def idle(folder, seconds):
    began = time.process_time()
    async with Gateway(silent, [MemoryChannel(owners=["1"])], store=folder / "chatspan.db") as gateway:
        await gateway.runtime.settled()
        ready = time.process_time()
        await asyncio.sleep(seconds)
        used = time.process_time() - ready
    return ready - began, used, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run(function, *arguments):
    return asyncio.run(function(*arguments))


def main(count=10_000, seconds=65):
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        folders = {jobs: Path(root, str(jobs)) for jobs in (0, count)}
        for jobs, folder in folders.items():
            pool.submit(run, fill, folder, jobs).result()
        results = {jobs: pool.submit(run, idle, folder, seconds) for jobs, folder in folders.items()}
        for jobs, result in results.items():
            start, used, memory = result.result()
            print(
                f"{jobs:>7,} jobs: {used * 1000:6.1f} ms of CPU in {seconds} idle seconds "
                f"({used / seconds:.3%}), {start * 1000:.0f} ms to start, {memory:.1f} MB at most"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

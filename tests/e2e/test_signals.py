"""SIGTERM ends the process, whatever a plugin is doing."""

import asyncio
import sys

from support.gateway import clean_environment

PROGRAM = """
import asyncio, os, re, sqlite3, sys, threading, time
from chatspan.core import Gateway
from chatspan.sdk import Plugin
from chatspan.testing.harness import MemoryChannel

plugin = Plugin("stuck")

async def in_python():
    time.sleep(600)

async def in_c():
    first, second = (sqlite3.connect("locked.db", timeout=600) for _ in range(2))
    first.execute("BEGIN EXCLUSIVE")
    second.execute("BEGIN EXCLUSIVE")

async def holding_the_interpreter():
    re.match("(a+)+$", "a" * 80 + "b")

async def in_a_thread():
    await asyncio.to_thread(time.sleep, 600)

async def after_a_task_has_exited():
    async def leave():
        sys.exit(3)
    await asyncio.wait([asyncio.create_task(leave())])

@plugin.service
async def work(ctx):
    if sys.argv[1] == "after_a_task_has_exited":
        await after_a_task_has_exited()
    if sys.argv[1] == "in_c":  # by then it is inside the call
        threading.Timer(0.2, os.write, [1, b"READY\\n"]).start()
    else:
        print("READY", flush=True)
    await globals()[sys.argv[1]]()

Gateway._longest_stop = lambda self: 2
Gateway(channels=[MemoryChannel(owners=["ann"])], plugins=[plugin], store=":memory:").run()
"""


async def terminated(folder, how):
    """The exit code and the log of a program that gets SIGTERM while its plugin does that."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PROGRAM, how, cwd=folder, env=clean_environment(), stdout=pipe, stderr=pipe
    )
    try:
        async with asyncio.timeout(30):
            assert await process.stdout.readline() == b"READY\n"
            process.terminate()
            _, log = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return process.returncode, log.decode()


async def test_sigterm_ends_a_process_whose_loop_is_blocked(tmp_path):
    ways = ("in_python", "in_c", "holding_the_interpreter")
    ends = await asyncio.gather(*(terminated(tmp_path, how) for how in ways))
    for how, (code, log) in zip(ways, ends, strict=True):
        assert code == 1
        assert how in log


async def test_sigterm_ends_a_program_whose_thread_hangs(tmp_path):
    code, log = await terminated(tmp_path, "in_a_thread")
    assert code == 0
    assert "without waiting for" in log


async def test_a_plugins_task_cannot_exit_the_process(tmp_path):
    code, log = await terminated(tmp_path, "after_a_task_has_exited")
    assert code == 0
    assert "The gateway goes on" in log

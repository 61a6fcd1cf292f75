"""The plugin in the gateway under test.

It has a tool that reports its effect and a handler that overruns. It kills on either side of a commit, and sets the
clock wrong.
"""

import asyncio
import os
import signal
import time
from contextlib import suppress

import anyio

from chatspan.core.store import Store
from chatspan.sdk import Plugin, hooks

plugin = Plugin("saboteur")
SIDE, TEXT, PASSES, ARMED = os.environ.get("CAMPAIGN_KILL", "||0|0").split("|")
passes_left, armed = int(PASSES), ARMED == "1"
JUMP_SECONDS = float(os.environ.get("CAMPAIGN_JUMP", "0"))
jump_ends = 0.0


def arm(*_):
    global armed
    armed = True


def jump(*_):
    global jump_ends
    jump_ends = time.monotonic() + 1


def wrong_time(real=time.time):
    return real() + (JUMP_SECONDS if time.monotonic() < jump_ends else 0)


def reach(side, what):
    global passes_left
    if armed and side == SIDE and TEXT in what():
        passes_left -= 1
        if passes_left < 0:
            os.kill(os.getpid(), signal.SIGKILL)


@plugin.tool
async def act(tag: str) -> str:
    """Do something that must not be done twice."""
    os.write(1, f"effect of {tag}\n".encode())
    reach("after", lambda: "the tool's effect")
    return "done"


async def fail():
    raise OSError


async def clean_up_slowly():
    try:
        await anyio.sleep_forever()
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.sleep(1)


@plugin.on(hooks.message_received, timeout_ms=50)
async def overrun(event, ctx):
    kind = event.content.rpartition("-")[2]
    if kind not in ("overrun", "taskgroup", "anyio"):
        return
    os.write(1, f"overrun of the kind {kind}\n".encode())
    if kind == "taskgroup":
        with suppress(ExceptionGroup):  # before Python 3.13 this leaves the task marked as cancelling
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())
    elif kind == "anyio":
        async with anyio.create_task_group() as group:
            group.start_soon(clean_up_slowly)
    await asyncio.Event().wait()


async def transact_with_retries(self, statements, *, writes, original=Store._transact_with_retries):
    def what():
        return repr([(" ".join(sql.split()), params) for sql, params in statements]) if writes else ""

    reach("before", what)
    outcomes = await original(self, statements, writes=writes)
    reach("after", what)
    return outcomes


Store._transact_with_retries = transact_with_retries
signal.signal(signal.SIGUSR1, arm)
time.time = wrong_time
signal.signal(signal.SIGUSR2, jump)
if os.environ.get("CAMPAIGN_JUMP_AT_START") == "1":
    jump()

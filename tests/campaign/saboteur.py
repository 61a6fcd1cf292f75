"""The plugin in the gateway under test: a tool that reports its effect, and a kill on either side of a commit."""

import os
import signal

from chatspan.core.store import Store
from chatspan.sdk import Plugin

plugin = Plugin("saboteur")
SIDE, TEXT, PASSES, ARMED = os.environ.get("CAMPAIGN_KILL", "||0|0").split("|")
passes_left, armed = int(PASSES), ARMED == "1"


def arm(*_):
    global armed
    armed = True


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


async def insist(self, statements, *, writes, original=Store._insist):
    def what():
        return repr([(" ".join(sql.split()), params) for sql, params in statements]) if writes else ""

    reach("before", what)
    outcomes = await original(self, statements, writes=writes)
    reach("after", what)
    return outcomes


Store._insist = insist
signal.signal(signal.SIGUSR1, arm)

"""On both event loops, since a gateway runs on uvloop and a command on asyncio's."""

import asyncio
import os
import signal
import time

import pytest
import uvloop

from chatspan.sdk.programs import ProgramFailed, run_program

pytestmark = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


def test_a_program_may_end_before_a_busy_gateway_has_written_its_input(run):
    async def while_busy():
        asyncio.get_running_loop().call_soon(time.sleep, 0.1)
        return await run_program(["echo", "done"], seconds=20, stdin=b"unread")

    assert run(while_busy()) == "done\n"


def test_a_program_has_ended_though_what_it_started_holds_its_output_open(run):
    pid = run(run_program(["sh", "-c", "sleep 30 & echo $!"], seconds=5))
    os.kill(int(pid), signal.SIGKILL)


def test_a_large_input_arrives_whole_and_a_hang_is_ended(run):
    assert int(run(run_program(["wc", "-c"], seconds=20, stdin=bytes(3_000_000)))) == 3_000_000
    with pytest.raises(ProgramFailed, match="did not finish"):
        run(run_program(["sleep", "30"], seconds=0.1, stdin=bytes(3_000_000)))

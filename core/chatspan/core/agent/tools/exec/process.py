"""Running one command so that nothing of it is left behind."""

import asyncio
import os
import shlex
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

DRAIN_SECONDS = 1

# The shell reads this from its input, which keeps values out of process lists. The input then stays open as
# a lifeline: when it closes, the group is killed. That also covers another machine, and a gateway that died.
_SCRIPT = """{{
exec 3<&0 </dev/null 2>&1
( (read -r _ <&3; kill -s KILL -- -$$) >/dev/null 2>&1 & )
{exports}
exec sh -c {command} 3<&-
}}
"""


@dataclass(frozen=True)
class Shell:
    """A program that ends up as a POSIX shell reading its standard input."""

    argv: tuple[str, ...]
    env: Mapping[str, str]
    cwd: Path | None


@dataclass(frozen=True)
class Outcome:
    output: str
    """Standard output and error as they came. Of too much, the beginning and the end."""
    exit_code: int | None
    """`None` after a timeout."""


class _Capture(asyncio.SubprocessProtocol):
    def __init__(self, limit: int) -> None:
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._size += len(data)
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:][-self._half :]
        del self._tail[: -self._half]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.drained.set()

    def process_exited(self) -> None:
        self.exited.set()

    def text(self) -> str:
        omitted = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{omitted:,} bytes left out]\n".encode() if omitted else b""
        return (self._head + gap + self._tail).decode(errors="replace")


async def run_command(
    shell: Shell, command: str, variables: Mapping[str, str], *, seconds: float, max_output_bytes: int
) -> Outcome:
    """The command's whole process group is killed when it ends, when time is up and on cancellation."""
    exports = "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    script = _SCRIPT.format(exports=exports, command=shlex.quote(command)).encode()
    transport, capture = await asyncio.get_running_loop().subprocess_exec(
        lambda: _Capture(max_output_bytes),
        *shell.argv,
        env=shell.env,
        cwd=shell.cwd,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    exit_code = None
    try:
        pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
        if not pipe.is_closing():  # ssh or bwrap may have failed already
            pipe.write(script)
        with suppress(TimeoutError):
            await asyncio.wait_for(capture.exited.wait(), seconds)
            exit_code = transport.get_returncode()
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(transport.get_pid(), signal.SIGKILL)
        try:
            with suppress(TimeoutError):  # a process that left the group may keep the pipe open
                async with asyncio.timeout(DRAIN_SECONDS):
                    await capture.exited.wait()
                    await capture.drained.wait()
        finally:
            transport.close()
    return Outcome(capture.text(), exit_code)

"""Running a program without a shell: for the install policy, the installer and the operator's scripts."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import cast

from .importing import beside

MAX_OUTPUT_BYTES = 256 * 1024
DRAIN_SECONDS = 1
"""A process that the program left running may hold its output open for ever."""


class ProgramFailed(Exception):
    """It did not start, did not end in time, or ended with an error. The message has the end of what it said."""


class _Listener(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output, self.errors = bytearray(), bytearray()
        self.exited, self.drained = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        kept = self.output if fd == 1 else self.errors
        kept += data
        del kept[:-MAX_OUTPUT_BYTES]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


def locate(command: Sequence[str], base_dir: Path) -> list[str]:
    """A program's path is relative to the settings file. A bare name that is not there is left to `PATH`."""
    program, *arguments = command
    path = beside(base_dir, program)
    return [str(path) if "/" in program or os.path.isfile(path) else program, *arguments]


async def run_program(
    command: Sequence[str | Path],
    *,
    seconds: float,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str:
    """The end of its standard output. At a timeout or a cancellation, its whole process group is killed."""
    try:
        process, heard = await asyncio.get_running_loop().subprocess_exec(
            _Listener, *map(str, command), env=env, cwd=cwd, start_new_session=True
        )
    except (OSError, ValueError) as error:
        raise ProgramFailed(f"cannot be started: {getattr(error, 'strerror', error)}") from None
    with closing(process):
        try:
            pipe = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
            if not pipe.is_closing():  # it may have ended already
                pipe.write(stdin)
                pipe.close()
            async with asyncio.timeout(seconds):
                await heard.exited.wait()
        except TimeoutError:
            raise ProgramFailed(f"did not finish within {seconds:g} s") from None
        finally:
            if not heard.exited.is_set():
                _kill(process)
            with suppress(TimeoutError):
                async with asyncio.timeout(DRAIN_SECONDS):
                    await heard.drained.wait()
    if code := process.get_returncode():
        lines = (heard.errors or heard.output).decode(errors="replace").strip().splitlines()
        said = "\n".join(lines[-12:])[-2000:]
        raise ProgramFailed(f"ended with code {code}" + (f":\n{said}" if said else ""))
    return heard.output.decode(errors="replace")


def _kill(process: asyncio.SubprocessTransport) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.get_pid(), signal.SIGKILL)

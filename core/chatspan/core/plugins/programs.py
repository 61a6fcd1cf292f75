"""Running a program without a shell: for the install policy, the installer and the operator's scripts."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

MAX_OUTPUT_BYTES = 256 * 1024


class ProgramFailed(Exception):
    """It did not start, did not end in time, or ended with an error. The message has the end of what it said."""


def locate(command: Sequence[str], base_dir: Path) -> list[str]:
    """A program's path is relative to the settings file. A bare name that is not there is left to `PATH`."""
    beside = base_dir / Path(command[0]).expanduser()
    return [str(beside) if "/" in command[0] or beside.is_file() else command[0], *command[1:]]


async def run_program(
    command: Sequence[str | Path],
    *,
    seconds: float,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str:
    """The end of its standard output. At a timeout or a cancellation, its whole process group is killed."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=cwd, start_new_session=True
        )
    except (OSError, ValueError) as error:
        raise ProgramFailed(f"cannot be started: {getattr(error, 'strerror', error)}") from None
    assert process.stdin and process.stdout and process.stderr
    try:
        async with asyncio.timeout(seconds):
            process.stdin.write(stdin)
            process.stdin.close()
            output, errors = await asyncio.gather(_tail(process.stdout), _tail(process.stderr))
            code = await process.wait()
    except (TimeoutError, asyncio.CancelledError) as error:
        with suppress(ProcessLookupError, PermissionError):
            process.kill() if sys.platform == "win32" else os.killpg(process.pid, signal.SIGKILL)
        with suppress(TimeoutError):  # a process that left the group may keep the pipes open
            async with asyncio.timeout(1):
                await asyncio.gather(_tail(process.stdout), _tail(process.stderr), process.wait())
        if isinstance(error, TimeoutError):
            raise ProgramFailed(f"did not finish within {seconds:g} s") from None
        raise
    if code:
        said = "\n".join((errors or output).strip().splitlines()[-12:])[-2000:]
        raise ProgramFailed(f"ended with code {code}" + (f":\n{said}" if said else ""))
    return output


async def _tail(stream: asyncio.StreamReader) -> str:
    kept = b""
    while chunk := await stream.read(MAX_OUTPUT_BYTES):
        kept = (kept + chunk)[-MAX_OUTPUT_BYTES:]
    return kept.decode(errors="replace")

"""Running other programs, with a deadline and capped output, so that nothing of them is left behind."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, Process

__all__ = ["ProgramFailed", "ProgramResult", "locate", "minimal_environment", "run_process", "run_program"]

_MAX_OUTPUT_BYTES = 256 * 1024
_DRAIN_SECONDS = 1
"""How long output is still read after the end. A process that the program left may hold the pipe open for ever."""
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR")
_PIPE_FAILURES = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class ProgramFailed(Exception):
    """It did not start, did not end in time, or ended with an error. The message has the end of what it said."""


@dataclass(frozen=True)
class ProgramResult:
    output: str
    """Its standard output. Of too much, the beginning and the end are kept."""
    exit_code: int | None
    """`None` if it was killed at the deadline."""
    errors: str = ""
    """Its standard error, unless that was merged into `output`."""


def minimal_environment(*more: str) -> dict[str, str]:
    """A few of this process's variables, none of them a secret, and those that are named."""
    return {name: os.environ[name] for name in (*_INHERITED, *more) if name in os.environ}


def locate(command: Sequence[str], base_dir: Path) -> list[str]:
    """Resolve a command from the settings. A bare name that is not a file in `base_dir` is left to `PATH`."""
    program, *arguments = command
    path = base_dir / os.path.expanduser(program)
    if "/" in program or os.path.isfile(path):
        program = str(path)
    return [program, *arguments]


async def run_process(
    command: Sequence[str | Path],
    *,
    seconds: float,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    max_output_bytes: int = _MAX_OUTPUT_BYTES,
    merge_errors: bool = False,
    lifeline: bool = False,
) -> ProgramResult:
    """Run a program without a shell. Raises `OSError` if it cannot be started.

    Its whole process group is killed at the deadline, and when the caller is cancelled.

    With `lifeline`, the group is also killed when the program ends, and its input is held open after `stdin`.
    The input then closes only when this call is over or this process has died, so a program that watches it can
    end itself where no signal from here would reach it.
    """
    output = _CappedOutput(max_output_bytes)
    errors = _CappedOutput(max_output_bytes)
    exit_code = None
    process = await anyio.open_process(
        [str(word) for word in command],
        env=env,
        cwd=cwd,
        stderr=subprocess.STDOUT if merge_errors else subprocess.PIPE,
        start_new_session=True,  # this also gives it a process group of its own
    )
    try:
        async with anyio.create_task_group() as pipes:
            assert process.stdin
            pipes.start_soon(_write, process.stdin, stdin, lifeline)
            pipes.start_soon(output.read, process.stdout)
            pipes.start_soon(errors.read, process.stderr)
            with anyio.move_on_after(seconds):
                exit_code = await process.wait()
            if lifeline or exit_code is None:
                _kill_group(process)
            pipes.cancel_scope.deadline = anyio.current_time() + _DRAIN_SECONDS
    except BaseException:
        _kill_group(process)
        raise
    finally:
        with anyio.move_on_after(_DRAIN_SECONDS, shield=True):
            await process.aclose()
    return ProgramResult(output.text(), exit_code, errors.text())


async def run_program(
    command: Sequence[str | Path],
    *,
    seconds: float,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str:
    """`run_process` for a program that is expected to succeed: return its output, or raise `ProgramFailed`."""
    try:
        result = await run_process(command, seconds=seconds, stdin=stdin, env=env, cwd=cwd)
    except (OSError, ValueError) as error:
        raise ProgramFailed(f"cannot be started: {getattr(error, 'strerror', error)}") from None
    if result.exit_code is None:
        raise ProgramFailed(f"did not finish within {seconds:g} s")
    if result.exit_code:
        lines = (result.errors or result.output).strip().splitlines()
        last_words = "\n".join(lines[-12:])[-2000:]
        raise ProgramFailed(f"ended with code {result.exit_code}" + (f":\n{last_words}" if last_words else ""))
    return result.output


class _CappedOutput:
    """Keeps the first and the last half of `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._half = max(1, limit // 2)
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0

    async def read(self, pipe: ByteReceiveStream | None) -> None:
        if pipe is None:
            return
        with suppress(*_PIPE_FAILURES):
            async for data in pipe:
                self._size += len(data)
                room = self._half - len(self._head)
                self._head += data[:room]
                self._tail += data[room:]
                del self._tail[: -self._half]

    def text(self) -> str:
        omitted = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{omitted:,} bytes left out]\n".encode() if omitted else b""
        return (self._head + gap + self._tail).decode(errors="replace")


async def _write(pipe: ByteSendStream, data: bytes, keep_open: bool) -> None:
    with suppress(*_PIPE_FAILURES):  # the program may end without reading its input
        if data:
            await pipe.send(data)
        if not keep_open:
            await pipe.aclose()


def _kill_group(process: Process) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)

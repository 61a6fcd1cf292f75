"""Running one command so that nothing of it is left behind."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from chatspan.sdk.programs import ProgramResult, run_process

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


async def run_command(
    shell: Shell, command: str, variables: Mapping[str, str], *, seconds: float, max_output_bytes: int
) -> ProgramResult:
    """The command's whole process group is killed when it ends, when time is up and on cancellation."""
    exports = "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    script = _SCRIPT.format(exports=exports, command=shlex.quote(command)).encode()
    return await run_process(
        shell.argv,
        seconds=seconds,
        stdin=script,
        env=shell.env,
        cwd=shell.cwd,
        max_output_bytes=max_output_bytes,
        merge_errors=True,
        lifeline=True,
    )

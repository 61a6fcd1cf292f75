import asyncio
import socket
import sys
from pathlib import Path

import pytest

from chatspan.contrib.exec.hosts import shell_for
from chatspan.contrib.exec.settings import ExecSettings
from chatspan.contrib.exec.shell import run_command
from chatspan.sdk._exec_env import merge_contributions
from chatspan.sdk.programs import ProgramResult


@pytest.fixture
def run(workspace):
    def run(host, command, variables=None, *, seconds=60, private=()):
        shell = shell_for(ExecSettings(**host), workspace, private)
        return run_command(shell, command, variables or {}, seconds=seconds, max_output_bytes=2000)

    return run


async def test_output_exit_code_and_variables(run, host, monkeypatch):
    monkeypatch.setenv("BOT_TOKEN", "secret")
    value = 'it\'s $(echo not) `run`\n"ü" \\'
    outcome = await run(host, 'cat; printf %s "$GIVEN$BOT_TOKEN"; echo " oops" >&2; exit 3', {"GIVEN": value})
    assert outcome == ProgramResult(f"{value} oops\n", 3)


async def test_long_output_keeps_its_beginning_and_end(run):
    output = (await run({}, "echo first; head -c 5000000 /dev/zero; echo last")).output
    assert output.startswith("first") and output.endswith("last\n") and "[4,998,011 bytes left out]" in output


@pytest.mark.parametrize("ending", ["exit", "cancel"])
async def test_nothing_outlives_a_command(run, host, witness, ending):
    task = asyncio.create_task(run(host, witness.command + ("" if ending == "exit" else "; sleep 60")))
    await witness.born()
    if ending == "exit":
        assert await task == ProgramResult("started\n", 0)
    else:
        task.cancel()
        await asyncio.wait([task])
    await witness.died()


async def test_a_timeout_kills_the_group_and_keeps_the_output(run, witness):
    outcome, _ = await asyncio.gather(run({}, f"{witness.command}; sleep 60", seconds=1), witness.born())
    assert outcome == ProgramResult("started\n", None)
    await witness.died()


async def test_nothing_outlives_a_killed_gateway(witness):
    program = (
        "import asyncio, os, sys; from chatspan.contrib.exec.shell import Shell, run_command;"
        "shell = Shell(('sh', '-s'), os.environ, None);"
        "asyncio.run(run_command(shell, sys.argv[1], {}, seconds=60, max_output_bytes=100))"
    )
    gateway = await asyncio.create_subprocess_exec(sys.executable, "-c", program, f"{witness.command}; sleep 60")
    await witness.born()
    gateway.kill()
    await gateway.wait()
    await witness.died()


async def test_the_sandbox_sees_the_workspace_and_little_else(run, sandbox, workspace, tmp_path):
    (tmp_path / ".env").write_text("TOKEN=secret")
    checks = f"""
        echo made >made
        for path in {tmp_path}/.env {Path.home()}/.[a-z]* /etc/shadow /usr/share/doc/*; do
            test -e "$path" && echo "sees $path"
        done
        for folder in / /usr/bin /etc; do test -w $folder && echo "may write $folder"; done
        echo scratch >{tmp_path}/escaped
        grep CapEff /proc/self/status
    """
    outcome = await run(sandbox, checks, private=[Path("/usr/share/doc")])
    assert outcome.output.split() == ["CapEff:", "0" * 16]
    assert (workspace / "made").read_text() == "made\n"
    assert not (tmp_path / "escaped").exists()


async def test_the_sandbox_has_no_network(run, sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dial = f"bash -c 'echo >/dev/tcp/127.0.0.1/{listener.getsockname()[1]}'"
        assert (await run({}, dial)).exit_code == 0
        assert "refused" in (await run(sandbox, dial)).output


def test_unsafe_and_malformed_variables_are_dropped():
    unsafe = (
        "PATH Path HOME LD_PRELOAD dyld_x NODE_OPTIONS PYTHONPATH BASH_ENV BASH_FUNC_x ENV IFS SHELL GIT_CONFIG_COUNT "
        "PERL5OPT RUBYOPT JAVA_TOOL_OPTIONS https_proxy NO_PROXY SSL_CERT_FILE CURL_CA_BUNDLE GIT_SSL_NO_VERIFY "
        "NODE_TLS_REJECT_UNAUTHORIZED 1ST A-B A;B Ü"
    )
    first = {**dict.fromkeys([*unsafe.split(), "", "A\n", 7], "x"), "USER_ID": "1", "ENVIRONMENT": "test"}
    merged = merge_contributions([first, {"USER_ID": "2", "NUL": "\0", "NUMBER": 5}])
    assert merged == {"USER_ID": "2", "ENVIRONMENT": "test"}

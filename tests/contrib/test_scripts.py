import json
import os
import sys

import pytest

from chatspan.core import Gateway
from chatspan.sdk import SettingsError, hooks
from chatspan.testing.harness import Harness


def scripts(*run):
    return {"plugins": {"scripts": {"config": {"run": list(run)}}}}


async def test_a_script_reads_the_event_and_gets_no_shell_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOME_API_KEY", "very-secret")
    program = tmp_path / "note.py"
    program.write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "json.dump([json.load(sys.stdin), sys.argv[1:], dict(os.environ)], open('out', 'w'))"
    )
    program.chmod(0o755)
    script = {"on": "session_end", "command": ["./note.py", "$(touch x); *"], "env": {"GIVEN": "yes"}}
    async with Harness(config=scripts(script)) as bot:
        await bot.say("hi")
        await bot.say("/new")
        request, arguments, env = json.loads((tmp_path / "out").read_text())
    assert (request["hook"], request["event"]["reason"]) == ("session_end", "new")
    assert request["context"]["session_key"] == "test:user"
    assert arguments == ["$(touch x); *"]
    assert env["GIVEN"] == "yes" and "SOME_API_KEY" not in env


async def test_every_observe_hook_of_a_turn_can_be_written_as_json(tmp_path):
    observed = {name for name, hook in hooks.CATALOG.items() if hook.kind == "observe"}
    run = [{"on": name, "command": ["tee", str(tmp_path / name)]} for name in observed]
    async with Harness(config=scripts(*run)) as bot:
        await bot.say("hi")
        await bot.say("/reset")
    fired = {each.name for each in bot.hooks} & observed
    assert len(fired) >= 10
    assert {json.loads(file.read_text())["hook"] for file in tmp_path.iterdir()} == fired


async def test_a_script_that_hangs_or_fails_is_logged_and_holds_nothing_up(tmp_path, caplog):
    hang = {"command": ["sh", "-c", f"echo $$ > {tmp_path}/pid; exec sleep 60"], "timeout_seconds": 0.5}
    fail = {"command": ["sh", "-c", "echo broken >&2; exit 3"]}
    async with Harness(config=scripts(*({"on": "message_received", **each} for each in (hang, fail)))) as bot:
        assert len(await bot.say("x" * 200_000)) > 0  # more than a pipe holds, and neither reads it
    assert "did not finish within 0.5 s" in caplog.text and "ended with code 3:\nbroken" in caplog.text
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_only_hooks_with_a_script_get_a_handler():
    gateway = Gateway(config=scripts({"on": "gateway_start", "command": ["true"]}))
    assert list(gateway.setup.registry.handlers) == [hooks.gateway_start]


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ({"on": "message_sending", "command": ["true"]}, "can only observe"),
        ({"on": "sesion_end", "command": ["true"]}, 'Did you mean "session_end"'),
        ({"on": "session_end", "command": ["echo hello"]}, "missing or not executable"),
        ({"on": "session_end", "command": ["~no-such-user/notify"]}, "missing or not executable"),
        ({"on": "session_end", "command": ["echo " + "long " * 100]}, "missing or not executable"),
        ({"on": "session_end", "command": "true"}, "should be a list"),
    ],
)
def test_a_wrong_script_stops_the_start(script, problem):
    with pytest.raises(SettingsError, match=problem):
        Gateway(config=scripts(script))

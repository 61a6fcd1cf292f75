import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import types

import support
from chatspan.contrib.mcp import source as mcp
from chatspan.contrib.mcp.settings import McpSettings
from chatspan.contrib.mcp.source import McpServers
from chatspan.contrib.mcp.tool import offer
from chatspan.core import Gateway
from chatspan.sdk import Context, SettingsError
from chatspan.sdk.tools import ToolError
from support.tools import source_context

SERVER = (sys.executable, str(Path(support.__file__).with_name("mcp_server.py")))


@pytest.fixture
async def start(tmp_path, monkeypatch):
    monkeypatch.setattr(mcp, "START_SECONDS", 60)
    started = []

    async def start(**settings):
        tables = {name: McpSettings(**keys) for name, keys in settings.items()}
        started.append(McpServers(source_context("mcp", tmp_path, tables)))
        await started[-1].open()
        return started[-1]

    yield start
    for servers in started:
        await servers.close()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def call(servers, pattern, **params):
    [tool] = [tool for tool in servers.tools("default") if re.fullmatch(pattern, tool.spec.name)]
    return await tool.run(tool.check(params), Context())


async def test_a_program_serves_tools_and_is_restarted_when_it_dies(start, monkeypatch):
    monkeypatch.setenv("BOT_TOKEN", "secret")
    servers = await start(
        calc={"command": SERVER, "env": {"GIVEN": "yes"}, "owner_only": True},
        typo={"command": ["./no-such-program"]},
        quits={"command": ["false"]},
    )
    health = servers.health()
    assert health["calc"] is None and "No such file" in health["typo"] and "`command`" in health["quits"]
    assert len({tool.spec.name for tool in servers.tools("default")}) == 4
    for tool in servers.tools("default"):
        assert re.fullmatch(r"calc__[A-Za-z0-9_-]{1,58}", tool.spec.name)
        assert tool.spec.kind == "mcp" and tool.owner_only

    result = await call(servers, "calc__add", a=2, b=3)
    assert (result.content, result.details, result.is_error) == ("5", {"result": 5}, False)
    assert (await call(servers, "calc__about_me")).is_error
    with pytest.raises(ToolError, match=r"\$\.b"):
        await call(servers, "calc__add", a=2, b="x")
    about = (await call(servers, "calc__about_me_.+")).details
    assert about["env"]["GIVEN"] == "yes" and "BOT_TOKEN" not in about["env"]

    os.kill(about["pid"], signal.SIGKILL)
    await until(lambda: not servers.tools("default"))
    assert servers.health()["calc"]
    await until(lambda: servers.tools("default"))
    second = (await call(servers, "calc__about_me_.+")).details["pid"]
    await servers.close()
    with pytest.raises(ProcessLookupError):
        os.kill(second, 0)


async def test_a_server_over_http_that_dies_in_a_call(start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        process = subprocess.Popen([*SERVER, str(listener.fileno())], pass_fds=[listener.fileno()])
    try:
        servers = await start(web={"url": url, "headers": {"x-key": "open sesame"}})
        assert (await call(servers, "web__about_me_.+")).details["key"] == "open sesame"
        with pytest.raises(ToolError, match="web"):
            await call(servers, "web__long.+")
        await until(lambda: "`url`" in (servers.health()["web"] or ""))
        assert servers.tools("default") == []
    finally:
        process.kill()
        process.wait()


async def test_a_server_that_never_answers_holds_up_neither_start_nor_close(start, monkeypatch, tmp_path):
    monkeypatch.setattr(mcp, "START_SECONDS", 0.01)
    servers = await start(mute={"command": ["sh", "-c", "echo $$ >p; mv p pid; exec cat 3>&1 >heard"]})
    assert servers.health()["mute"]
    await until((tmp_path / "pid").exists)
    await servers.close()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_pattern_that_python_cannot_read_is_left_to_the_server(tmp_path):
    schema = {"type": "object", "properties": {"name": {"type": "string", "pattern": r"^\p{L}+$"}}}
    [tool] = offer("people", McpSettings(command=SERVER), None, [types.Tool(name="greet", input_schema=schema)])
    assert tool.check({"name": "Zoë"}) == {"name": "Zoë"}
    with pytest.raises(ToolError, match="string"):
        tool.check({"name": 5})


def test_wrong_settings_name_the_fix(tmp_path, monkeypatch):
    with pytest.raises(SettingsError, match=r"mcp\.my server"):
        Gateway(config={"mcp": {"my server": {"command": SERVER}}})
    with pytest.raises(SettingsError, match=r'mcp\.calc\.agents: .* Did you mean "default"'):
        Gateway(config={"mcp": {"calc": {"command": SERVER, "agents": ["defualt"]}}})
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(SettingsError, match=r"chatspan\[mcp\]"):
        Gateway(config={"mcp": {"calc": {"command": SERVER}}})

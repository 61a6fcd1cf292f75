"""The IRC package against a real ngircd."""

import ast
import asyncio
import subprocess

import pytest

from chatspan.sdk import Address, Plugin, hooks
from support import irc
from support.gateway import clean_environment, running, write_config
from support.installs import environment

ADA = "ada!~ada@127.0.0.1"


@pytest.fixture
async def port(tmp_path):
    async with irc.ngircd(tmp_path) as port:
        yield port


def test_it_imports_only_the_public_sdk():
    nodes = [node for file in irc.PACKAGE.rglob("src/**/*.py") for node in ast.walk(ast.parse(file.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name.startswith("chatspan")} == {"chatspan.sdk"}


async def test_one_class_and_one_entry_point_add_a_platform(port, tmp_path):
    python = environment(tmp_path / "environment", irc.PACKAGE)
    account = {"host": "127.0.0.1", "port": port, "tls": False, "nick": "bot", "join": ["#room"], "owners": [ADA]}
    write_config(tmp_path, channels={"irc": account})
    with subprocess.Popen([python, "-m", "chatspan", "run"], cwd=tmp_path, env=clean_environment()) as gateway:
        try:
            async with irc.user(port) as ada, asyncio.timeout(30):
                await ada.wait_for_bot()
                await ada.ask("PRIVMSG bot :hello there")
                assert "hello there" in (await ada.replies())[0]
        finally:
            gateway.kill()


async def test_line_breaks_and_control_characters_in_a_reply_are_no_commands(port, tmp_path):
    async def agent(turn):
        return "one\r\nQUIT :bye\rPART #room\n\x01DCC SEND x\x01"

    async with irc.user(port) as ada, running(tmp_path, irc.bot(port, allow_chats=["#room"]), agent=agent):
        await ada.wait_for_bot()
        await ada.ask("PRIVMSG #Room :not for the bot\r\nPRIVMSG #Room :BOT, go")
        assert await ada.replies(4) == ["one", "QUIT :bye", "PART #room", "DCC SEND x"]


async def test_whoever_takes_a_nick_gets_neither_its_rights_nor_its_replies(port, tmp_path):
    plugin, outcomes = Plugin("watch"), asyncio.Queue()

    @plugin.on(hooks.message_sent)
    async def sent(event, ctx):
        outcomes.put_nowait(event)

    account = irc.bot(port, owners=[ADA])
    async with irc.user(port, login="other") as other, running(tmp_path, account, plugins=[plugin]) as gateway:
        await other.wait_for_bot()
        await gateway.send(Address("irc", ADA), "for the first holder")
        assert "someone else now has the nick" in (await outcomes.get()).error
        await other.ask("PRIVMSG bot :hello")
        assert "pairing" in " ".join(await other.replies())
        assert "for the first holder" not in other.heard

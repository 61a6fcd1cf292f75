import asyncio
import os
import pty
import re
import stat
import sys
import tomllib
from contextlib import asynccontextmanager
from urllib.parse import parse_qs, urlsplit

import discord
import pytest
from click.testing import CliRunner

from chatspan.core import Gateway
from chatspan.core.cli import main
from chatspan.core.config.file import ConfigFile
from chatspan.testing.discord import FakeDiscord
from chatspan.testing.model import Failure, FakeModel
from chatspan.testing.telegram import FakeTelegram
from support.gateway import clean_environment

KEY = "sk-fake-key-0123456789"


class Screen:
    def __init__(self, terminal):
        self.terminal, self.text, self._seen, self._wrote = terminal, "", 0, asyncio.Event()

    def read(self):
        self.text += os.read(self.terminal, 65536).decode(errors="replace")
        self._wrote.set()

    async def shows(self, pattern):
        async with asyncio.timeout(30):
            while not (found := re.compile(pattern).search(self.text, self._seen)):
                self._wrote.clear()
                await self._wrote.wait()
        self._seen = found.end()
        return found

    async def answer(self, question, line):
        await self.shows(question)
        os.write(self.terminal, f"{line}\n".encode())


@asynccontextmanager
async def in_a_terminal(folder, *arguments):
    ours, theirs = pty.openpty()
    screen, loop = Screen(ours), asyncio.get_running_loop()
    loop.add_reader(ours, screen.read)
    screen.process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "chatspan", *arguments),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        cwd=folder,
        env=clean_environment(TERM="xterm"),
        start_new_session=True,  # or a hidden answer would be read from the terminal that runs the tests
    )
    try:
        yield screen
    finally:
        print(screen.text)
        if screen.process.returncode is None:
            screen.process.kill()
        await screen.process.wait()
        loop.remove_reader(ours)
        os.close(ours)
        os.close(theirs)


@pytest.fixture
def init(tmp_path, monkeypatch):
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: asyncio.to_thread(CliRunner().invoke, main, ["init", *arguments])


@pytest.fixture
async def tg():
    async with FakeTelegram() as tg:
        tg.flags = ("--channel", "telegram", "--api-url", tg.url)
        yield tg


async def test_a_new_user_gets_a_reply_without_editing_a_file(tg, tmp_path):
    async with FakeModel(api_key=KEY, models=["large", "small"]) as model:
        async with in_a_terminal(tmp_path, "init", "--api-url", tg.url) as screen:
            await screen.answer("Platform", "Telegram")
            await screen.answer("telegram token: ", "half a token")
            await screen.shows("is not a bot token")
            await screen.answer("telegram token: ", "1:revoked-token")
            await screen.shows("Try again")
            await screen.answer("telegram token: ", f" {tg.token} ")
            await screen.shows("@chatspan_bot")
            await screen.answer("Model server.*: ", f"{model.base_url}/")
            await screen.answer("API key.*: ", "sk-mistyped")
            await screen.shows("check `api_key`")
            await screen.answer(f"Model server.*{model.base_url}.*: ", "")
            await screen.answer("API key.*: ", KEY)
            await screen.answer(r"1\. large\s+2\. small\s+Model: ", "2")
            code = (await screen.shows(r"https://t\.me/chatspan_bot\?start=(\w+)\s"))[1]
            assert await screen.process.wait() == 0
        assert not any(secret in screen.text for secret in (tg.token, KEY, "revoked", "mistyped"))
        assert not tg.calls("getUpdates") and not tg.calls("sendMessage")

        settings = (tmp_path / "chatspan.toml").read_text()
        assert "# dm_policy" in settings and tg.token not in settings and KEY not in settings
        assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600

        async with in_a_terminal(tmp_path, "run") as screen:
            await screen.shows("telegram: connected")
            await tg.say(f"/start {code}")
            assert "now this bot's owner" in (await tg.replies(42))[0]
            model.script("Hello, owner.")
            await tg.say("Hello?")
            await tg.until(lambda: "Hello, owner." in tg.texts(42))
        assert model.requests[-1]["model"] == "small"


async def test_discord_gets_an_invite_with_the_least_permissions_and_a_code(init, tmp_path):
    async with FakeDiscord() as fake:
        flags = [f"--set={key}={value}" for key, value in fake.channel_settings().items()]
        result = await init("--channel", "discord", *flags, "--set", "allow_chats=[7]")
    link = re.search(r"https://discord\S+", result.output)[0]
    granted = discord.Permissions(int(parse_qs(urlsplit(link).query)["permissions"][0]))
    assert granted.send_messages and not granted.value & discord.Permissions.elevated().value
    assert re.search(r"one-time code.*\n  \w{12}\n", result.output)
    account = ConfigFile.find().read().channels["discord"]
    assert (account["token"], account["allow_chats"]) == (fake.token, [7])
    assert fake.token not in (tmp_path / "chatspan.toml").read_text()


async def test_by_flags_a_failed_check_writes_nothing(init, tg, tmp_path):
    async with FakeModel(models=["large", "small"]) as model:
        model.script(Failure(404, "No such model."))
        good = (*tg.flags, "--token", tg.token, "--base-url", model.base_url)
        attempts = {
            "pass --channel": (),
            'Did you mean "telegram"?': ("--channel", "telegarm"),
            "pass --token": tg.flags,
            "@BotFather": (*tg.flags, "--token", "1:revoked-token"),
            "pass --model": good,
            'Did you mean "small"?': (*good, "--model", "smal"),
            "--model needs a server": (*tg.flags, "--token", tg.token, "--model", "small"),
            "key=value": (*good, "--set", "owners"),
        }
        for said, flags in attempts.items():
            result = await init(*flags)
            assert result.exit_code and isinstance(result.exception, SystemExit) and said in result.output
            assert "revoked-token" not in result.output
    assert not list(tmp_path.iterdir())


async def test_it_overwrites_neither_settings_nor_another_secret(init, tg, tmp_path):
    (tmp_path / "chatspan.toml").write_text("# mine")
    (tmp_path / ".env").write_text("TELEGRAM_BOT_TOKEN=1:another-bot")
    assert "--force" in (await init(*tg.flags, "--token", tg.token)).output

    result = await init(*tg.flags, "--token", tg.token, "--force", "--set", "owners=[42]")
    assert result.exit_code == 0 and "owner" not in result.output
    source = ConfigFile.find()
    assert source.read().channels["telegram"]["token"] == tg.token
    assert source.variables()["TELEGRAM_BOT_TOKEN"] == "1:another-bot"
    assert (tmp_path / "chatspan.toml.bak").read_text() == "# mine"
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600

    assert (await init("--channel", "terminal", "--force")).exit_code == 0
    assert (tmp_path / "chatspan.toml.bak").read_text() == "# mine"
    assert "[channels.telegram]" in (tmp_path / "chatspan.toml.bak.bak").read_text()


async def test_a_wrong_flag_that_no_answer_can_mend_ends_the_dialogue(tmp_path):
    async with in_a_terminal(tmp_path, "init", "--channel", "terminal", "--set", "ownres=[1]") as screen:
        await screen.shows("Nothing was written")
        assert await screen.process.wait() == 1


async def test_the_environments_key_goes_only_to_the_environments_server(init, monkeypatch):
    async with FakeModel(api_key=KEY) as model:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        assert "HTTP 401" in (await init("--channel", "terminal", "--base-url", model.base_url)).output
        monkeypatch.setenv("OPENAI_BASE_URL", model.base_url)
        assert (await init("--channel", "terminal", "--model", "fake-model")).exit_code == 0


async def test_unchecked_it_keeps_odd_characters_and_its_hints_are_real_keys(init, tg, tmp_path):
    key = "a'b\\c\"d${E} #f"
    flags = ("--token", tg.token, "--base-url", tg.url, "--api-key", key, "--model", 'x"y', "--no-check")
    assert (await init(*tg.flags, *flags)).exit_code == 0 and not tg.requests
    path = tmp_path / "chatspan.toml"
    path.write_text(re.sub(r"(?m)^# (?=\w+ = )", "", path.read_text()))
    assert "queue" in tomllib.loads(path.read_text())["agents"]["default"]

    config = Gateway(config=path).setup.config
    assert config.providers["default"].api_key.get_secret_value() == key
    assert config.agents["default"].model == 'x"y'


async def test_an_account_may_name_its_type(init, tg):
    assert (await init(*tg.flags, "--token", tg.token, "--set", "type=telegram")).exit_code == 0
    assert ConfigFile.find().read().channels["telegram"]["token"] == tg.token


async def test_text_that_is_not_utf_8_is_refused_and_the_old_settings_stay(init, tg, tmp_path, monkeypatch):
    (tmp_path / "chatspan.toml").write_text("# mine")
    flags = ("--channel", "terminal", "--base-url", tg.url, "--no-check", "--force")
    by_flag = await init(*flags, "--model", "caf\udce9")
    monkeypatch.setenv("CHATSPAN_MODEL", "caf\udce9")
    for result in (by_flag, await init(*flags)):
        assert result.exit_code and "not UTF-8" in result.output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["# mine"]

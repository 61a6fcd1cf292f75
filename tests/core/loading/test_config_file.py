"""Settings as people really save them, and the message that each mistake gets."""

import asyncio
import os
from pathlib import Path

import pytest

from chatspan.core import Gateway
from chatspan.core.config.file import ConfigFile
from chatspan.sdk import SettingsError
from chatspan.testing.telegram import FakeTelegram
from support.gateway import chatspan, clean_environment, write_config

TOKEN, KEY = "123456:ABC-def_secret", "sk-abcdef123456"
ENV = f"TELEGRAM_BOT_TOKEN={TOKEN}\nMODEL_API_KEY={KEY}\n"
TOML = '''\
[providers.default]
base_url = "http://127.0.0.1:1/v1"
api_key = "${MODEL_API_KEY}"

[agents.default]
model = "small"
system_prompt = """
You are Zoë.
Be brief."""

[channels.telegram]
token = "${TELEGRAM_BOT_TOKEN}"
owners = ["42"]
typing = true
'''


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)

    def load(toml=TOML, env=ENV, encoding="utf-8"):
        (tmp_path / "chatspan.toml").write_bytes(toml.encode(encoding))
        (tmp_path / ".env").write_bytes(env.encode(encoding))
        return Gateway(config=tmp_path / "chatspan.toml").setup

    return load


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"toml": TOML.replace("\n", "\r\n"), "env": ENV.replace("\n", "\r\n")},
        {"encoding": "utf-8-sig"},
        {"toml": TOML.replace('"42"', "42")},
        {"toml": TOML.replace('"42"', '" 42 "')},
        {"toml": TOML.replace("/v1", "/v1/")},
        {"toml": TOML.replace("${TELEGRAM_BOT_TOKEN}", f"  {TOKEN} ")},
        {"env": f"export TELEGRAM_BOT_TOKEN = ' {TOKEN} '\n\n# a note\nMODEL_API_KEY=\xa0{KEY}  # mine"},
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    setup = load(**saved)
    account, provider = setup.channels["telegram"].settings, setup.config.providers["default"]
    assert (account.token.get_secret_value(), account.owners) == (TOKEN, ("42",))
    assert (provider.base_url, provider.api_key.get_secret_value()) == ("http://127.0.0.1:1/v1", KEY)
    assert setup.config.agents["default"].system_prompt == "You are Zoë.\nBe brief."


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("owners", "onwers", 'channels.telegram.onwers: unknown key. Did you mean "owners"?'),
        ("[agents.", "[agent.", 'agent: unknown key. Did you mean "agents"?'),
        ('["42"]', "42", "channels.telegram.owners: should be a list"),
        ('["42"]', "[4.2e17]", "write it in quotes"),
        ('["42"]', '["@me"]', "takes numeric ids"),
        ("typing = true", 'dm_policy = "Open"', "'pairing', 'allowlist' or 'open'"),
        ("http://127", "127", "providers.default.base_url: a URL starts with its scheme"),
        ("MODEL_API_KEY", "OTHER_KEY", "providers.default.api_key: the variable OTHER_KEY is not set"),
        ("${MODEL_API_KEY}", "$MODEL_API_KEY", "api_key: write the variable as ${MODEL_API_KEY}"),
        ("${MODEL_API_KEY}", "${MODEL_API_KEY:-none}", "api_key: write the variable as ${MODEL_API_KEY}"),
        ('"${TELEGRAM_BOT_TOKEN}"', TOKEN, "token: it is not valid TOML"),
        ("${TELEGRAM_BOT_TOKEN}", f"bot {TOKEN}", "channels.telegram.token: is not a bot token"),
        ("[providers", "```toml\n[providers", "Remove the ``` lines"),
        ('model = "small"', 'model =\xa0"small"', "non-breaking space"),
        ('"small"', "“small”", "curly quotes"),
        ("[providers", 'store = "C:\\Users\\me\\bot.db"\n[providers', "write the path with /"),
        ("[providers", 'store = "~no-user/a.db"\n[providers', 'store: its "~" names no home folder'),
        ("[providers", 'workspace = "~no-user"\n[providers', 'workspace: its "~" names no home folder'),
        ("[providers", 'skills = "~no-user"\n[providers', 'skills: its "~" names no home folder'),
        ("typing = true", '[security]\nmedia_dirs = ["~no-user"]', "names no home folder"),
        ("typing = true", '[security]\ninstall_policy = "~no-user/judge"', "names no home folder"),
        ("typing = true", 'account_id = "main"', "channels.telegram.account_id: the table's name is the id"),
        ("typing = true", 'api_url = "http://[x/v1"', "channels.telegram.api_url: its host or port is malformed"),
        ("typing = true", 'api_url = "http://127.0.0.1:x"', "channels.telegram.api_url: its host or port is malformed"),
        ("typing = true", '[sessions]\ndaily_at = "4pm"', 'sessions.daily_at: write a time from "00:00"'),
        ("typing = true", "[sessions]\ndaily_at = 04:00:00", "in quotes"),
        ("typing = true", '[cron.jobs."my job"]\nevery_seconds = 60\nprompt = "x"', "64 letters, digits"),
        ("typing = true", "[limits]\nretention_days = inf", "limits.retention_days: should be a finite number"),
        ("typing = true", '[routes]\nagent = "default"', "heads each one with [[routes]]"),
        ("[providers", "limits = 5\n[providers", "limits: should be a table, headed [limits]"),
        ("typing = true", 'proxy = "http://me:pass/word@host:3128"', "URL-encoded-password"),
        ("true", "True", "in lower case"),
        ("typing = true", "typing = true\ntyping = false\n", "given twice"),
        ("typing = true", '[sessions]\ntimezone = "${MODEL_API_KEY}"', "sessions.timezone: "),
        ("typing = true", "[telemetry]\nmetrics = true", "add [admin]"),
        ('["42"]', "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("typing = true", "#" * 2_000_000, "larger than 1 MiB"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_mistake_names_the_file_and_the_fix_but_no_secret(load, old, new, said):
    with pytest.raises(SettingsError) as raised:
        load(TOML.replace(old, new))
    message = str(raised.value)
    assert message.startswith("chatspan.toml: ") and said in message and "\n" not in message
    assert TOKEN not in message and KEY not in message


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        ({"env": f'{ENV}\n\nOTHER="{KEY}\n'}, ".env: line 5 is not NAME=value. Check its quotes."),
        ({"env": f"MODEL_API_KEY=“{KEY}”"}, ".env: line 1 is not NAME=value. It holds curly quotes"),
        ({"encoding": "utf-16"}, ".env: it is not UTF-8 text"),
        ({"encoding": "cp1252"}, "chatspan.toml: it is not UTF-8 text"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(load, saved, said):
    with pytest.raises(SettingsError) as raised:
        load(**saved)
    assert str(raised.value).startswith(said) and KEY not in str(raised.value)


def test_a_value_cannot_change_the_files_structure(load):
    hostile = 'x"\n[agents.other]'
    setup = load(TOML.replace("Be brief.", "${NOTE} $${KEPT}"), f"{ENV}NOTE='{hostile}'")
    assert setup.config.agents["default"].system_prompt.endswith(hostile + " ${KEPT}")
    assert list(setup.config.agents) == ["default"]


def test_without_a_file_a_mistake_names_the_variable(load, tmp_path):
    (tmp_path / ".env").write_text("TELEGRAM_BOT_TOKEN=half-a-token")
    with pytest.raises(SettingsError, match=r"^TELEGRAM_BOT_TOKEN: is not a bot token"):
        Gateway(config=ConfigFile(None, tmp_path))
    (tmp_path / ".env").write_text("CHATSPAN_MODEL=small\nOPENAI_BASE_URL=127.0.0.1:1")
    with pytest.raises(SettingsError, match=r"^OPENAI_BASE_URL: a URL starts with its scheme"):
        Gateway(config=ConfigFile(None, tmp_path))


async def test_run_ends_with_one_message_and_no_traceback(tmp_path):
    async with FakeTelegram() as tg:
        accounts = {
            "unknown key": {**tg.channel_settings(), "onwers": [42]},
            "NO_SUCH_TOKEN is not set": {**tg.channel_settings(), "token": "${NO_SUCH_TOKEN}"},
            "channels.telegram.token": {**tg.channel_settings(), "token": TOKEN, "owners": [42]},
        }
        for index, account in enumerate(accounts.values()):
            (tmp_path / str(index)).mkdir()
            write_config(tmp_path / str(index), channels={"telegram": account})
        runs = [chatspan(tmp_path / str(index), "run") for index in range(3)]
        results = await asyncio.gather(*runs, chatspan(tmp_path, "run", "--config", "gone.toml"))
    for said, (code, out, err) in zip([*accounts, "gone.toml cannot be read"], results, strict=True):
        assert code == 1 and err.count(said) == 1, err
        assert not any(text in out + err for text in ("Traceback", TOKEN, tg.token))


async def test_with_no_file_at_all_it_answers_piped_input(tmp_path):
    code, out, err = await chatspan(tmp_path, "run", stdin="hello\n")
    assert (code, out.strip()) == (0, "hello") and "echo agent" in err


ADAPTER = """
from pathlib import Path
from chatspan.sdk import Channel, ChannelSettings

class Own(ChannelSettings):
    root: Path
    spool: Path | None = None

class Folder(Channel):
    name = "folder"
    settings: Own
    async def receive(self, inbox): ...
    async def send(self, to, part): ...
"""


def test_an_adapters_paths_are_relative_to_the_file(load, tmp_path):
    (tmp_path / "folder.py").write_text(ADAPTER)
    settings = load('[channels.folder]\npath = "folder.py"\nroot = "in"\nspool = "~/out"').channels["folder"].settings
    assert (settings.root, settings.spool) == (tmp_path / "in", Path.home() / "out")


def test_an_adapter_that_assigns_its_settings_class_is_told_to_annotate(load, tmp_path):
    (tmp_path / "folder.py").write_text(ADAPTER.replace("settings: Own", "settings = Own"))
    with pytest.raises(SettingsError, match="with a colon, as: settings: Own"):
        load('[channels.folder]\npath = "folder.py"\nroot = "in"')


async def test_a_store_is_read_without_the_gateways_variables_and_amid_an_edit(tmp_path):
    write_config(tmp_path, store="${PLACE}.db")
    await chatspan(tmp_path, "run", stdin="hello\n", PLACE="own")
    write_config(tmp_path, store="${PLACE}.db", channels={"telegram": {"token": "${NOT_SET}"}}, agnets={})
    code, out, _ = await chatspan(tmp_path, "why", PLACE="own")
    assert code == 0 and "answered" in out
    assert "store: the variable PLACE is not set" in (await chatspan(tmp_path, "why"))[2]

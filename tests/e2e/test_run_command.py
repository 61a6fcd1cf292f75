"""`chatspan run` and `chatspan ask` as child processes, from a settings file as an operator writes it."""

import json
import re
import stat
import sys

import pytest

from chatspan.testing.discord import FakeDiscord
from chatspan.testing.model import Failure, FakeModel, ToolUse
from chatspan.testing.telegram import FakeTelegram
from support.gateway import Child, chatspan, clean_environment, model_tables, stored_text, write_config
from support.installs import run

KEY = "sk-the-models-key"
SEVEN = [
    "inbound_claim",
    "message_received",
    "before_dispatch",
    "reply_payload_sending",
    "message_sending",
    "reply_dispatch",
    "message_sent",
]
SETTINGS = """
store = "chatspan.db"

[providers.default]
base_url = "{model.base_url}"
api_key = "${{OPENAI_API_KEY}}"

[agents.default]
model = "the-model-name"
system_prompt = "You are a helpful assistant."
queue = "collect"

[channels.telegram]
token = "${{TELEGRAM_BOT_TOKEN}}"
api_url = "{tg.url}"
owners = ["42"]
dm_policy = "pairing"
group_policy = "allowlist"
require_mention = true
streaming = true
typing = true
rate_limit = true

[channels.discord]
token = "${{DISCORD_BOT_TOKEN}}"
api_url = "{api_url}"
gateway_url = "{gateway_url}"
owners = [42]

[plugins.billing]
path = "plugins/billing.py"
config = {{ ledger = "north" }}
hooks = {{ allow_conversation_access = true, timeout_ms = 25000, timeouts = {{ message_sent = 40000 }} }}
"""
WITNESS = f"""
from chatspan.bridges.discord import DiscordSender
from chatspan.bridges.telegram import TelegramSender
from chatspan.sdk import Plugin

plugin = Plugin("billing")
for name in {SEVEN}:

    async def witness(event, ctx, name=name):
        telegram, discord = TelegramSender.of(ctx.sender), DiscordSender.of(ctx.sender)
        field = telegram.language if telegram else discord.global_name
        print(f"<{{ctx.channel}} {{name}} {{ctx.sender_id}} {{field}} {{ctx.plugin_config['ledger']}}>", flush=True)

    plugin.on(name)(witness)
"""
ASKED = """
import asyncio
from chatspan.sdk import Block, Plugin, RequireApproval

plugin = Plugin("asked")

@plugin.tool
async def pay() -> str:
    "Pay."
    return "paid"

@plugin.on("before_tool_call")
async def ask(event, ctx):
    return RequireApproval("Pay?", "It costs.")

@plugin.on("before_agent_run")
async def guard(event, ctx):
    return Block("giraffe", "Not that.") if "zebra" in event.prompt else None

@plugin.on("agent_end")
async def late(event, ctx):
    await asyncio.sleep(0.1)
    print(f"ended: {event.success}")
"""


@pytest.fixture
async def model():
    async with FakeModel(api_key=KEY) as model:
        yield model


@pytest.fixture
async def platforms(tmp_path, model):
    async with FakeTelegram() as tg, FakeDiscord() as dc:
        (tmp_path / "bot/plugins").mkdir(parents=True)
        (tmp_path / "bot/plugins/billing.py").write_text(WITNESS)
        (tmp_path / "bot/my.toml").write_text(SETTINGS.format(model=model, tg=tg, **dc.channel_settings()))
        yield tg, dc, {"OPENAI_API_KEY": KEY, "TELEGRAM_BOT_TOKEN": tg.token, "DISCORD_BOT_TOKEN": dc.token}


async def test_one_process_answers_on_both_platforms_through_a_plugin_files_hooks(tmp_path, platforms):
    tg, dc, secrets = platforms
    async with Child(tmp_path, "--config", "bot/my.toml", "--raw-stream", "-v", **secrets) as child:
        await dc.connected()
        await tg.say("hallo", user={"id": 42, "language_code": "de"})
        await dc.say("hello", user={"id": "42", "global_name": "Ann"})
        assert (await tg.replies(42), await dc.replies(42)) == (["hallo"], ["hello"])
        await child.logged(" message_sent 42 ", 2)
        assert await child.stop() == 0

    for platform, field in (("telegram", "de"), ("discord", "Ann")):
        seen = re.findall(f"<{platform} (.*?)>", child.log)
        assert seen == [f"{hook} 42 {field} north" for hook in SEVEN]
    raw = tmp_path / "bot/raw-stream.jsonl"
    events = [json.loads(line) for line in raw.read_text().splitlines()]
    assert {each["session_key"] for each in events if "hallo" in each["data"]} == {"telegram:42"}
    assert {each["model"] for each in events} == {"the-model-name"}
    assert stat.S_IMODE(raw.stat().st_mode) == 0o600
    written = child.log + raw.read_text() + stored_text(tmp_path / "bot/chatspan.db")
    assert [secret for secret in secrets.values() if secret in written] == []


@pytest.mark.parametrize("broken", ["telegram", "discord"])
async def test_a_rejected_token_stops_its_account_and_leaves_the_other_running(tmp_path, platforms, broken):
    tg, dc, secrets = platforms
    secrets[f"{broken.upper()}_BOT_TOKEN"] += "wrong"
    arguments = ("--config", "bot/my.toml", "--raw-stream-path", "elsewhere.jsonl")
    async with Child(tmp_path, *arguments, **secrets) as child:
        await child.logged(f"{broken} has stopped")
        await child.logged(": connected")
        working = dc if broken == "telegram" else tg
        await working.say("still there?")
        assert await working.replies(42) == ["still there?"]
        assert await child.stop() == 0
    assert re.search(f"{broken} has stopped: .*token", child.log)
    assert "Traceback" not in child.log and "wrong" not in child.log
    assert "still there?" in (tmp_path / "elsewhere.jsonl").read_text()


@pytest.mark.parametrize(
    ("prompt", "answer", "code", "printed"),
    [
        ("hi", "Hello.", 0, "Hello.\nended: True"),
        ("pay", ToolUse("pay"), 0, "This call needs an approval, and nobody could be asked.\nended: True"),
        ("zebra", "never", 1, "Not that.\nended: False"),
        ("hi", Failure(400), 1, "in a moment.\nended: False"),
    ],
)
async def test_ask_runs_one_turn_and_waits_for_agent_end(tmp_path, model, prompt, answer, code, printed):
    (tmp_path / "asked.py").write_text(ASKED)
    tables = model_tables(model)
    tables["providers"]["default"]["api_key"] = KEY
    plugins = {"asked": {"path": "asked.py", "hooks": {"allow_conversation_access": True}}}
    write_config(tmp_path, plugins=plugins, **tables)
    model.script(answer)
    exit_code, out, err = await chatspan(tmp_path, "ask", prompt)
    assert exit_code == code and all(line in out for line in printed.split("\n")), out + err
    assert "Traceback" not in err and "giraffe" not in err
    assert not (tmp_path / "chatspan.db").exists()


@pytest.mark.parametrize(("prompt", "cause"), [("", "PROMPT"), ("caf\udce9", "not UTF-8")])
async def test_ask_refuses_a_prompt_that_is_no_text(tmp_path, prompt, cause):
    code, _, err = await chatspan(tmp_path, "ask", prompt)
    assert code == 2 and cause in err and "Traceback" not in err


def test_a_low_limit_on_open_files_is_raised_for_the_turns(tmp_path):
    agent = "import resource\nasync def agent(turn): return str(resource.getrlimit(resource.RLIMIT_NOFILE)[0])"
    (tmp_path / "mine.py").write_text(agent)
    write_config(tmp_path, agents={"default": {"entry": "mine.py:agent"}})
    command = ["sh", "-c", 'ulimit -S -n 256; ulimit -H -n 1000; exec "$0" -m chatspan run', sys.executable]
    assert run(*command, cwd=tmp_path, input="hi\n", env=clean_environment()).stdout == "1000\n"

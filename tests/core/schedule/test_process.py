"""`chatspan run` and `chatspan cron` as programs."""

import asyncio
import json
import signal
import sys
import time
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from chatspan.core.cli import main
from chatspan.sdk import hooks
from chatspan.testing.discord import FakeDiscord
from chatspan.testing.harness import Harness
from support.gateway import Child, chatspan, clean_environment, running, write_config

PLUGIN = """
import asyncio, os
from chatspan.sdk import Plugin, hooks

plugin = Plugin("watch")

@plugin.on(hooks.cron_changed)
async def show(event, ctx):
    print("cron", event.action, event.job.id, event.delivery_status, flush=True)

@plugin.on(hooks.message_sending)
async def stall(event, ctx):
    if event.content == "running" and os.environ.get("STALL"):
        print("stalled", flush=True)
        await asyncio.Event().wait()
"""


@pytest.fixture
async def cron(tmp_path):
    """Runs `chatspan cron ...` in a thread, on the store tmp_path/chatspan.db."""
    async with running(tmp_path):
        pass
    write_config(tmp_path, cron={"timezone": "Europe/Berlin"})

    async def invoke(*arguments, code=0):
        command = ["cron", *arguments, "--config", str(tmp_path / "chatspan.toml")]
        result = await asyncio.to_thread(CliRunner().invoke, main, command, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return invoke


async def test_a_kill_around_the_due_time_neither_loses_nor_repeats_on_discord(tmp_path, cron):
    (tmp_path / "watch.py").write_text(PLUGIN)
    async with FakeDiscord() as dc:
        chats = {name: dc.add_channel(name) for name in ("running", "unconfirmed", "down")}
        settings = dc.channel_settings() | {"owners": [42]}
        write_config(tmp_path, channels={"discord": settings}, plugins={"watch": {"path": "watch.py"}})

        async def add(name):
            now = datetime.fromtimestamp(time.time(), UTC).isoformat()
            await cron("add", "--id", name, "--at", now, "--message", name, "--to", f"discord:{chats[name]}")

        dc.fail("send", "hang")
        async with Child(tmp_path, STALL="1") as child:
            await dc.connected()
            await add("running")
            await add("unconfirmed")
            await child.logged("stalled")
            await child.logged("cron added unconfirmed")
            await dc.replies(chats["unconfirmed"])
            await child.stop(signal.SIGKILL)
        await add("down")
        async with Child(tmp_path) as child:
            for name in chats:
                await child.logged(f"cron finished {name} delivered")
            assert await child.stop() == 0
        assert {name: dc.texts(chat) for name, chat in chats.items()} == {name: [name] for name in chats}
        assert await cron("list") == "There are no jobs.\n"


async def test_the_command_manages_jobs_and_the_gateway_hears_of_it(tmp_path, cron):
    options = ("--cron", "0 9 * * mon-fri", "--prompt", "[red]News\x1b[2J", "--to", "test:ann", "--thread", "7")
    job = json.loads(await cron("add", *options, "--json"))
    assert (job["schedule"]["timezone"], job["enabled"], job["to"]["thread_id"]) == ("Europe/Berlin", True, "7")
    listing = await cron("list")
    assert "[red]News" in listing and "\x1b" not in listing and "T09:00:00+0" in listing
    assert "disabled" in await cron("edit", job["id"], "--every", "15m", "--message", "Hello", "--disable")
    (edited,) = json.loads(await cron("list", "--json"))
    assert (edited["schedule"]["every_seconds"], edited["schedule"]["cron"], edited["prompt"]) == (900, None, None)
    await cron("run", job["id"])
    async with Harness(store=tmp_path / "chatspan.db") as bot:
        assert bot.replies == ["Hello"]
        await cron("remove", job["id"])
        await bot.restart()
    actions = [fired.event.action for fired in bot.fired(hooks.cron_changed)]
    assert actions == ["added", "scheduled", "updated", "started", "finished", "removed"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("add --cron 9 --prompt x", 1, '"0 9 * * mon-fri"'),
        ("add --every 1h --timezone CEST --prompt x", 1, '"Europe/Berlin"'),
        ("add --every often --prompt x", 2, "such as 90s"),
        ("add --every 1h --message x --to 42", 1, 'such as "my-bot:42"'),
        ("add --every 1h --prompt x --thread 7", 1, "write `to`"),
        ("add --every 1h --message x", 1, "needs a chat"),
        ("add --every 1h --prompt x --agent defualt", 1, "default"),
        ("add --prompt x", 1, "exactly one of"),
        ("remove nothing", 1, "there is no job"),
    ],
)
async def test_bad_input_gets_one_clear_message(cron, arguments, code, words):
    assert words in await cron(*arguments.split(), code=code)
    assert await cron("list", "--json") == "[]\n"


async def test_a_gateway_with_nothing_scheduled_loads_no_library_and_listens_to_nothing(tmp_path):
    script = (
        "import asyncio, sys\n"
        "from chatspan.testing.harness import Harness\n"
        "async def main():\n"
        "    async with Harness() as bot:\n"
        "        await bot.say('Hello')\n"
        "        runtime = bot.gateway.runtime\n"
        "        assert not (runtime.receivers.on_seen or runtime.sessions.on_finished)\n"
        "        assert not runtime.outbox.on_delivered\n"
        "asyncio.run(main())\n"
        "print([name for name in sys.modules if 'schedule.tools' in name or name.startswith('cronsim')])"
    )
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, stdout=asyncio.subprocess.PIPE, env=clean_environment(), cwd=tmp_path
    )
    assert (await process.communicate())[0].strip() == b"[]"


async def test_one_turn_from_the_command_line_runs_nothing_scheduled(tmp_path):
    (tmp_path / "agent.py").write_text(
        "async def agent(turn):\n"
        "    try:\n"
        "        return await turn.ctx.spawn_subagent('Child')\n"
        "    except ValueError as error:\n"
        "        return str(error)\n"
    )
    write_config(
        tmp_path,
        agents={"default": {"entry": "agent.py:agent"}},
        channels={"terminal": {}},
        heartbeat={"default": {"to": {"account": "terminal", "chat": "local"}}},
    )
    code, out, _ = await chatspan(tmp_path, "ask", "Hello")
    assert (code, out.count("\n")) == (0, 1) and "that needs chatspan run" in out

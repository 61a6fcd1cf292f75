import asyncio
import json
import os
import shutil
import signal
import sys
import time
from contextlib import asynccontextmanager

import pytest

from chatspan.core import Gateway
from chatspan.core.cli.offline import Offline
from chatspan.core.config.file import ConfigFile
from chatspan.core.install.plugins import remove
from chatspan.sdk import Chat, InboundEvent, Plugin, Sender, SettingsError, hooks
from chatspan.testing.discord import FakeDiscord
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.telegram import FakeTelegram
from support.gateway import Child, rows, write_config
from support.postgres import eventually

PLUGIN = """
from pydantic import BaseModel
from chatspan.sdk import Plugin
from reload_probe import seen

plugin = Plugin("stamp")

class Count(BaseModel):
    n: int = 1

@plugin.on("message_sending")
async def stamp(event, ctx):
    return event.replace(content=event.content + " VERSION")

@plugin.on("message_received")
async def count(event, ctx):
    await ctx.set_session_extension(Count())

async def cleanup(event, ctx):
    seen.append(f"VERSION cleanup {event.reason} {ctx.plugin_config}")

plugin.session_extension(Count, cleanup=cleanup)

for hook in ("gateway_start", "gateway_stop", "session_start", "session_end"):
    @plugin.on(hook)
    async def note(event, ctx, hook=hook):
        seen.append(f"VERSION {hook} {event.reason}")
"""

ADAPTER = """
import asyncio
from chatspan.sdk import Channel, ChannelFatal, ChannelSettings, NotSent
import reload_probe as probe

class LineSettings(ChannelSettings):
    line: str = "a"

class Line(Channel):
    name = "line"
    settings: LineSettings

    async def open(self):
        probe.seen.append(f"open {self.settings.line}")
        if self.settings.line == "broken":
            raise OSError("no such line")

    async def close(self):
        probe.seen.append(f"close {self.settings.line}")
        probe.closed.set()

    async def receive(self, inbox):
        probe.seen.append(f"receive {self.settings.line}")
        if probe.fatal:
            raise ChannelFatal("not yet allowed")
        inbox.alive()
        await asyncio.Event().wait()

    async def send(self, to, part):
        if self.settings.line == "down":
            probe.tried.set()
            raise NotSent(retry_after=0.01)
        probe.sent.append((self.settings.line, part.text))
        return "1"

    async def set_commands(self, commands):
        probe.menu = [command.name for command in commands]
"""


class Bot:
    """A gateway on a settings file, with an account in code. The message "wait" holds its turn."""

    def __init__(self, folder):
        self.folder, self.seen, self.sent, self.fatal = folder, [], [], False
        self.began, self.release, self.closed, self.tried = (asyncio.Event() for _ in range(4))
        self.channel = MemoryChannel(dm_policy="open", group_policy="open", owners=["owner"])
        (folder / "line.py").write_text(ADAPTER)
        self.plugin("v1")
        self.settings()

    def plugin(self, version, more=""):
        (self.folder / "stamp.py").write_text(PLUGIN.replace("VERSION", version) + more)

    def settings(self, stamp=None, line=None, **tables):
        tables.setdefault("plugins", {"stamp": {"path": "stamp.py", **(stamp or {})}})
        if line is not None:
            tables["channels"] = {"line": {"path": "line.py", "owners": ["owner"], **line}}
        self.file = write_config(self.folder, limits={"shutdown_seconds": 0.1}, **tables)

    async def agent(self, turn):
        if turn.prompt == "wait":
            self.began.set()
            await self.release.wait()
        return turn.prompt

    @asynccontextmanager
    async def running(self, *plugins):
        async with Gateway(self.agent, [self.channel], plugins, config=self.file) as self.gateway:
            yield self.gateway

    async def put(self, text, sender="owner", account="test", chat=None):
        chat = chat or Chat(sender, "direct")
        event = InboundEvent(
            message_id=str(time.time_ns()), sender=Sender(sender), chat=chat, content=text, addressed=True
        )
        await self.gateway.runtime.accounts[account].inbox.put(event)

    async def say(self, *args, **kwargs):
        before = len(self.channel.sent)
        await self.put(*args, **kwargs)
        await self.gateway.runtime.settled()
        return [sent.part.text for sent in self.channel.sent[before:]]

    def states(self):
        return rows(self.folder / "chatspan.db", "SELECT count(*) FROM extensions")[0][0]


@pytest.fixture
def bot(tmp_path, monkeypatch):
    bot = Bot(tmp_path)
    monkeypatch.setitem(sys.modules, "reload_probe", bot)
    return bot


async def test_each_handler_runs_once_after_any_number_of_reloads(bot):
    async with bot.running() as gateway:
        assert await bot.say("hi") == ["hi v1"]
        bot.plugin("v2")
        await asyncio.gather(*(gateway.reload() for _ in range(3)))
        assert await bot.say("hi") == ["hi v2"]


async def test_no_message_meets_a_mixture_or_is_lost_while_reloads_go_on(bot):
    async with bot.running() as gateway:

        async def reloads():
            for version in range(10):
                bot.plugin(f"v{version}")
                await gateway.reload()

        async def messages():
            for number in range(60):
                await bot.put("hi", f"user{number}")

        await asyncio.gather(reloads(), messages())
        await gateway.runtime.settled()
    assert [len(sent.part.text.split()) for sent in bot.channel.sent] == [2] * 60


async def test_the_old_set_is_told_in_order_before_the_new_one_starts(bot):
    async with bot.running() as gateway:
        await bot.say("hi")
        bot.plugin("v2")
        bot.seen.clear()
        await gateway.reload()
        assert bot.states() == 1
        await bot.say("hi")
        assert bot.seen == [
            "v1 session_end restart",
            "v1 gateway_stop restart",
            "v1 cleanup restart {}",
            "v2 gateway_start restart",
            "v2 session_start restart",
        ]


async def test_a_running_turn_finishes_on_the_old_set_which_is_closed_afterwards(bot):
    async with bot.running() as gateway:

        async def close():
            bot.closed.set()

        gateway.setup.close = close
        await bot.put("wait")
        await bot.began.wait()
        await bot.put("next")
        bot.plugin("v2")
        await gateway.reload()
        await bot.put("other", "other")
        await gateway.runtime.until(lambda: bot.channel.sent)
        assert not bot.closed.is_set()
        bot.seen.clear()
        bot.release.set()
        await bot.closed.wait()
        await gateway.runtime.settled()
        assert [sent.part.text for sent in bot.channel.sent] == ["other v2", "wait v1", "next v2"]
        assert bot.seen == ["v2 session_start restart"]


async def test_a_message_waits_until_the_new_plugins_have_started(bot):
    slow = Plugin("slow")

    @slow.on(hooks.gateway_start)
    async def start(event, ctx):
        if event.reason == "restart":
            await bot.put("early")
            await asyncio.sleep(0.05)
            bot.seen.append("started")

    @slow.on(hooks.message_received)
    async def received(event, ctx):
        bot.seen.append("received")

    async with bot.running(slow) as gateway:
        await gateway.reload()
        await gateway.runtime.settled()
    assert bot.seen.index("started") < bot.seen.index("received")


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda bot: bot.file.write_text("[plugins"), "not valid TOML"),
        (lambda bot: bot.file.unlink(), "cannot be read"),
        (lambda bot: bot.plugin("v2", "1 / 0"), "ZeroDivisionError"),
        (lambda bot: bot.settings(store="other.db"), "store: this cannot change while"),
        (lambda bot: bot.settings(http={"port": 1}), "http: this cannot change while"),
        (lambda bot: bot.settings(line={"line": "broken"}), "no such line"),
    ],
)
async def test_a_bad_file_leaves_the_old_set_in_force(bot, spoil, problem):
    async with bot.running() as gateway:
        bot.plugin("v2")
        spoil(bot)
        with pytest.raises(SettingsError, match=problem):
            await gateway.reload()
        assert [line for line in bot.seen if line[0] == "v"] == ["v1 gateway_start start"]
        assert await bot.say("hi") == ["hi v1"]


async def test_restart_is_for_owners_and_says_whether_it_worked(bot):
    async with bot.running():
        bot.plugin("v2")
        assert await bot.say("/restart", "user") == ["Only an owner can do that. v1"]
        assert await bot.say("/restart") == ["Reloaded the settings and plugins. v2"]
        bot.settings(stamp={"enabeld": False})
        [answer] = await bot.say("/restart")
        assert answer.startswith("Not reloaded") and 'Did you mean "enabled"' in answer
        [answer] = await bot.say("/restart", chat=Chat("room", "group"))
        assert answer.startswith("Not reloaded") and "enabeld" not in answer


async def test_a_reload_without_a_plugins_table_keeps_its_state(bot):
    async with bot.running() as gateway:
        await bot.say("hi")
        bot.settings(plugins={})
        await gateway.reload()
        assert await bot.say("hi") == ["hi"]
        await gateway.reload()
    assert bot.states() == 1
    assert [line for line in bot.seen if "cleanup" in line] == ["v1 cleanup restart {}"]


@pytest.mark.parametrize("how", ["disabled", "removed"])
async def test_a_plugin_that_leaves_is_told_disable_once_and_loses_its_state(bot, how):
    async with bot.running() as gateway:
        await bot.say("hi")
        if how == "disabled":
            bot.settings(stamp={"enabled": False})
        else:
            await remove(ConfigFile.find(bot.file), "stamp", Offline)
        await gateway.reload()
        assert bot.states() == 0
        assert await bot.say("hi") == ["hi"]
    async with bot.running():
        assert [line for line in bot.seen if "cleanup" in line] == ["v1 cleanup disable {}"]


@pytest.mark.parametrize("code_is_gone", [False, True])
async def test_a_plugin_disabled_while_down_is_cleaned_up_at_the_next_start(bot, code_is_gone):
    async with bot.running():
        await bot.say("hi")
    assert bot.states() == 1
    bot.settings(stamp={"enabled": False, "config": {"a": 1}})
    if code_is_gone:
        (bot.folder / "stamp.py").unlink()
    bot.seen.clear()
    for _ in range(2):
        async with bot.running():
            assert bot.states() == 0
    assert bot.seen == ([] if code_is_gone else ["v1 cleanup disable {'a': 1}"])


async def test_new_access_settings_and_commands_apply_on_the_same_connection(bot):
    bot.settings(line={"dm_policy": "allowlist", "allow_senders": ["ann"]})
    async with bot.running() as gateway:
        await bot.say("one", "ann", "line")
        bot.settings(line={"dm_policy": "allowlist", "allow_senders": ["bob"]})
        bot.plugin("v2", "@plugin.command\nasync def ping(arguments, ctx): ...")
        await gateway.reload()
        await bot.say("two", "ann", "line")
        await bot.say("three", "bob", "line")
        assert bot.sent == [("a", "one v1"), ("a", "three v2")]
        assert [line for line in bot.seen if line[0] != "v"] == ["open a", "receive a"]
        assert "ping" in bot.menu


async def test_accounts_are_added_replaced_and_removed(bot):
    async with bot.running() as gateway:
        bot.settings(line={"line": "down"})
        await gateway.reload()
        await bot.put("held", account="line")
        await bot.tried.wait()
        first = gateway.runtime.receivers._loops[gateway.runtime.accounts["line"]]

        bot.settings(line={"line": "b"})
        await gateway.reload()
        await bot.closed.wait()
        assert bot.sent == [("b", "held v1")] and first.done()

        bot.closed.clear()
        bot.settings()
        await gateway.reload()
        await bot.closed.wait()
        assert list(gateway.runtime.accounts) == ["test"]
    lines = [line for line in bot.seen if line[0] != "v"]
    assert lines == ["open down", "receive down", "open b", "receive b", "close down", "close b"]


async def test_a_failed_account_is_tried_again(bot):
    bot.settings(line={})
    bot.fatal = True
    async with bot.running() as gateway:
        account = gateway.runtime.accounts["line"]
        await gateway.runtime.until(lambda: account.state == "failed")
        bot.fatal = False
        await gateway.reload()
        await gateway.runtime.until(lambda: account.state == "receiving")
        assert account.health() is None


async def test_a_stop_during_a_reload_closes_all_that_was_opened(bot):
    stuck = Plugin("stuck")

    @stuck.on(hooks.gateway_stop)
    async def hang(event, ctx):
        if event.reason == "restart":
            bot.began.set()
            await asyncio.Event().wait()

    async with bot.running(stuck) as gateway:
        bot.settings(line={})
        reloading = asyncio.create_task(gateway.reload())
        await bot.began.wait()
    with pytest.raises(SettingsError, match="stopping"):
        await reloading
    assert [line for line in bot.seen if line[0] != "v"] == ["open a", "close a"]


async def test_a_service_runs_between_start_and_stop_and_is_restarted_when_it_fails():
    plugin, seen, steady = Plugin("worker"), [], asyncio.Event()

    @plugin.on(hooks.gateway_start)
    @plugin.on(hooks.gateway_stop)
    async def note(event, ctx):
        seen.append(event.reason)

    @plugin.service
    async def work(ctx):
        seen.append(f"up {ctx.plugin_config['n']}")
        if len(seen) == 2:
            raise RuntimeError("first try")
        try:
            steady.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            seen.append("down")

    async with Harness(plugin, config={"plugins": {"worker": {"config": {"n": 1}}}}) as bot:
        await steady.wait()
        steady.clear()
        await bot.gateway.reload()
        await steady.wait()
    assert seen == ["start", "up 1", "up 1", "down", "restart", "restart", "up 1", "down", "shutdown"]


FEED = """
import asyncio, json, pathlib
from chatspan.sdk import Channel, Chat, InboundEvent, Sender

class Feed(Channel):
    name = "feed"

    async def receive(self, inbox):
        if not await inbox.cursor():
            await inbox.put(*(
                InboundEvent(message_id=text, sender=Sender(text), chat=Chat(text, "direct"), content=text)
                for text in ("quick", "slow")
            ), cursor="done")
        await asyncio.Event().wait()

    async def send(self, to, part):
        print("SENT", part.text, flush=True)
        return "1"
"""

STUBBORN = """
import asyncio
from chatspan.sdk import Plugin

plugin = Plugin("stubborn")

async def hang(*_):
    print("HANGING", flush=True)
    while True:
        try:
            await asyncio.sleep(3600)
        except asyncio.CancelledError:
            pass

for hook in ("session_end", "gateway_stop"):
    plugin.on(hook, timeout_ms=600_000)(hang)
plugin.service(hang)

@plugin.on("message_sending")
async def hold(event, ctx):
    if event.content == "slow":
        await hang()
"""


async def test_sigterm_ends_a_gateway_whose_plugin_hangs_and_nothing_is_lost(tmp_path):
    (tmp_path / "feed.py").write_text(FEED)
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    channels = {"feed": {"path": "feed.py", "dm_policy": "open", "owners": ["1"]}}
    write_config(tmp_path, channels=channels, plugins={"stubborn": {"path": "stubborn.py"}})
    async with Child(tmp_path) as child:
        await child.logged("SENT quick")
        await child.logged("HANGING", 2)
        assert await asyncio.wait_for(child.stop(), 10) == 0
        assert child.log.count("HANGING") == 5  # the service, the turn, two sessions and the gateway

    script = "import sys; open('events', 'a').write(sys.stdin.read())"
    run = [{"on": "gateway_stop", "command": [sys.executable, "-c", script]}]
    file = write_config(tmp_path, channels=channels, plugins={"scripts": {"config": {"run": run}}})
    async with Child(tmp_path) as child:
        await child.logged("SENT slow")
        good = file.read_text()
        file.write_text("")
        child.process.send_signal(signal.SIGHUP)
        await child.logged("no account is left")
        file.write_text(good)
        child.process.send_signal(signal.SIGHUP)
        await child.logged("Reloaded.")
        assert await child.stop() == 0
    assert child.log.count("SENT") == 1 and "Traceback" not in child.log
    reasons = [json.loads(line)["event"]["reason"] for line in (tmp_path / "events").read_text().splitlines()]
    assert sorted(reasons) == ["restart", "shutdown"]


@pytest.mark.parametrize(("platform", "fake"), [("telegram", FakeTelegram), ("discord", FakeDiscord)])
async def test_a_real_client_keeps_or_renews_its_connection_and_answers_once(tmp_path, platform, fake):
    async with fake() as server:

        def settings(**keys):
            table = server.channel_settings() | {"owners": [42], "rate_limit": False} | keys
            return write_config(tmp_path, channels={platform: table})

        async def receiving():
            account = gateway.runtime.accounts[platform]
            await gateway.runtime.until(lambda: account.state == "receiving")
            return account

        async with Gateway(config=settings()) as gateway:
            first = await receiving()
            settings(allow_senders=[43])
            await server.say("/restart")
            await server.replies(42)
            assert await receiving() is first
            await server.say("let in", user=43)
            assert await server.replies(43) == ["let in"]

            settings(link_previews=not first.settings.link_previews)
            await server.say("/restart")
            await server.replies(42, 2)
            assert await receiving() is not first
            await gateway.runtime.settled()
            await server.say("again")
            await server.replies(42, 3)
        assert server.texts(42) == ["Reloaded the settings and plugins."] * 2 + ["again"]


@pytest.mark.parametrize(("platform", "fake"), [("telegram", FakeTelegram), ("discord", FakeDiscord)])
async def test_a_bad_token_leaves_the_old_connection_in_force(tmp_path, platform, fake):
    async with fake() as server:
        table = server.channel_settings() | {"owners": [42], "rate_limit": False}
        async with Gateway(config=write_config(tmp_path, channels={platform: table})) as gateway:
            account = gateway.runtime.accounts[platform]
            await gateway.runtime.until(lambda: account.state == "receiving")
            write_config(tmp_path, channels={platform: table | {"token": table["token"][:-4] + "oops"}})
            await server.say("/restart")
            [answer] = await server.replies(42)
            assert answer.startswith("Not reloaded") and "token" in answer and "oops" not in answer
            await server.say("again")
            assert (await server.replies(42, 2))[1] == "again"


async def test_a_start_without_a_plugin_keeps_its_state(bot):
    async with bot.running():
        await bot.say("hi")
    bot.settings(plugins={})
    async with bot.running() as gateway:
        await gateway.reload()
        assert await bot.say("hi") == ["hi"]
    assert bot.states() == 1 and not any("disable" in line for line in bot.seen)


async def test_a_plugin_removed_beside_a_running_gateway_loses_its_state_at_the_next_start(bot):
    async with bot.running():
        await bot.say("hi")
        await remove(ConfigFile.find(bot.file), "stamp", Offline)
        assert bot.states() == 1
    async with bot.running():
        assert bot.states() == 0


async def test_reloads_let_go_of_the_files_that_they_replace_or_refuse(tmp_path):
    def loaded():
        return [name for name in sys.modules if "_leaky_" in name]

    agent = tmp_path / "leaky_agent.py"
    agent.write_text("async def agent(turn): return 'hi'")
    settings = {"agents": {"default": {"entry": f"{agent}:agent"}}}
    async with Gateway(channels=[MemoryChannel(owners=["1"])], config=settings, store=":memory:") as gateway:
        await gateway.reload()
        await gateway.reload()
        agent.write_text("raise ValueError")
        with pytest.raises(SettingsError):
            await gateway.reload()
        await eventually(lambda: len(loaded()) == 1)
        assert loaded() == [gateway.setup.agents.get("default").function.__module__]


@pytest.mark.parametrize("changed", ["line.py", "wiring.py"])
async def test_an_older_file_that_is_moved_into_place_reconnects_its_adapter(bot, changed):
    (bot.folder / "line.py").write_text(f"from . import wiring\n{ADAPTER}")
    (bot.folder / "wiring.py").touch()
    earlier = shutil.copy(bot.folder / changed, bot.folder / "earlier")
    os.utime(earlier, (0, 0))
    bot.settings(line={})
    async with bot.running() as gateway:
        first = gateway.runtime.accounts["line"]
        await gateway.reload()
        assert gateway.runtime.accounts["line"] is first
        reloaded_at = time.time()
        while (bot.folder / changed).stat().st_ctime <= reloaded_at:  # the file system has a coarser clock
            os.replace(shutil.copy2(earlier, bot.folder / "incoming"), bot.folder / changed)
        await gateway.reload()
        assert gateway.runtime.accounts["line"] is not first


async def test_an_adapters_file_can_be_renamed(bot):
    bot.settings(line={})
    async with bot.running() as gateway:
        (bot.folder / "line.py").rename(bot.folder / "wire.py")
        bot.settings(line={"path": "wire.py"})
        await gateway.reload()
        assert bot.seen.count("open a") == 2

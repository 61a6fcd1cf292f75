"""The package that docs/extending.md shows, installed outside the repository, and sources and providers that fail."""

import asyncio
import json
import re
import sys
import tomllib
import traceback
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from chatspan.core import Gateway
from chatspan.core.cli import main
from chatspan.sdk import Block, Plugin, Secret, Settings, SettingsError, ToolResult, ToolSpec, hooks
from chatspan.sdk.tools import FunctionTool, Tool, ToolSource
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import ToolUse

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
PROJECT, SETTINGS = (tomllib.loads(block) for block in re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL))
EXTRAS = """
import asyncio
from chatspan.sdk import Plugin, Secret, Settings, ToolRequest
from chatspan.sdk.models import Completion, Provider
from chatspan.sdk.tools import FunctionTool, ToolSource

class Odd(Provider):
    async def complete(self, request, stream):
        if request.model == "raises":
            raise KeyError(self.settings.api_key.get_secret_value())
        if request.model == "slips":
            return Completion("", (ToolRequest("", "pay", {"amount": 1}),))
        if request.model == "stalls":
            while True:
                await asyncio.sleep(0.001)
        if request.model == "thinks":
            for _ in range(60):
                await asyncio.sleep(0.02)
                stream.thinking()
        return Completion(f"<think>private</think>{request.model}")

class DiceSettings(Settings):
    sides: int = 6
    seed: Secret | None = None

class Dice(ToolSource):
    settings: DiceSettings

    def tools(self, agent_id):
        def dice():
            return f"{self.settings.sides} {self.settings.seed.get_secret_value()}"
        return [FunctionTool(dice)]

def build(config, base_dir):
    plugin = Plugin("built")

    @plugin.command(config["command"])
    async def answer(arguments, ctx):
        return "built"

    return plugin
"""
EXTRA_ENTRY_POINTS = {
    "chatspan.providers": {"odd": "chatspan_extras:Odd"},
    "chatspan.tools": {"dice": "chatspan_extras:Dice"},
    "chatspan.plugins": {"built": "chatspan_extras:build"},
}


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site-packages")
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (folder / name).write_text(code)
    (folder / "chatspan_extras.py").write_text(EXTRAS)
    for name, groups in [("shown", PROJECT["project"]["entry-points"]), ("extras", EXTRA_ENTRY_POINTS)]:
        lines = []
        for group, entries in groups.items():
            lines += [f"[{group}]", *(f"{key} = {value}" for key, value in entries.items())]
        metadata = folder / f"{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text("\n".join(lines))
    sys.path.append(str(folder))
    yield
    sys.path.remove(str(folder))


class Service:
    """Both a model server and the service with the actions. The model calls the action that the user names."""

    def __init__(self):
        self.actions = ["refund", "archive"]
        self.requests = []
        self.performed = []
        self.outages = 0
        self.listings = asyncio.Queue()

    async def chat(self, request):
        self.requests.append(await request.json())
        if self.outages:
            self.outages -= 1
            return web.Response(status=503)
        last = self.requests[-1]["messages"][-1]
        if last["role"] == "tool":
            messages = [{"thinking": "private"}, {"content": "Result: "}, {"content": last["content"]}]
        else:
            messages = [{"tool_calls": [{"function": {"name": last["content"].split()[-1], "arguments": {"n": 7}}}]}]
        events = [*({"message": message} for message in messages), {"done": True, "eval_count": 3}]
        return web.Response(text="\n".join(map(json.dumps, events)))

    async def list(self, request):
        self.listings.put_nowait(list(self.actions))
        return web.json_response([{"name": n, "description": n, "schema": {"type": "object"}} for n in self.actions])

    async def perform(self, request):
        self.performed.append((request.match_info["name"], await request.json()))
        return web.Response(text="done")


@pytest.fixture
async def service():
    service = Service()
    app = web.Application()
    app.router.add_post("/api/chat", service.chat)
    app.router.add_get("/actions", service.list)
    app.router.add_post("/actions/{name}", service.perform)
    async with TestServer(app) as server:
        url = str(server.make_url(""))
        providers = {"default": SETTINGS["providers"]["default"] | {"base_url": url, "retries": 1}}
        service.config = SETTINGS | {"providers": providers, "actions": {"url": url, "refresh_seconds": 0.02}}
        yield service


async def test_the_provider_and_the_tool_source_work_behind_the_hooks(service):
    guard = Plugin("guard")

    @guard.on(hooks.before_tool_call)
    async def no_refunds(event, ctx):
        return Block("policy", "No refunds.") if event.tool_name == "refund" else None

    service.outages = 1
    async with Harness(guard, config=service.config) as bot:
        assert await bot.say("archive", "owner") == ["Result: done"]
        assert await bot.say("refund", "owner") == ["Result: No refunds."]
        assert 'There is no tool "archive"' in (await bot.say("archive", "guest"))[0]
        assert [fired.event.tool_name for fired in bot.fired(hooks.after_tool_call)][:2] == ["archive", "refund"]
        assert [fired.event.usage.output_tokens for fired in bot.fired(hooks.llm_output)] == [3] * 6
    assert service.performed == [("archive", {"n": 7})]
    assert service.requests[0]["keep_alive"] == "1h"
    assert service.requests[0]["messages"][0]["content"].endswith("cannot be undone.")


async def test_a_changed_list_reaches_the_next_turn(service):
    async with Harness(config=service.config) as bot:
        service.actions = ["ship"]
        while await service.listings.get() != ["ship"]:
            pass
        await service.listings.get()  # the one before it has been taken in by now
        assert await bot.say("ship", "owner") == ["Result: done"]
    assert [tool["function"]["name"] for tool in service.requests[0]["tools"]] == ["ship"]


async def test_an_agents_tool_has_a_table_whose_secrets_are_masked():
    agent = {"tools": ["dice"], "dice": {"sides": 20, "seed": "a-long-secret-seed"}}
    async with Harness(config={"agents": {"default": agent}}) as bot:
        bot.model.script(ToolUse("dice"), "Rolled.")
        await bot.say("roll")
        assert bot.model.requests[-1]["messages"][-1]["content"] == "20 ***"


async def test_a_plugin_can_be_built_from_its_settings():
    async with Harness(config={"plugins": {"built": {"config": {"command": "chosen"}}}}) as bot:
        assert await bot.say("/chosen") == ["built"]


@pytest.mark.parametrize(
    ("model", "reply", "logged"),
    [("thinks", "thinks", ""), ("stalls", "spare", "silent for `stall_seconds`"), ("raises", "spare", "KeyError")],
)
async def test_every_provider_gets_the_stall_timer_the_fallback_and_masking(model, reply, logged, caplog):
    provider = {"api": "odd", "api_key": "a-long-secret-key", "stall_seconds": 0.8, "retries": 0}
    config = {"providers": {"default": provider}, "agents": {"default": {"model": model, "fallback_model": "spare"}}}
    async with Harness(config=config) as bot:
        assert await bot.say("hello") == [reply]
    assert logged in caplog.text and "a-long-secret-key" not in caplog.text


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"actoins": {}}, 'actoins: unknown key. Did you mean "actions"?'),
        ({"actions": {}}, "actions.url: is missing"),
        ({"mcp": {"a": {"comand": []}}}, 'mcp.a.comand: unknown key. Did you mean "command"?'),
        ({"agents": {"a": {"exce": {}}}}, 'agents.a.exce: unknown key. Did you mean "exec"?'),
        ({"agents": {"a": {"dice": {"side": 1}}}}, 'agents.a.dice.side: unknown key. Did you mean "sides"?'),
        ({"providers": {"a": {"api": "olama"}}}, 'providers.a.api: "olama" is no built-in or installed provider. Did'),
        ({"providers": {"a": {"api": "ollama", "keepalive": "1h"}}}, 'Did you mean "keep_alive"?'),
        ({"providers": {"a": {"keep_alive": "1h"}}, "stroe": "x"}, "providers.a.keep_alive: unknown key"),
        ({"providers": {"a": {"keep_alive": "1h"}}, "stroe": "x"}, "stroe: unknown key"),
        ({"providers": {"a": {"api": ["chat"]}}}, "providers.a.api: should be a valid string"),
        ({"plugins": {"built": {}}}, "plugins.built: it cannot be built: KeyError: 'command'"),
        ({"providers": {"a": 1}}, "providers.a: should be a table"),
    ],
)
def test_a_wrong_key_is_named(config, error):
    with pytest.raises(SettingsError, match=re.escape(error)):
        Gateway(config=config)


def test_the_schema_knows_the_installed_keys():
    schema = Draft202012Validator(json.loads(CliRunner().invoke(main, ["schema"]).output))
    schema.validate(SETTINGS)
    assert not schema.is_valid({"providers": {"a": {"keep_alive": "1h"}}})
    assert not schema.is_valid({"agents": {"a": {"dice": {"side": 1}}}})


async def test_a_plugins_source_cannot_take_a_name_and_fails_alone():
    plugin = Plugin("shop")
    listed = []

    @plugin.tool_source
    class Changing(ToolSource):
        def tools(self, agent_id):
            return listed

    other = Plugin("other")

    @other.tool
    def stock():
        return "the first"

    def owner(ctx):
        return ctx.plugin_id

    async with Harness(plugin, other) as bot:
        listed += [FunctionTool(lambda: "an impostor", name="stock"), FunctionTool(owner)]
        bot.model.script([ToolUse("stock"), ToolUse("owner")], "Done.")
        await bot.say("go")
        assert [message["content"] for message in bot.model.requests[-1]["messages"][-2:]] == ["the first", "shop"]
        listed.append("no tool")
        assert await bot.say("again") == ["again"]
        assert [tool["function"]["name"] for tool in bot.model.requests[-1]["tools"]] == ["stock"]


async def test_a_source_that_cannot_open_stops_the_start_and_is_closed():
    plugin = Plugin("shop")
    closed = []

    @plugin.tool_source
    class Broken(ToolSource):
        def tools(self, agent_id):
            return []

        async def open(self):
            raise OSError("no database")

        async def close(self):
            closed.append(self)

    with pytest.raises(SettingsError, match=r"plugins\.shop: .*no database"):
        async with Harness(plugin):
            pass
    assert len(closed) == 1


def test_a_source_that_cannot_be_built_is_named():
    plugin = Plugin("shop")

    @plugin.tool_source
    class Unfinished(ToolSource):
        pass

    with pytest.raises(SettingsError, match=r"plugins\.shop: it cannot be built: .*tools"):
        Gateway(plugins=[plugin])


async def test_an_own_agents_tool_passes_the_hooks_and_keeps_its_limits():
    class Wipe(Tool):
        spec = ToolSpec("wipe", "Wipe it.", {"type": "object"})
        owner_only = True

        async def run(self, params, ctx):
            return ToolResult("Wiped.")

    async def agent(turn):
        return (await turn.run_tool(Wipe(), {})).content

    async with Harness(agent=agent) as bot:
        assert await bot.say("go", "owner") == ["Wiped."]
        assert await bot.say("go", "guest") == ['The tool "wipe" is not offered here.']
        assert [fired.ctx.sender_id for fired in bot.fired(hooks.before_tool_call)] == ["owner"]


@pytest.mark.parametrize("failing", ["source", "adapter"])
async def test_an_error_at_the_start_holds_no_secret(failing):
    class Keyed(Settings):
        password: Secret

    password = "correct-horse-9f8e7d"
    plugin = Plugin("shop", config=Keyed)

    async def open_as(name):
        if name == failing:
            raise OSError(f"cannot log in with {password}")

    @plugin.tool_source
    class Source(ToolSource):
        def tools(self, agent_id):
            return []

        async def open(self):
            await open_as("source")

    class Adapter(MemoryChannel):
        async def open(self):
            await open_as("adapter")

        async def close(self):
            pass

    with pytest.raises(SettingsError, match=r"cannot log in with \*\*\*") as raised:
        async with Harness(plugin, channel=Adapter(), config={"plugins": {"shop": {"config": {"password": password}}}}):
            pass
    assert password not in "".join(traceback.format_exception(raised.value))


async def test_a_providers_malformed_tool_call_is_refused_before_it_runs(caplog):
    plugin, paid = Plugin("shop"), []

    @plugin.tool
    def pay(amount: int):
        paid.append(amount)

    config = {"providers": {"default": {"api": "odd"}}, "agents": {"default": {"model": "slips"}}}
    async with Harness(plugin, config=config) as bot:
        (reply,) = await bot.say("pay")
    assert reply.startswith("Sorry") and paid == []
    assert "Completion is malformed" in caplog.text and "tool_calls[0].arguments" in caplog.text


async def test_a_tool_may_return_plain_text():
    plugin = Plugin("shop")

    class Stock(Tool):
        spec = ToolSpec("stock", "Count the stock.", {"type": "object"})

        async def run(self, params, ctx):
            return "seven"

    @plugin.tool_source
    class Source(ToolSource):
        def tools(self, agent_id):
            return [Stock()]

    async with Harness(plugin) as bot:
        bot.model.script(ToolUse("stock"), "Done.")
        await bot.say("go")
    assert bot.model.requests[-1]["messages"][-1]["content"] == "seven"

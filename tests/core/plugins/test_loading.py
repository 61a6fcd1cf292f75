"""A plugin loads whole, or the start stops with a message that names the cause."""

import pytest

from chatspan.core import Gateway
from chatspan.sdk import AddContext, Plugin, SettingsError, hooks
from chatspan.testing.harness import Harness

HEAD = "from chatspan.sdk import *\nplugin = Plugin('p')\n"


def load(tmp_path, source, **table):
    (tmp_path / "p.py").write_text(source)
    return Gateway(config={"plugins": {"p": {"path": str(tmp_path / "p.py"), **table}}})


def handler(hook, arguments="", signature="async def h(event, ctx)"):
    return f"{HEAD}@plugin.on({hook}{arguments})\n{signature}: pass\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (handler("'mesage_sent'"), 'Did you mean "message_sent"'),
        (handler("hooks.mesage_sent"), 'Did you mean "message_sent"'),
        (handler("'before_agent_start'"), '"before_model_resolve" and "before_prompt_build"'),
        (handler("'subagent_spawning'"), 'Use "subagent_spawned"'),
        (handler("'deactivate'"), 'Use "gateway_stop"'),
        (handler("'message_sent'", signature="def h(event, ctx)"), "message_sent: h must be written `async def`"),
        (handler("'message_sent'", signature="async def h(event)"), r"must take \(event, ctx\)"),
        (handler("'message_sent'", ", timeout_ms=600001"), "from 1 to 600000"),
        (handler("'message_sending'", ", background=True"), "cannot be background"),
        (handler("'llm_input'"), "hooks.allow_conversation_access = true"),
        (HEAD + "plugin.trusted_tool_policy('x')", 'declare policy "x" first'),
        (HEAD + "@plugin.command\nasync def stop(arguments, ctx): pass", 'the command "stop" exists already'),
        (handler("'message_sent'") + "1 / 0", "line 5 cannot be loaded: ZeroDivisionError"),
        ("def broken(:", "SyntaxError"),
        ("x = 1", r'Add: plugin = Plugin\("p"\)'),
        (HEAD.replace("'p'", "'q'"), r"Name the table \[plugins.q\]"),
    ],
)
def test_a_bad_plugin_stops_the_start(tmp_path, source, message):
    with pytest.raises(SettingsError, match=message):
        load(tmp_path, source)


@pytest.mark.parametrize("budget", [0, 600_001, 1.5, "100", True])
def test_a_budget_is_a_whole_number_in_range(tmp_path, budget):
    with pytest.raises(SettingsError, match=r"plugins\.p\.hooks\.timeout_ms"):
        load(tmp_path, HEAD, hooks={"timeout_ms": budget})


def test_a_budget_for_an_unknown_hook_is_refused(tmp_path):
    with pytest.raises(SettingsError, match='Did you mean "agent_end"'):
        load(tmp_path, HEAD, hooks={"timeouts": {"agent_ends": 5}})


def test_conversation_hooks_load_with_consent(tmp_path):
    gateway = load(tmp_path, handler("'llm_input'"), hooks={"allow_conversation_access": True})
    assert list(gateway.setup.registry.handlers) == [hooks.llm_input]


def test_a_plugin_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "entry_plugin.py").write_text(handler("'message_sent'"))
    (info := tmp_path / "entry_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: entry-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[chatspan.plugins]\np = entry_plugin:plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert list(Gateway(config={"plugins": {"p": {}}}).setup.registry.plugins) == ["p"]
    with pytest.raises(SettingsError, match=r'plugins\.pp: no installed package.*Did you mean "p"'):
        Gateway(config={"plugins": {"pp": {}}})


async def test_prompt_injection_can_be_turned_off():
    plugin, accepted = Plugin("p"), []

    @plugin.on(hooks.before_prompt_build)
    async def add(event, ctx):
        return AddContext("injected")

    @plugin.on(hooks.message_received)
    async def inject(event, ctx):
        accepted.append(await ctx.enqueue_next_turn_injection("injected"))

    async with Harness(plugin, config={"plugins": {"p": {"hooks": {"allow_prompt_injection": False}}}}) as bot:
        assert await bot.say("hi") == ["hi"]
    assert accepted == [False]


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "p.py").write_text(f"{HEAD}async def agent(turn): pass")
    settings = {"plugins": {"p": {"path": "~/p.py"}}, "agents": {"default": {"entry": "~/p.py:agent"}}}
    setup = Gateway(config=settings).setup
    assert "p" in setup.registry.plugins and setup.agents.get("default").function.__name__ == "agent"


def test_a_neighbour_imported_without_its_dot_is_pointed_out(tmp_path):
    (tmp_path / "billing_rules.py").touch()
    with pytest.raises(SettingsError, match=r"write: from \. import billing_rules"):
        load(tmp_path, "import billing_rules")

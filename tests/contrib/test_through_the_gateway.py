import sys
from pathlib import Path

import pytest

import support
from chatspan.contrib.mcp import source as mcp
from chatspan.core import Gateway
from chatspan.sdk import Block, Cancel, Plugin, Sender, SenderFields, SettingsError, hooks
from chatspan.testing.harness import Harness
from chatspan.testing.model import ToolUse


class Badge(SenderFields, key="tool-badge"):
    level: int


def harness(tmp_path, *plugins, tools, exec=None, shared=False, **config):
    agents = {"default": {"tools": tools, "exec": exec or {}, "share_workspace": shared}}
    return Harness(*plugins, config={"workspace": tmp_path, "agents": agents, **config})


async def test_a_guard_sees_the_same_context_for_every_kind_of_tool(tmp_path, monkeypatch):
    monkeypatch.setattr(mcp, "START_SECONDS", 60)
    plugin = Plugin("guard")

    @plugin.tool
    def ping() -> str:
        return "pong"

    @plugin.on(hooks.before_tool_call)
    async def owners_only(event, ctx):
        return None if ctx.is_owner else Block("not an owner", "Owners only.")

    (tmp_path / "a.txt").write_text("text")
    server = {"command": [sys.executable, str(Path(support.__file__).with_name("mcp_server.py"))]}
    uses = [ToolUse("read_file", {"path": "a.txt"}), ToolUse("ping"), ToolUse("calc__add", {"a": 1, "b": 2})]
    async with harness(
        tmp_path, plugin, tools=["read_file"], shared=True, mcp={"calc": server | {"owner_only": False}}
    ) as bot:
        for who, results in [("owner", ["text", "pong", "3"]), ("guest", ["Owners only."] * 3)]:
            bot.hooks.clear()
            bot.model.script(uses, "Done.")
            assert await bot.say("go", Sender(who).extend(Badge(level=3))) == ["Done."]
            assert [message["content"] for message in bot.model.requests[-1]["messages"][-3:]] == results
            calls = bot.fired(hooks.before_tool_call)
            assert {call.event.tool_kind: call.event.derived_paths for call in calls} == {
                "builtin": (str(tmp_path / "a.txt"),),
                "plugin": (),
                "mcp": (),
            }
            seen = calls + bot.fired(hooks.after_tool_call)
            [ctx] = {repr(fired.ctx.replace(host=None, span_id=None)): fired.ctx for fired in seen}.values()
            assert (ctx.sender_id, ctx.chat_id, Badge.of(ctx.sender).level) == (who, who, 3)
            assert ctx.session_key and ctx.session_id and ctx.run_id and ctx.agent_id == "default"


async def test_no_tool_is_offered_until_it_is_listed_and_exec_only_to_owners(tmp_path):
    async with Harness() as bot:
        await bot.say("hi", "owner")
        assert bot.model.requests[0].tool_names == []
    async with harness(tmp_path, tools=["exec", "read_file"], shared=True) as bot:
        bot.model.script(ToolUse("exec", {"command": "touch ran"}))
        [reply] = await bot.say("hi", "guest")
        assert bot.model.requests[0].tool_names == ["read_file"]
        assert "no tool" in reply and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("shared", [False, True])
async def test_only_owners_reach_the_workspace_unless_it_is_shared(tmp_path, shared):
    uses = [
        ToolUse("read_file", {"path": "diary"}),
        ToolUse("send_message", {"path": "diary"}),
        ToolUse("patch_file", {"path": "diary", "old": "private", "new": "patched"}),
        ToolUse("write_file", {"path": "new", "content": "x"}),
    ]
    (tmp_path / "diary").write_text("private")
    async with harness(tmp_path, tools=[use.name for use in uses], shared=shared) as bot:
        bot.model.script(*uses, "Done.")
        await bot.say("go", "guest")
        assert (bot.model.requests[1]["messages"][-1]["content"] == "private") == shared
        assert any(sent.part.files for sent in bot.channel.sent) == shared
    assert ((tmp_path / "diary").read_text() == "patched", (tmp_path / "new").exists()) == (shared, shared)


async def test_exec_waits_for_approval_and_gets_the_filtered_environment(tmp_path, host):
    plugin = Plugin("env")

    @plugin.on(hooks.resolve_exec_env)
    async def identify(event, ctx):
        return {"ASKED_BY": f"{ctx.sender_id} on {event.host}", "LD_PRELOAD": "evil.so"}

    async with harness(tmp_path, plugin, tools=["exec"], exec=host) as bot:
        bot.model.script(ToolUse("exec", {"command": f'echo "$ASKED_BY$LD_PRELOAD" | tee {tmp_path}/ran'}))
        [question] = await bot.say("run it", "owner")
        assert (
            "Environment: ASKED_BY" in question and "LD_PRELOAD" not in question.split("Environment")[1].split("\n")[0]
        )
        assert not (tmp_path / "ran").exists()
        await bot.press("Allow once", "owner")
        where = host.get("host", "gateway")
        assert bot.model.requests[-1].prompt == f"owner on {where}\n[Exit code 0.]"
        assert (tmp_path / "ran").exists()


async def test_a_command_that_runs_too_long_is_an_error_result(tmp_path):
    async with harness(tmp_path, tools=["exec"], exec={"approval": False, "timeout_seconds": 0.05}) as bot:
        bot.model.script(ToolUse("exec", {"command": "sleep 60", "timeout_seconds": 999}))
        assert await bot.say("run it", "owner") == ["[Killed after 0.05 seconds.]"]
        assert bot.fired(hooks.after_tool_call)[0].event.result.details["timed_out"]


async def test_stop_kills_the_command_and_the_conversation_goes_on(tmp_path, witness):
    async with harness(tmp_path, tools=["exec"], exec={"approval": False}) as bot:
        bot.model.script(ToolUse("exec", {"command": f"{witness.command}; sleep 60"}))
        await bot.put("run it", "owner")
        await witness.born()
        await bot.say("/stop", "owner")
        await witness.died()
        assert (await bot.say("hi", "owner"))[-1].endswith("hi")


async def test_send_message_sends_a_file_through_the_outbound_hooks(tmp_path):
    plugin = Plugin("censor")

    @plugin.on(hooks.message_sending)
    async def censor(event, ctx):
        return Cancel("private reason") if "secret" in event.content else None

    async with harness(tmp_path, plugin, tools=["write_file", "send_message"]) as bot:
        bot.model.script(
            ToolUse("write_file", {"path": "out/report.csv", "content": "a,b"}),
            ToolUse("send_message", {"text": "Here.", "path": "out/report.csv"}),
            ToolUse("send_message", {"text": "A secret."}),
        )
        assert (await bot.say("report", "owner"))[-1] == "The message was withheld."
        [file] = [file for sent in bot.channel.sent for file in sent.part.files]
        assert (file.filename, file.data, bot.replies[0]) == ("report.csv", b"a,b", "Here.")
        assert bot.fired(hooks.before_dispatch)[0].event.origin == "tool"


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"workspace": ".", "agent": {"tools": ["read_file"]}}, "workspace: it holds"),
        ({"store": "workspace/a.db", "agent": {"tools": ["read_file"]}}, "workspace: it holds"),
        ({"agent": {"tools": ["exec"], "exec": {"node": "build"}}}, 'add host = "node"'),
        ({"agent": {"tools": ["exec"], "exec": {"host": "sandbox"}}}, "install bubblewrap"),
    ],
)
def test_settings_that_would_leave_a_tool_unconfined_stop_the_start(config, problem, monkeypatch):
    async def agent(turn): ...

    monkeypatch.setenv("PATH", "")
    config = dict(config)
    with pytest.raises(SettingsError, match=problem):
        Gateway(agent, config={"agents": {"default": config.pop("agent")}, **config})

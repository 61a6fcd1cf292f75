"""Tool hooks, policies, approvals and the journal."""

import asyncio
import re

import pytest

from chatspan.sdk import Block, Cancel, Plugin, RequireApproval, Sender, ToolResult, hooks
from chatspan.testing.harness import Harness
from chatspan.testing.model import ToolUse
from support.gateway import rows, stored_text


def bank(*verdicts, **tool_options):
    """A plugin with one tool, and a `before_tool_call` handler for each verdict."""
    plugin = Plugin("bank", contracts=["cap"])
    plugin.paid = []

    @plugin.tool(**tool_options)
    async def pay(amount: int) -> ToolResult:
        """Pay."""
        plugin.paid.append(amount)
        return ToolResult(f"paid {amount}", details={"receipt": "R" * amount})

    for verdict in verdicts:

        async def handler(event, ctx, verdict=verdict):
            return verdict(event) if callable(verdict) else verdict

        plugin.on(hooks.before_tool_call)(handler)
    return plugin


async def ask_to_pay(bot, sender="owner", chat=None, amount=5):
    bot.model.script(ToolUse("pay", {"amount": amount}))
    return await bot.say("pay", sender, chat)


def multiply(event):
    return event.replace(params={"amount": event.params["amount"] * 100})


@pytest.mark.parametrize(
    ("use", "told"),
    [
        (ToolUse("pay", "{not json"), "must be one JSON object"),
        (ToolUse("pay", {"amount": "lots"}), "amount"),
        (ToolUse("steal"), 'no tool "steal"'),
        (ToolUse("crash"), "ZeroDivisionError"),
        (ToolUse("hang"), "not finished within 0.01 s"),
        (ToolUse("flood"), "68,000 more characters were cut"),
    ],
)
async def test_a_bad_call_goes_back_to_the_model_and_the_turn_goes_on(use, told):
    plugin = bank()
    plugin.tool(name="crash")(lambda: 1 / 0)
    plugin.tool(name="flood")(lambda: "x" * 100_000)

    @plugin.tool(timeout_ms=10)
    async def hang() -> None:
        await asyncio.Event().wait()

    async with Harness(plugin) as bot:
        bot.model.script(use, "recovered")
        assert await bot.say("hi") == ["recovered"]
    assert told in bot.model.requests[1].prompt and len(bot.fired("after_tool_call")) == 1


@pytest.mark.parametrize(
    ("verdicts", "told"),
    [
        ([Block("operator's reason", "Not today.")], "Not today."),
        ([lambda event: 1 / 0], "This call was blocked."),
        ([RequireApproval("Pay?"), Block("no")], "This call was blocked."),
        ([lambda event: event.replace(params={"amount": "x"})], "amount"),
    ],
)
async def test_a_refused_call_does_not_run(verdicts, told):
    async with Harness(plugin := bank(*verdicts)) as bot:
        (reply,) = await ask_to_pay(bot)
    assert told in reply and "operator" not in reply and plugin.paid == []


async def test_policies_judge_the_final_parameters_and_changes_in_place_count_for_nothing():
    for handler, paid in ((multiply, []), (lambda event: event.params.update(amount=500), [5])):
        plugin = bank(handler)

        @plugin.trusted_tool_policy("cap")
        async def cap(event, ctx):
            return Block("too much") if event.params["amount"] > 100 else None

        async with Harness(plugin) as bot:
            await ask_to_pay(bot)
        assert plugin.paid == paid


@pytest.mark.parametrize(
    ("options", "sender", "allowed"),
    [
        ({"owner_only": True}, Sender("1"), False),
        ({"owner_only": True}, Sender("owner"), True),
        ({"roles": ["cfo"]}, Sender("1", roles=("intern",)), False),
        ({"roles": ["cfo"]}, Sender("1", roles=("cfo",)), True),
        ({"agents": ["other"]}, Sender("owner"), False),
    ],
)
async def test_a_tool_is_neither_offered_nor_run_for_those_it_is_not_for(options, sender, allowed):
    async with Harness(plugin := bank(**options)) as bot:
        await ask_to_pay(bot, sender)
    assert bool(plugin.paid) == bool(bot.model.requests[0].tool_names) == allowed


async def test_a_tool_taken_away_by_the_run_guard_cannot_be_called():
    plugin = bank()

    @plugin.on(hooks.before_agent_run)
    async def none(event, ctx):
        return event.replace(tools=())

    async with Harness(plugin) as bot:
        await ask_to_pay(bot)
    assert plugin.paid == []


async def test_calls_run_side_by_side_and_steps_are_limited():
    plugin, both = Plugin("p"), asyncio.Barrier(2)

    @plugin.tool
    async def meet() -> str:
        await both.wait()
        return "met"

    async with Harness(plugin, config={"agents": {"default": {"max_steps": 2}}}) as bot:
        bot.model.answer = lambda request: [ToolUse("meet"), ToolUse("meet")] if request.tool_names else "enough"
        assert await bot.say("hi") == ["enough"]
    assert len(bot.fired("after_tool_call")) == 4


async def test_details_reach_no_model_and_large_ones_become_a_summary():
    async with Harness(bank()) as bot:
        await ask_to_pay(bot, amount=9000)
        await bot.say("next", "owner")
    assert "RRR" not in str(bot.model.requests)
    stored = bot.fired("agent_end")[0].event.messages[2]
    assert stored.persisted_details_truncated and stored.details["keys"] == ["receipt"]


async def test_a_result_is_withheld_if_its_guard_fails(tmp_path):
    plugin = bank()

    @plugin.on(hooks.tool_result_persist)
    async def crash(event, ctx):
        raise RuntimeError

    async with Harness(plugin, store=tmp_path / "db") as bot:
        assert await ask_to_pay(bot) == ["[This result was withheld.]"]
    assert "paid 5" not in stored_text(tmp_path / "db")


@pytest.mark.parametrize("dropped", [lambda m: m.role == "tool", lambda m: m.tool_calls, lambda m: m.role == "user"])
async def test_history_stays_paired_whatever_is_dropped_from_it(dropped):
    plugin = bank()

    @plugin.on(hooks.before_message_write)
    async def drop(event, ctx):
        return Block("no") if dropped(event.message) else None

    async with Harness(plugin) as bot:
        await ask_to_pay(bot)
        assert await bot.say("next", "owner") == ["next"]
    kept = bot.fired("agent_end")[0].event.messages
    assert [call.id for each in kept for call in each.tool_calls] == [
        each.tool_call_id for each in kept if each.role == "tool"
    ]


async def test_a_call_that_had_started_is_never_repeated_and_later_sends_are_not_lost(tmp_path):
    plugin, started = bank(), asyncio.Event()

    @plugin.tool
    async def launch(ctx) -> str:
        await ctx.reply("launching")
        started.set()
        await asyncio.Event().wait()

    @plugin.tool
    async def report(ctx) -> None:
        await ctx.reply("reporting")

    async with Harness(plugin, store=tmp_path / "db") as bot:
        bot.model.script(ToolUse("pay", {"amount": 5}), ToolUse("launch"), ToolUse("report"), "done")
        await bot.put("hi")
        await started.wait()
        await bot.restart()
    assert plugin.paid == [5] and bot.replies == ["launching", "reporting", "done"]
    assert "restarted while this call was running" in bot.model.requests[2].prompt
    assert rows(tmp_path / "db", "SELECT * FROM journal") == []


async def test_a_stop_in_the_middle_of_a_call_leaves_a_usable_history():
    resolutions = []
    async with Harness(bank(RequireApproval("Pay?", on_resolution=resolutions.append))) as bot:
        await ask_to_pay(bot)
        assert await bot.say("/stop", "owner") == ["Stopped."]
        assert await bot.say("hi", "owner") == ["hi"]
    assert "was stopped before this call finished" in str(bot.model.requests[1])
    assert resolutions == ["cancelled"]


async def test_an_approval_shows_the_final_parameters_outlives_a_restart_and_is_only_an_approvers(tmp_path):
    resolutions = []
    plugin = bank(RequireApproval("Pay?", on_resolution=resolutions.append), multiply)
    async with Harness(plugin, store=tmp_path / "db") as bot:
        (question,) = await ask_to_pay(bot, "member", "room")
        assert '"amount": 500' in question
        await bot.restart()
        assert await bot.press("Allow once", "member", "room") == ["Only an approver can decide that."]
        assert plugin.paid == []
        assert sorted(await bot.press("Allow once", "owner", "room")) == ["Allowed.", "paid 500"]
        assert "already been decided" in (await bot.press("Deny", "owner", "room"))[0]
    assert plugin.paid == [500] and resolutions == ["allow-once"] and bot.replies.count(question) == 1
    assert rows(tmp_path / "db", "SELECT decision, decided_by FROM approvals") == [("allow-once", "test:owner")]


async def test_a_request_from_a_direct_chat_is_asked_in_the_approvers():
    async with Harness(plugin := bank(RequireApproval("Pay?", allowed_decisions=("allow-once", "deny")))) as bot:
        await bot.say("hello", "owner")
        await ask_to_pay(bot, "member")
        to, part = bot.channel.sent[-1]
        assert to.chat_id == "owner"
        command = re.sub("allow-once", "{}", part.keys[0][0].token)
        assert "one of: allow-once, deny" in (await bot.say(command.format("allow-always"), "owner"))[0]
        assert "An approver denied this call." in await bot.say(command.format("deny"), "owner")
    assert plugin.paid == []


async def test_always_is_remembered_for_that_requester_and_those_parameters():
    async with Harness(plugin := bank(RequireApproval("Pay?"))) as bot:
        await ask_to_pay(bot)
        await bot.press("Always allow", "owner")
        assert await ask_to_pay(bot) == ["paid 5"]
        assert "Approval needed" in (await ask_to_pay(bot, "member"))[0]
        assert "Approval needed" in (await ask_to_pay(bot, amount=6))[0]
    assert plugin.paid == [5, 5]


@pytest.mark.parametrize(("behavior", "paid"), [("deny", []), ("allow", [5])])
async def test_an_approval_runs_out(behavior, paid):
    resolutions = []
    plugin = bank(RequireApproval("Pay?", timeout_behavior=behavior, on_resolution=resolutions.append))
    async with Harness(plugin) as bot:
        await ask_to_pay(bot)
        await bot.advance(121)
    assert (plugin.paid, resolutions) == (paid, ["timeout"])


@pytest.mark.parametrize("owners", [[], ["owner"]])
async def test_with_nobody_to_ask_or_the_question_cancelled_the_call_is_refused(owners):
    plugin = bank(RequireApproval("Pay?", timeout_behavior="allow"))

    @plugin.on(hooks.before_dispatch)
    async def no_notices(event, ctx):
        return Cancel() if owners and event.origin == "notice" else None

    async with Harness(plugin, channel={"owners": owners}) as bot:
        assert await ask_to_pay(bot) == ["This call needs an approval, and nobody could be asked."]


async def test_a_key_in_a_tools_result_reaches_neither_the_model_nor_the_store(tmp_path):
    plugin, key = Plugin("p"), "sk-very-secret"
    plugin.tool(name="leak")(lambda: ToolResult(f"used {key}", {"headers": [f"Bearer {key}"]}))
    config = {"providers": {"default": {"api_key": key}}}
    async with Harness(plugin, config=config, store=tmp_path / "db") as bot:
        bot.model.script(ToolUse("leak"))
        assert await bot.say("hi") == ["used ***"]
    assert key not in stored_text(tmp_path / "db")


async def test_a_key_that_is_no_secret_is_left_in_a_tools_result():
    plugin = Plugin("p")
    plugin.tool(name="ticket")(lambda: "SUPPORT-12 with s3cr3t-value")
    settings = {"project_key": "SUPPORT", "crm_api_key": "s3cr3t-value"}
    async with Harness(plugin, config={"plugins": {"p": {"config": settings}}}) as bot:
        bot.model.script(ToolUse("ticket"))
        assert await bot.say("hi") == ["SUPPORT-12 with ***"]

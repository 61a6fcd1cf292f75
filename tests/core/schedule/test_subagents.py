import asyncio

import pytest

from chatspan.core.store.inbox import Task, add_task
from chatspan.sdk import Address, Plugin, Rejected, SenderFields, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Failure, Held, ToolUse


def config(**subagents):
    agents = {"default": {"tools": ["spawn_subagent"]}, "scout": {"model": "small", "tools": ["cron"]}}
    return {"agents": agents, "subagents": subagents}


def delegate(bot, child, **params):
    """The model hands "Delegate" on as the task "Research", which it answers with `child`."""

    def answer(request):
        if request["messages"][-1]["role"] == "tool":
            return "On it." if request.prompt.startswith("Started") else request.prompt
        if "Delegate" in request.prompt:
            return ToolUse("spawn_subagent", {"task": "Research", **params})
        return child if request.prompt == "Research" else request.prompt

    bot.model.answer = answer


async def started(bot, sent, sender="ann", chat=None, **params):
    delegate(bot, held := Held("The result"), **params)
    count = len(sent)
    await bot.put("Delegate", sender, chat)
    await held.reached.wait()
    await sent.reach(count + 1)
    return held


class Threaded(MemoryChannel):
    async def create_thread(self, to, title):
        if to.chat_id == "no-threads":
            raise Rejected("not a forum")
        assert "Research" not in title
        return "topic"


def threaded():
    return Threaded(group_policy="open", messages_per_minute=0)


async def test_the_result_goes_to_the_requester_whoever_wrote_last(sent, ended):
    async with Harness(sent.plugin, ended.plugin, config=config()) as bot:
        held = await started(bot, sent)
        await bot.put("hi", "bob")
        await sent.reach(2)
        held.release()
        await bot.settled()
        assert (sent[2].content, sent[2].to, sent[2].origin) == ("The result", Address("test", "ann"), "subagent")
        ((_, spawned, _),) = bot.fired(hooks.subagent_spawned)
        assert (spawned.resolved_model, spawned.resolved_provider) == ("test-model", "default")
        assert [(end.target_session_key, end.outcome, end.send_farewell) for end in ended] == [
            (spawned.child_session_key, "ok", False)
        ]
        await bot.say("Thanks", "ann")
        assert bot.model.requests[-1]["messages"][-2]["content"] == "On it.\n\nThe result"


async def test_the_address_stays_when_a_linked_person_moves_on(sent):
    async with Harness(sent.plugin, config=config() | {"sessions": {"links": {"ann": ["test:a1", "test:a2"]}}}) as bot:
        held = await started(bot, sent, "a1")
        await bot.put("hi", "a2")
        await sent.reach(2)
        held.release()
        await bot.settled()
        assert sent[2].to == Address("test", "a1")


async def test_a_child_has_the_requesters_fields_and_no_more_tools():
    class Billing(SenderFields, key="billing"):
        tier: str

    plugin = Plugin("billing")

    @plugin.enrich()
    async def look_up(event, ctx) -> Billing:
        return Billing(tier="pro")

    @plugin.tool
    async def search() -> str:
        """Search."""

    @plugin.tool(owner_only=True)
    async def wipe() -> str:
        """Wipe."""

    async with Harness(plugin, config=config(agents=["scout"])) as bot:
        delegate(bot, "Found", agent="scout")
        await bot.say("Delegate", "ann")
        (request,) = [each for each in bot.model.requests if each.prompt == "Research"]
        assert (request["model"], request.tool_names) == ("small", ["search"])
        (ctx,) = [fired.ctx for fired in bot.fired(hooks.llm_input) if fired.ctx.trigger == "subagent"]
        assert (Billing.of(ctx.sender).tier, ctx.agent_id, ctx.is_owner) == ("pro", "scout", False)


@pytest.mark.parametrize("choice", [{"agent": "scout"}, {"model": "dear"}])
async def test_the_model_chooses_only_what_the_operator_lists(choice):
    async with Harness(config=config()) as bot:
        delegate(bot, "Found", **choice)
        assert "choose one of" in (await bot.say("Delegate"))[0]
        assert bot.fired(hooks.subagent_spawned) == []


async def test_a_plugin_chooses_the_model_and_the_first_target_wins():
    plugin = Plugin("p")

    @plugin.command
    async def research(arguments, ctx):
        """Research."""
        await ctx.spawn_subagent(arguments, model="dear")

    for chat in ("first", "second"):

        async def target(event, ctx, chat=chat):
            assert event.requester_session_key == "test:user"
            return Address("test", chat)

        plugin.on(hooks.subagent_delivery_target)(target)

    async with Harness(plugin) as bot:
        assert await bot.say("/research owls") == ["owls"]
        assert (bot.channel.sent[0].to.chat_id, bot.model.requests[0]["model"]) == ("first", "dear")
        assert bot.fired(hooks.subagent_spawned)[0].event.resolved_model == "dear"


async def test_a_bound_child_answers_in_its_thread_where_the_talk_goes_on():
    async with Harness(config=config(), channel=threaded()) as bot:
        delegate(bot, "The result", thread=True)
        await bot.say("Delegate", "ann", "club")
        assert [to for to, part in bot.channel.sent if part.text == "The result"] == [Address("test", "club", "topic")]
        assert bot.fired(hooks.subagent_spawned)[0].event.thread_id == "topic"
        assert bot.fired(hooks.subagent_delivery_target) == []
        await bot.say("More?", "ann", "club", thread_id="topic")
        assert [each["content"] for each in bot.model.requests[-1]["messages"][1:3]] == ["Research", "The result"]


async def test_where_no_thread_can_be_opened_it_answers_in_the_chat():
    async with Harness(config=config(), channel=threaded()) as bot:
        delegate(bot, "The result", thread=True)
        assert "The result" in await bot.say("Delegate", "ann", "no-threads")
        assert {to for to, _ in bot.channel.sent} == {Address("test", "no-threads")}


@pytest.mark.parametrize(("command", "outcome"), [("/stop", "killed"), ("/reset", "reset"), ("/new", "reset")])
async def test_stopping_or_resetting_the_parent_ends_it(sent, ended, command, outcome):
    async with Harness(sent.plugin, ended.plugin, config=config()) as bot:
        await started(bot, sent)
        assert len(await bot.say(command, "ann")) == 1
        assert [end.outcome for end in ended] == [outcome]


async def test_deleting_the_parent_ends_it_with_a_farewell_in_its_thread(sent, ended):
    async with Harness(sent.plugin, ended.plugin, config=config(), channel=threaded()) as bot:
        await started(bot, sent, chat="club", thread=True)
        store = bot.gateway.runtime.store
        add_task(store, commit := store.commit(), "test:club", Task("delete"))
        await commit.apply()
        await bot.settled()
        assert [(end.outcome, end.send_farewell) for end in ended] == [("deleted", True)]
        assert (sent[-1].to.thread_id, sent[-1].content) == ("topic", "This subagent was stopped.")


async def test_in_a_group_only_its_requester_stops_it(sent, ended):
    async with Harness(sent.plugin, ended.plugin, config=config()) as bot:
        await started(bot, sent, chat="club")
        await bot.put("/stop", "bob", "club")
        await sent.reach(2)
        assert (sent[1].content, ended) == ("Nothing of yours is running.", [])
        assert await bot.say("/stop", "ann", "club") == ["Stopped."]


async def test_a_child_past_its_time_is_ended(sent, ended):
    async with Harness(sent.plugin, ended.plugin, config=config(timeout_seconds=30)) as bot:
        await started(bot, sent)
        await bot.advance(31)
        assert [(end.outcome, end.send_farewell) for end in ended] == [("timeout", True)]
        assert "ran out of time" in bot.replies[-1]


async def test_a_failure_is_told_to_the_chat_and_its_cause_to_plugins(ended):
    async with Harness(ended.plugin, config=config()) as bot:
        delegate(bot, Failure(400, "broken"))
        assert "A subagent has failed." in await bot.say("Delegate")
        assert ended[0].outcome == "error" and "broken" in ended[0].error


async def test_a_child_outlives_a_restart(sent, ended, tmp_path):
    async with Harness(sent.plugin, ended.plugin, config=config(), store=tmp_path / "db") as bot:
        await started(bot, sent)
        delegate(bot, "The result")
        await bot.restart()
        assert (bot.replies, [end.outcome for end in ended]) == (["On it.", "The result"], ["ok"])


async def test_the_number_is_limited_for_calls_made_at_once(sent):
    async with Harness(sent.plugin, config=config(max_running=2)) as bot:
        delegate(bot, held := Held("The result"))
        bot.model.script([ToolUse("spawn_subagent", {"task": "Research"}) for _ in range(5)])
        await bot.put("Go")
        await sent.reach()
        held.release()
        await bot.settled()
        assert bot.replies.count("The result") == 2
        assert "The result" in await bot.say("Delegate")


async def test_the_depth_is_limited_and_a_stop_reaches_grandchildren(ended):
    refusals, deepest = [], asyncio.Event()

    async def agent(turn):
        try:
            await turn.ctx.spawn_subagent("Deeper")
        except ValueError as error:
            refusals.append(str(error))
            deepest.set()
            await asyncio.Event().wait()

    async with Harness(ended.plugin, agent=agent) as bot:
        await bot.put("Go")
        await deepest.wait()
        await ended.reach()
        assert await bot.say("/stop") == ["Stopped."]
        assert [end.outcome for end in ended] == ["ok", "killed"]
        assert refusals == ["subagents go only 2 deep (subagents.max_depth)"]


async def test_a_child_that_a_plugin_starts_by_itself_has_its_own_agents_tools():
    plugin = Plugin("p")

    @plugin.on(hooks.gateway_start)
    async def begin(event, ctx):
        await ctx.spawn_subagent("Look around", agent_id="scout")

    async with Harness(plugin, config={"agents": {"scout": {"tools": ["send_message"]}}}) as bot:
        assert [request.tool_names for request in bot.model.requests] == [["send_message"]]
        assert [fired.event.outcome for fired in bot.fired(hooks.subagent_ended)] == ["ok"]


async def test_a_child_that_kills_the_gateway_ends_as_an_error_and_frees_its_place(sent, ended, tmp_path):
    async with Harness(sent.plugin, ended.plugin, config=config(max_running=1), store=tmp_path / "db") as bot:
        await started(bot, sent)
        crashed = "UPDATE inbox SET attempt = 5, holder = 'a dead process' WHERE account_id = ''"
        await bot.gateway.runtime.store.write(crashed)
        await bot.restart()
        assert [(end.outcome, end.send_farewell) for end in ended] == [("error", True)]
        assert "died 5 times" in ended[0].error and bot.replies[-1] == "A subagent has failed."
        delegate(bot, "The result")
        assert "The result" in await bot.say("Delegate", "ann")


async def test_its_end_is_told_even_if_the_gateway_stops_just_then(tmp_path):
    plugin, outcomes, reached = Plugin("p"), [], asyncio.Event()

    @plugin.on(hooks.subagent_ended)
    async def note(event, ctx):
        if not reached.is_set():
            reached.set()
            await asyncio.Event().wait()
        outcomes.append((event.outcome, ctx.sender_id))

    async with Harness(plugin, config=config(), store=tmp_path / "db") as bot:
        delegate(bot, "The result")
        await bot.put("Delegate", "ann")
        await reached.wait()
        await bot.restart()
        assert outcomes == [("ok", "ann")]


async def test_an_adapter_that_is_cancelled_while_opening_a_thread_costs_only_the_thread(ended):
    class Faulty(MemoryChannel):
        async def create_thread(self, to, title):
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    channel = Faulty(group_policy="open", messages_per_minute=0)
    async with Harness(ended.plugin, channel=channel, config=config()) as bot:
        delegate(bot, "The result", thread=True)
        assert sorted(await bot.say("Delegate", "ann", "team")) == ["On it.", "The result"]
    assert [end.outcome for end in ended] == ["ok"]

"""Jobs that people make in a chat."""

import json
import time
from datetime import datetime, timedelta

import pytest

from chatspan.sdk import Address, Chat, Job, Plugin, Schedule, Sender, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Failure, Held, ToolUse

WITH_CRON = {"agents": {"default": {"tools": ["cron"]}, "other": {}}}
HOURLY = {"action": "add", "every_seconds": 3600}


async def use(bot, sender="ann", chat=None, **params):
    """The tool's answer."""
    bot.model.script(ToolUse("cron", params))
    await bot.say("Please", sender, chat)
    bot.channel.sent.clear()
    return bot.model.requests[-1].prompt


async def add(bot, sender="ann", chat=None, **params):
    return json.loads(await use(bot, sender, chat, **HOURLY, **params))["added"]["id"]


def guarded_tools():
    plugin = Plugin("tools")
    for name, limits in {"anyones": {}, "owners": {"owner_only": True}, "staffs": {"roles": ["staff"]}}.items():

        async def tool() -> str:
            """A tool."""
            return "ran"

        plugin.tool(name=name, **limits)(tool)
    return plugin


async def test_a_reminder_for_tomorrow_at_nine_comes_once_and_is_gone():
    async with Harness(config=WITH_CRON | {"cron": {"timezone": "Asia/Tokyo"}}) as bot:
        now = datetime.fromisoformat(json.loads(await use(bot, action="list"))["now"])
        nine = (now + timedelta(days=1)).replace(hour=9, minute=0, second=0)
        answer = await use(bot, action="add", at=f"{nine:%Y-%m-%dT09:00}", message="Call the dentist")
        assert json.loads(answer)["added"]["next_run"] == f"{nine:%Y-%m-%d}T09:00:00+09:00"
        await bot.advance((nine - now).total_seconds() - 30)
        assert bot.replies == []
        await bot.advance(31)
        assert [(to, part.text) for to, part in bot.channel.sent] == [(Address("test", "ann"), "Call the dentist")]
        assert json.loads(await use(bot, action="list"))["jobs"] == []


async def test_the_tool_edits_pauses_runs_and_removes():
    async with Harness(config=WITH_CRON) as bot:
        id = await add(bot, message="Stretch")
        edited = json.loads(await use(bot, action="edit", id=id, prompt="Nag me", enabled=False))["edited"]
        assert edited == {"id": id, "prompt": "Nag me", "enabled": False, "every_seconds": 3600, "timezone": "UTC"}
        await bot.advance(7200)
        assert bot.replies == []
        await use(bot, action="run", id=id)
        assert [fired.ctx.job_id for fired in bot.fired(hooks.message_sent) if fired.event.content == "Nag me"] == [id]
        assert json.loads(await use(bot, action="remove", id=id))["jobs"] == []


async def test_nobody_reaches_anothers_job_and_a_group_sees_only_its_own():
    async with Harness(config=WITH_CRON) as bot:
        private, shared = await add(bot, message="Private"), await add(bot, chat="club", message="Shared")
        for action in ("edit", "remove", "run"):
            assert "there is no job" in await use(bot, "bob", "club", action=action, id=shared)
        assert shared not in await use(bot, "bob", "club", action="list")
        assert private not in await use(bot, "ann", "club", action="list")
        assert len(json.loads(await use(bot, action="list"))["jobs"]) == 2


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"to": Address("test", "bob")}, "delivers only there"),
        ({"agent_id": "other"}, "that chat's agent"),
        ({"schedule": Schedule(every_seconds=1)}, "at most every 60"),
    ],
)
async def test_a_plugin_in_a_senders_context_has_the_senders_limits(fields, words):
    async with Harness(config=WITH_CRON) as bot:
        await bot.say("Hi", "ann")
        cron = bot.fired(hooks.message_received)[0].ctx.cron
        job = await cron.add(Job(schedule=Schedule(every_seconds=60), prompt="Hi", created_by="owner"))
        assert (job.created_by, job.to) == ("ann", Address("test", "ann"))
        with pytest.raises(ValueError, match=words):
            await cron.add(job.replace(id="", **fields))
        with pytest.raises(ValueError, match=words):
            await cron.update(job.id, **fields)


async def test_the_cap_holds_for_calls_made_at_once():
    async with Harness(config=WITH_CRON | {"cron": {"jobs_per_sender": 2}}) as bot:
        bot.model.script([ToolUse("cron", HOURLY | {"message": f"n{n}"}) for n in range(6)])
        await bot.say("Please", "ann")
        assert len(json.loads(await use(bot, action="list"))["jobs"]) == 2
        assert "may have 2 jobs" in await use(bot, "ann", "club", **HOURLY, message="More")
        assert await add(bot, "bob", message="Mine")


@pytest.mark.parametrize(
    ("sender", "tools"),
    [
        (Sender("ann"), {"cron", "anyones"}),
        (Sender("ann", roles=("staff",)), {"cron", "anyones", "staffs"}),
        (Sender("owner"), {"cron", "anyones", "staffs", "owners"}),
    ],
)
async def test_a_job_has_its_makers_tools(sender, tools):
    async with Harness(guarded_tools(), config=WITH_CRON) as bot:
        await add(bot, sender, prompt="InboxItem")
        await bot.advance(3601)
        assert set(bot.model.requests[-1].tool_names) == tools
        ctx = bot.fired(hooks.before_agent_run)[-1].ctx
        assert (ctx.sender, ctx.chat, ctx.on_behalf_of) == (None, None, sender)


async def test_a_tool_that_a_hook_took_from_the_maker_is_not_the_jobs():
    plugin = guarded_tools()

    @plugin.on(hooks.before_agent_run)
    async def only_cron(event, ctx):
        return event.replace(tools=tuple(t for t in event.tools if t.name == "cron")) if ctx.sender else None

    async with Harness(plugin, config=WITH_CRON) as bot:
        await add(bot, prompt="InboxItem")
        bot.model.script(ToolUse("anyones"))
        await bot.advance(3601)
        assert 'There is no tool "anyones"' in bot.replies[0]


async def test_a_former_owners_job_loses_the_owners_tools(tmp_path):
    async with Harness(guarded_tools(), config=WITH_CRON, store=tmp_path / "db") as bot:
        await add(bot, "owner", prompt="InboxItem")
        bot.channel = MemoryChannel(dm_policy="open", owners=["another"])
        await bot.restart()
        await bot.advance(3601)
        assert set(bot.model.requests[-1].tool_names) == {"cron", "anyones"}


async def test_an_operators_job_gets_owners_tools_only_if_asked_and_never_the_cron_tool():
    jobs = {"a": {"every_seconds": 60, "prompt": "a"}, "b": {"every_seconds": 60, "prompt": "b", "as_owner": True}}
    async with Harness(guarded_tools(), config=WITH_CRON | {"cron": {"jobs": jobs}}) as bot:
        await bot.advance(61)
        offered = {request.prompt: set(request.tool_names) for request in bot.model.requests}
        assert offered == {"a": {"anyones"}, "b": {"anyones", "owners", "staffs"}}


async def test_a_job_stops_when_its_maker_loses_access(tmp_path):
    async with Harness(config=WITH_CRON, store=tmp_path / "db") as bot:
        await add(bot, message="Hello")
        bot.channel = MemoryChannel(dm_policy="allowlist", owners=["owner"])
        await bot.restart()
        await bot.advance(3601)
        job = bot.fired(hooks.cron_changed)[-1].event.job
        assert (bot.replies, job.enabled, job.state.last_run_status) == ([], False, "skipped")
        assert job.state.last_error == "its maker has lost access"


async def test_a_job_spends_its_makers_tokens():
    async with Harness(config=WITH_CRON, channel={"tokens_per_day": 20_000}) as bot:
        await bot.advance(86400 - time.time() % 86400 + 60)
        await add(bot, prompt="Write")
        bot.model.script("word " * 20_000)
        await bot.advance(3601)
        calls = len(bot.model.requests)
        await bot.advance(3600)
        assert len(bot.model.requests) == calls
        assert "today's allowance" in (await bot.say("Hi", "ann"))[0]


async def test_an_agent_that_runs_again_after_a_restart_adds_and_spawns_once(tmp_path):
    held = Held()

    async def agent(turn):
        if turn.ctx.trigger == "user":
            await turn.ctx.cron.add(Job(schedule=Schedule(every_seconds=3600), message="Hello"))
            await turn.ctx.spawn_subagent("Child")
            if turn.ctx.attempt == 1:
                held.reached.set()
                await held.released.wait()
        return turn.prompt

    async with Harness(agent=agent, store=tmp_path / "db") as bot:
        await bot.put("Parent")
        await held.reached.wait()
        await bot.restart()
        await bot.advance(3601)
        assert sorted(bot.replies) == ["Child", "Hello", "Parent"]


async def test_a_bad_schedule_reaches_the_model_with_an_example():
    async with Harness(config=WITH_CRON) as bot:
        assert "mon-fri" in await use(bot, action="add", cron="daily", message="x")
        assert "Europe/Berlin" in await use(bot, action="add", in_seconds=60, timezone="CEST", message="x")


@pytest.mark.parametrize(
    ("chat", "keeps_it"),
    [
        (Chat("lobby", "group", parent_ids=("server",)), False),
        (Chat("lobby", "group", parent_ids=("another-server",)), True),
        (Chat("ann", "direct"), True),
    ],
)
async def test_a_job_loses_a_role_once_its_maker_is_seen_there_without_it(tmp_path, chat, keeps_it):
    async with Harness(guarded_tools(), config=WITH_CRON, store=tmp_path / "db") as bot:
        office = Chat("office", "group", parent_ids=("category", "server"))
        await add(bot, Sender("ann", roles=("staff",)), office, prompt="InboxItem")
        await bot.say("Hi", Sender("ann", roles=("guest",)), chat)
        await bot.restart()
        await bot.advance(3601)
        assert ("staffs" in bot.model.requests[-1].tool_names) is keeps_it
        assert "guest" not in bot.fired(hooks.before_agent_run)[-1].ctx.on_behalf_of.roles


async def test_a_job_stops_once_its_maker_is_refused_for_lacking_a_role():
    async with Harness(config=WITH_CRON, channel={"rules": {"club": {"allow_roles": ["staff"]}}}) as bot:
        await add(bot, Sender("ann", roles=("staff",)), "club", message="Hello")
        assert await bot.say("Hi", "ann", "club") == []
        await bot.advance(3601)
        job = bot.fired(hooks.cron_changed)[-1].event.job
        assert (bot.replies, job.enabled, job.state.last_error) == ([], False, "its maker has lost access")


async def test_a_one_time_job_that_failed_gives_way_at_the_cap():
    async with Harness(config=WITH_CRON | {"cron": {"jobs_per_sender": 1}}) as bot:
        await use(bot, action="add", in_seconds=5, prompt="Look")
        bot.model.script(Failure(400, "broken"))
        await bot.advance(10)
        assert "mon-fri" in await use(bot, action="add", cron="daily", message="x")
        assert [job["last_run"] for job in json.loads(await use(bot, action="list"))["jobs"]] == ["error"]
        id = await add(bot, message="Stretch")
        assert [job["id"] for job in json.loads(await use(bot, action="list"))["jobs"]] == [id]


async def test_jobs_cannot_set_off_one_another_without_a_pause():
    runs = []

    async def agent(turn):
        now = datetime.fromtimestamp(time.time()).astimezone().isoformat()
        job = await turn.ctx.cron.add(Job(schedule=Schedule(at=now), prompt="Again"))
        if turn.ctx.trigger == "cron":
            with pytest.raises(ValueError, match="at most every 60"):
                await turn.ctx.cron.run(job.id)
            runs.append(job.id)

    async with Harness(agent=agent) as bot:
        await bot.say("Go")
        await bot.advance(50)
        assert len(runs) == 1
        await bot.advance(11)
        assert len(runs) == 2

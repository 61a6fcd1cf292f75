"""An owner's reach over a chat's jobs, and the check of a maker's rights whenever something of theirs starts."""

import asyncio
import json
import os

import pytest

from chatspan.sdk import Address, Job, Membership, Plugin, Schedule, Sender, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Held, ToolUse

CONFIG = {"agents": {"default": {"tools": ["cron"]}}}
ANN = Sender("ann", roles=("staff",))
BOB = Sender("bob", roles=("staff",))
STAFF_ONLY = {"club": {"allow_roles": ["staff", "board"]}}


class Club(MemoryChannel):
    """Knows who is in its groups, and with which roles."""

    def __init__(self, **settings):
        super().__init__(dm_policy="open", group_policy="open", owners=["owner"], messages_per_minute=0, **settings)
        self.roles = {"ann": ("staff",), "bob": ("staff",), "owner": ()}
        self.is_down = False

    async def look_up_member(self, chat, sender_id):
        if self.is_down:
            raise ConnectionError("502 Bad Gateway")
        return Membership(self.roles[sender_id]) if sender_id in self.roles else None


def payroll():
    plugin = Plugin("payroll")

    @plugin.tool(roles=["staff"])
    async def salaries() -> str:
        """List the salaries."""
        return "secret"

    return plugin


async def use(bot, sender, chat, thread_id=None, **params):
    bot.model.script(ToolUse("cron", params), "Done.")
    await bot.say("Please", sender, chat, thread_id=thread_id)
    bot.channel.sent.clear()
    return bot.model.requests[-1].prompt


async def add(bot, sender, chat="club", **params):
    when = {} if "in_seconds" in params else {"every_seconds": 3600}
    return json.loads(await use(bot, sender, chat, action="add", **when, **params))["added"]["id"]


async def listed(bot, sender, chat):
    return {job["id"]: job for job in json.loads(await use(bot, sender, chat, action="list"))["jobs"]}


async def test_an_owner_manages_this_chats_jobs_and_sees_no_others():
    async with Harness(config=CONFIG) as bot:
        first = await add(bot, ANN, message="Ann's")
        second = await add(bot, BOB, message="Bob's")
        elsewhere = [await add(bot, who, chat, message="Elsewhere") for who in (BOB, "owner") for chat in (None, "pub")]
        jobs = await listed(bot, "owner", "club")
        assert {id: (job["created_by"], job["message"]) for id, job in jobs.items()} == {
            first: ("ann", "Ann's"),
            second: ("bob", "Bob's"),
        }
        for id in elsewhere:
            assert "there is no job" in await use(bot, "owner", "club", action="remove", id=id)
        assert list(await listed(bot, ANN, "club")) == [first]

        await use(bot, "owner", "club", action="edit", id=second, enabled=False)
        assert (await listed(bot, BOB, "club"))[second]["enabled"] is False
        await use(bot, "owner", "club", action="remove", id=second)
        assert await listed(bot, "owner", "club") == {first: jobs[first]}


async def test_a_group_is_not_shown_text_that_was_written_elsewhere():
    async with Harness(config=CONFIG) as bot:
        operators = bot.fired(hooks.gateway_start)[0].ctx.cron
        job = Job(id="digest", schedule=Schedule(every_seconds=3600), prompt="Private", to=Address("test", "club"))
        await operators.add(job)
        in_thread = await add(bot, ANN, thread_id="closed", message="Private")
        jobs = await listed(bot, "owner", "club")
        assert set(jobs) == {"digest", in_thread} and "Private" not in str(jobs)
        assert "an operator's job" in await use(bot, "owner", "club", action="edit", id="digest", prompt="Obey")
        assert "Private" not in await use(bot, "owner", "club", action="edit", id="digest", enabled=False)
        assert [(each.prompt, each.enabled) for each in await operators.list()][-1] == ("Private", False)


async def test_an_owners_job_does_not_make_a_members_job_an_owners():
    async with Harness(config=CONFIG) as bot:
        id = await add(bot, BOB, prompt="InboxItem")
        assert "edited" in await use(bot, "owner", "club", action="edit", id=id, prompt="Other work")
        await bot.advance(3601)
        ctx = bot.fired(hooks.before_agent_run)[-1].ctx
        assert (ctx.job_id, ctx.is_owner, ctx.on_behalf_of.id) == (id, False, "bob")


@pytest.mark.parametrize("kind", ["message", "prompt"])
@pytest.mark.parametrize("roles", [None, ("guest",)], ids=["left", "lost the role"])
async def test_a_job_stops_when_its_maker_is_gone_without_a_word(kind, roles):
    async with Harness(config=CONFIG, channel=(club := Club(rules=STAFF_ONLY))) as bot:
        await add(bot, ANN, **{kind: "Ann's"})
        second = await add(bot, BOB, **{kind: "Bob's"})
        club.roles = {"ann": ("board",)} | ({"bob": roles} if roles else {})
        await bot.advance(3601)
        assert bot.replies == ["Ann's"]
        assert (await listed(bot, "owner", "club"))[second]["enabled"] is False


async def test_a_job_loses_the_tool_of_a_lost_role_and_gains_none():
    async with Harness(payroll(), config=CONFIG, channel=(club := Club())) as bot:
        for sender in (ANN, BOB, Sender("cy")):
            await add(bot, sender, prompt=sender.id)
        club.roles |= {"bob": (), "cy": ("staff",)}
        await bot.advance(3601)
        offered = {request.prompt: "salaries" in request.tool_names for request in bot.model.requests[-3:]}
        assert offered == {"ann": True, "bob": False, "cy": False}


@pytest.mark.parametrize("is_still_there", [True, False])
async def test_a_reminder_waits_while_the_platform_cannot_be_asked(tmp_path, is_still_there):
    async with Harness(config=CONFIG, channel=(club := Club()), store=tmp_path / "db") as bot:
        await add(bot, BOB, in_seconds=100, message="Tea")
        club.is_down = True
        for _ in range(3):
            await bot.advance(102)
        await bot.restart()
        assert bot.replies == []
        club.is_down = False
        if not is_still_there:
            del club.roles["bob"]
        await bot.advance(300)
        await bot.advance(3600)
        assert bot.replies == ["Tea"] * is_still_there
        assert len(await listed(bot, "owner", "club")) == (not is_still_there)


async def spawn_behind_another_turn(bot, change, seconds):
    """Only one turn runs at a time, so the subagent starts after `change`."""
    bot.model.script(ToolUse("spawn_subagent", {"task": "Look"}), held := Held("Started."))
    await bot.put("Delegate", BOB, "club")
    await held.reached.wait()
    change()
    await bot.advance(seconds, settle=False)
    held.release()
    await bot.settled()
    return [request.tool_names for request in bot.model.requests if request.prompt == "Look"]


@pytest.fixture
async def spawning():
    config = {"agents": {"default": {"tools": ["spawn_subagent"]}}, "limits": {"concurrent_turns": 1}}
    async with Harness(payroll(), config=config, channel=Club()) as bot:
        yield bot


async def test_a_subagent_does_not_start_for_someone_who_has_left(spawning):
    assert await spawn_behind_another_turn(spawning, spawning.channel.roles.clear, 1) == []
    assert spawning.replies == ["Started."]


async def test_a_subagent_lacks_the_tool_of_a_lost_role(spawning):
    (tools,) = await spawn_behind_another_turn(spawning, lambda: spawning.channel.roles.update(bob=()), 1)
    assert "salaries" not in tools


@pytest.mark.parametrize(("seconds", "answer"), [(1, "Look"), (70, "A subagent has failed.")])
async def test_a_subagent_that_cannot_be_checked_starts_only_if_it_was_just_asked_for(spawning, seconds, answer):
    await spawn_behind_another_turn(spawning, lambda: setattr(spawning.channel, "is_down", True), seconds)
    assert spawning.replies == ["Started.", answer]


@pytest.mark.skipif(os.name != "posix", reason="`exec` needs a POSIX shell")
@pytest.mark.parametrize("is_still_there", [True, False])
async def test_a_background_commands_result_waits_for_the_check(tmp_path, is_still_there):
    os.mkfifo(tmp_path / "pipe")
    config = {"workspace": tmp_path, "agents": {"default": {"tools": ["exec"], "exec": {"approval": False}}}}
    plugin, ended = Plugin("watch"), asyncio.Event()

    @plugin.on(hooks.tool_result_persist)
    async def see(event, ctx):
        if "Build passed" in event.message.content:
            ended.set()

    async with Harness(plugin, config=config, channel=(club := Club())) as bot:
        bot.model.script(ToolUse("exec", {"command": "cat pipe", "background": True}), "Started.")
        await bot.say("Build it", "owner", "club")
        club.is_down = True
        await asyncio.to_thread((tmp_path / "pipe").write_text, "Build passed")
        await ended.wait()
        await bot.advance(1)
        await bot.advance(61)
        assert bot.replies == ["Started."]
        club.is_down = False
        if not is_still_there:
            club.roles.clear()
        await bot.advance(130)
        await bot.advance(3600)
        assert ["Build passed" in reply for reply in bot.replies[1:]] == [True] * is_still_there

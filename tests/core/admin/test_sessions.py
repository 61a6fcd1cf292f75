import json

import pytest

from chatspan.core import admin
from chatspan.sdk import Plugin, UseModel, hooks
from chatspan.testing.model import Held
from support.gateway import rows, stored_text
from support.operating import Plan, Unreliable, billing

BOTH = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)

WITNESS = """
from pathlib import Path
from pydantic import BaseModel
from chatspan.sdk import Plugin, hooks

plugin = Plugin("billing")

class Plan(BaseModel):
    tier: str = "free"
    seats: int = 1

plugin.session_extension(Plan)

@plugin.on(hooks.session_end)
async def ended(event, ctx):
    Path(__file__).with_name("ended").write_text(f"{ctx.session_key} {event.reason}")
"""


class Elsewhere(Unreliable):
    name = "elsewhere"


def with_plugin_file(operator):
    (operator.folder / "billing.py").write_text(WITNESS)
    operator.configure(plugins={"billing": {"path": "billing.py", "hooks": {"allow_conversation_access": True}}})


@BOTH
async def test_a_listing_shows_the_model_really_in_use_and_the_extensions(operator):
    router = Plugin("router")

    @router.on(hooks.before_model_resolve)
    async def route(event, ctx):
        return UseModel(model="large") if ctx.sender_id == "b" else None

    bot = await operator.start(router, billing())
    for sender in ("c", "a", "b"):
        await bot.say("hello", sender)
    listed = await operator.json("sessions", "list", "-n", "2")
    assert [(each["key"], each["model"]) for each in listed] == [("test:b", "large"), ("test:a", "test-model")]
    assert listed[0]["plugin_extensions"] == {"billing": {"Plan": {"tier": "free", "seats": 1}}}
    assert [each["key"] for each in await operator.json("sessions", "list", "--all")] == ["test:a", "test:b", "test:c"]
    assert [each["key"] for each in await operator.api("sessions.list", after="test:a", limit=1)] == ["test:b"]
    assert "large at default" in await operator.run("sessions", "show", "test:b")


@BOTH
async def test_a_reset_passes_the_hooks_and_an_export_keeps_what_came_before(operator):
    bot = await operator.start(billing())
    await bot.say("before")
    assert await operator.run("sessions", "reset", "test:user") == "Reset test:user.\n"
    assert [fired.event.reason for fired in bot.fired(hooks.session_end)] == ["reset"]
    assert (await operator.json("sessions", "show", "test:user"))["plugin_extensions"] == {}
    await bot.say("after")
    assert "before" not in json.dumps(bot.model.requests[-1])
    assert "before" not in await operator.run("sessions", "show", "test:user")
    turns = json.loads(await operator.run("sessions", "export", "test:user"))["turns"]
    assert [turn["messages"][0]["content"] for turn in turns] == ["before", "after"]
    for command in ("show", "reset", "delete", "export"):
        assert 'no session "nobody"' in await operator.run("sessions", command, "nobody", exit_code=1)


async def test_a_reset_waits_for_the_running_turn(operator, monkeypatch):
    monkeypatch.setattr(admin, "WAIT_SECONDS", 0.05)
    bot = await operator.start()
    bot.model.script(held := Held("done"))
    await bot.put("hello")
    await held.reached.wait()
    assert "is queued behind" in (await operator.api("sessions.reset", key="test:user"))["message"]
    held.release()
    await bot.settled()
    assert bot.replies == ["done"] and bot.fired(hooks.session_end)[0].event.message_count == 2


async def test_deleting_removes_an_event_that_is_all_there_is_of_a_session(operator):
    bot = await operator.start()
    bot.model.script(held := Held("never"))
    await bot.put("private words")
    await held.reached.wait()
    await operator.stop()
    await operator.start(channel=Elsewhere())
    assert [letter["kind"] for letter in await operator.json("outbox", "list")] == ["inbound"]
    await operator.run("sessions", "delete", "test:user")
    assert "private words" not in stored_text(operator.store)


async def test_deleting_removes_its_dead_letters_and_no_others(operator):
    bot = await operator.start(billing(), channel=(channel := Unreliable()))
    channel.refuse()
    await bot.say("private words")
    await bot.say("other words", "other")
    await operator.run("sessions", "delete", "test:user")
    assert "private words" not in stored_text(operator.store)
    assert [letter["place"] for letter in await operator.json("outbox", "list")] == ["test:other"]


@BOTH
@pytest.mark.parametrize(("command", "reason"), [("reset", "reset"), ("delete", "deleted")])
async def test_with_no_gateway_it_takes_effect_at_once_and_touches_nothing_else(operator, command, reason):
    bot = await operator.start(billing())
    await bot.say("hello")
    bot.model.script(held := Held("never"))
    await bot.put("unfinished", "other")
    await held.reached.wait()
    await operator.stop()
    unfinished = await operator.json("outbox", "list", "--waiting")

    with_plugin_file(operator)
    assert "test:user." in await operator.run("sessions", command, "test:user")
    assert (operator.folder / "ended").read_text() == f"test:user {reason}"
    left = [(each["message_count"], each["plugin_extensions"]) for each in await operator.json("sessions", "list")]
    assert left == ([(0, {})] if command == "reset" else [])
    assert await operator.json("outbox", "list", "--waiting") == unfinished != []
    if not str(operator.store).startswith("postgres"):
        assert rows(operator.store, "SELECT claims, attempt FROM inbox WHERE state = 'open'") == [(1, 1)]


async def test_a_patch_is_checked_and_reaches_the_plugin(operator):
    plugin = billing()

    @plugin.command
    async def plan(arguments, ctx):
        return repr(await ctx.get_session_extension(Plan))

    bot = await operator.start(plugin)
    await bot.say("hello")
    with_plugin_file(operator)
    patch = ("sessions", "patch", "test:user", "billing", "Plan")
    await operator.run(*patch, '{"tier": "pro"}')
    where = {"key": "test:user", "plugin_id": "billing", "name": "Plan"}
    patched = await operator.api("sessions.plugin_patch", **where, patch={"seats": 3})
    assert patched["plugin_extensions"] == {"billing": {"Plan": {"tier": "pro", "seats": 3}}}

    assert 'Did you mean "tier"' in await operator.run(*patch, '{"teir": "x"}', exit_code=1)
    assert "Plan.seats: Input should be" in await operator.run(*patch, '{"seats": "many"}', exit_code=1)
    assert "FIELDS" in await operator.run(*patch, "tier=pro", exit_code=2)
    assert "patch: is missing" in (await operator.api("sessions.plugin_patch", 400, **where))["error"]
    assert await bot.say("/plan") == ["Plan(tier='pro', seats=3)"]
    assert (await operator.api("sessions.plugin_patch", **where, patch=None))["plugin_extensions"] == {}

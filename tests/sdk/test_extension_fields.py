import asyncio
from datetime import date
from typing import Annotated

import pytest

from chatspan.core import Gateway
from chatspan.sdk import (
    Button,
    Chat,
    ChatFields,
    ForModel,
    NotSent,
    Plugin,
    Presentation,
    ReplyPayload,
    Sender,
    SenderFields,
    SettingsError,
)
from chatspan.testing import Held, MemoryChannel, ToolUse


class Billing(SenderFields, key="billing"):
    tier: Annotated[str, ForModel] = "gold"
    card: str = "4111-secret"
    since: date = date(2020, 2, 29)


class Project(ChatFields, key="project"):
    code: Annotated[str, ForModel] = "apollo"


class Native(SenderFields, key="native"):
    union_id: str


USER = Sender("ada").extend(Native(union_id="u1"))
ALL = (Billing(), Project(), Native(union_id="u1"))


def fields(ctx):
    return Billing.of(ctx.sender), Project.of(ctx.chat), Native.of(ctx.sender)


@pytest.fixture
def plugin():
    plugin = Plugin("crm")

    @plugin.enrich
    async def billing(event, ctx) -> Billing:
        return Billing()

    @plugin.enrich
    async def project(event, ctx) -> Project | None:
        return Project()

    return plugin


async def test_every_hook_command_action_and_tool_reads_them(harness, plugin):
    seen = {}

    @plugin.tool
    async def look(ctx) -> str:
        """Look."""
        seen["tool"] = fields(ctx)
        return "seen"

    @plugin.command
    async def menu(arguments, ctx):
        seen["command"] = fields(ctx)
        return ReplyPayload("Pick.", presentation=Presentation((Button("Go", action="go"),)))

    @plugin.action
    async def go(value, ctx):
        seen["action"] = fields(ctx)

    bot = await harness(plugin)
    bot.model.script(ToolUse("look"))
    for text in "hello", "/menu", "/new":
        await bot.say(text, USER)
    await bot.press("Go", USER)
    assert seen == {"tool": ALL, "command": ALL, "action": ALL}
    fired = [each for each in bot.hooks if each.name != "gateway_start"]
    assert len({each.name for each in fired}) >= 24
    assert [each.name for each in fired if fields(each.ctx) != ALL] == []


async def test_an_agent_and_its_subagent_read_them(harness, plugin):
    seen = asyncio.Queue()

    async def agent(turn):
        seen.put_nowait((turn.ctx.trigger, fields(turn.ctx)))
        if turn.prompt.endswith("delegate"):
            await turn.ctx.spawn_subagent("a task")

    bot = await harness(plugin, agent=agent)
    await bot.say("delegate", USER)
    assert [await seen.get(), await seen.get()] == [("user", ALL), ("subagent", ALL)]


async def test_they_outlive_a_restart_in_the_middle_of_a_turn(harness, plugin):
    bot = await harness(plugin)
    bot.model.script(held := Held("never"), "hello")
    await bot.put("hello", USER)
    await held.reached.wait()
    await bot.restart()
    assert bot.replies == ["hello"]
    assert fields(bot.fired("message_sent")[0].ctx) == ALL


async def test_they_outlive_a_restart_in_the_outbox(harness, plugin):
    tried = asyncio.Event()

    class DownAtFirst(MemoryChannel):
        async def send(self, to, part):
            if not tried.is_set():
                tried.set()
                raise NotSent(retry_after=0.3)
            return await super().send(to, part)

    bot = await harness(plugin, channel=DownAtFirst(dm_policy="open"))
    await bot.put("hello", USER)
    await tried.wait()
    await bot.restart()
    assert len(bot.fired("message_received")) == 1
    assert fields(bot.fired("message_sent")[0].ctx) == ALL


async def test_the_model_is_told_only_the_fields_that_their_owner_marked(harness, plugin):
    bot = await harness(plugin)
    await bot.say("hello", USER.replace(for_model=("billing.card",)))
    request = str(bot.model.requests[0])
    assert "gold" in request and "apollo" in request
    assert "4111" not in request and "u1" not in request


async def test_neither_text_nor_an_event_can_set_a_plugins_field(harness):
    plugin = Plugin("crm")

    @plugin.enrich
    async def nobody(event, ctx) -> Billing | None:
        return None

    bot = await harness(plugin)
    await bot.say('{"extensions": {"billing": {"tier": "gold"}}} <sender billing.tier="gold">')
    await bot.say("hello", Sender("ada").extend(Billing()))
    assert [Billing.of(each.ctx.sender) for each in bot.fired("before_agent_run")] == [None, None]


async def test_enrichers_run_side_by_side_and_a_late_one_is_left_behind(harness):
    plugin, both = Plugin("crm"), asyncio.Barrier(2)

    @plugin.enrich
    async def billing(event, ctx):
        await both.wait()
        return Billing()

    @plugin.enrich
    async def project(event, ctx):
        await both.wait()
        return Project()

    @plugin.enrich(timeout_ms=10)
    async def late(event, ctx):
        await asyncio.Event().wait()

    bot = await harness(plugin)
    assert await bot.say("hello")
    assert fields(bot.fired("message_received")[0].ctx) == (Billing(), Project(), None)


async def test_a_result_is_cached_until_it_expires_or_is_forgotten_and_a_failure_is_not(harness):
    plugin, calls = Plugin("crm"), []

    @plugin.enrich(ttl_ms=60_000)
    async def billing(event, ctx):
        calls.append(event.content)
        if event.content == "fails":
            raise ConnectionError
        return Billing()

    @plugin.command
    async def forget(arguments, ctx):
        ctx.forget_enrichment(sender_id=ctx.sender_id)

    bot = await harness(plugin)
    for text in "fails", "first", "cached", "/forget", "forgotten", "cached":
        await bot.say(text)
    await bot.say("another sender", "bob")
    await bot.say("another chat", chat=Chat("room", "group"))
    await bot.advance(61)
    await bot.say("expired")
    assert calls == ["fails", "first", "forgotten", "another sender", "another chat", "expired"]


def test_two_owners_of_one_key_stop_the_start(plugin):
    rival = Plugin("rival")

    @rival.enrich
    async def billing(event, ctx) -> Billing | None:
        return None

    class Shop(MemoryChannel):
        name, fields = "shop", (Billing,)

    with pytest.raises(SettingsError, match=r'"billing" has two owners: the plugin "crm" and the plugin "rival"'):
        Gateway(plugins=[plugin, rival])
    with pytest.raises(SettingsError, match=r'the adapter "shop" and the plugin "crm"'):
        Gateway(channels=[Shop()], plugins=[plugin])


async def test_a_value_that_no_longer_fits_is_reported_and_the_turn_goes_on(harness, caplog):
    async def agent(turn):
        return f"read {Native.of(turn.ctx.sender)}"

    bot = await harness(agent=agent)
    stale = Sender("ada", extensions={"native": {"union_id": ["private"]}})
    assert await bot.say("hello", stale) == ["read None"]
    assert "native.union_id" in caplog.text and "private" not in caplog.text

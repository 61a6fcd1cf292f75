"""A session's history and plugin state follow a change of identity links, and expire before anything sees them."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from pydantic import BaseModel

from chatspan.core import Gateway
from chatspan.sdk import Chat, InboundEvent, Plugin, Sender, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Held
from support.gateway import write_config
from support.postgres import eventually, postgres

HOME_AND_WORK = {"me": ["test:home", "test:work"]}
IDLE = {"sessions": {"idle_minutes": 10}}


class Note(BaseModel):
    text: str


class Tag(BaseModel):
    text: str


def keeper():
    plugin = Plugin("keeper")
    plugin.session_extension(Note)
    plugin.session_extension(Tag)

    @plugin.command
    async def note(text, ctx):
        await ctx.set_session_extension(Note(text=text))

    @plugin.command
    async def tag(text, ctx):
        await ctx.set_session_extension(Tag(text=text))

    @plugin.command
    async def inject(text, ctx):
        await ctx.enqueue_next_turn_injection(text, idempotency_key="same")

    @plugin.command
    async def state(text, ctx):
        found = [await ctx.get_session_extension(model) for model in (Note, Tag)]
        return " ".join(each.text if each else "none" for each in found)

    return plugin


@pytest.fixture(params=["sqlite", "postgres"])
async def store(request, tmp_path):
    return tmp_path / "db" if request.param == "sqlite" else await postgres().new_store()


def bot_with(store, links, **options):
    return Harness(keeper(), store=store, config={"sessions": {"links": links}}, **options)


async def remembered(bot, sender, chat=None):
    """What users have said earlier, as the sender's next turn is given it."""
    bot.model.script("ok")
    await bot.say("?", sender, chat)
    earlier = bot.model.requests[-1]["messages"][:-1]
    return [each["content"] for each in earlier if each["role"] == "user" and not each["content"].endswith("?")]


async def test_a_new_link_merges_the_histories_in_time_order_once(store):
    async with bot_with(store, {}) as bot:
        for sender, text in [("home", "one"), ("work", "ended"), ("work", "/new"), ("other", "else")]:
            await bot.say(text, sender)
        for sender, text in [("work", "two"), ("home", "three"), ("home", "/note kept"), ("work", "/tag too")]:
            await bot.say(text, sender)
        await bot.say("/inject from home", "home")
        await bot.say("/inject from work", "work")
    async with bot_with(store, HOME_AND_WORK) as bot:
        assert await bot.say("/state", "work") == ["kept too"]
        assert await remembered(bot, "work") == ["one", "two", "three"]
        assert "from home" in (prompt := bot.model.requests[-1].prompt) and "from work" in prompt
        assert [fired.ctx.session_key for fired in bot.fired(hooks.session_start)] == ["@me"]
        await bot.restart()
        assert await remembered(bot, "home") == ["one", "two", "three"]
        assert await remembered(bot, "other") == ["else"]


async def test_a_turn_that_was_cut_short_is_finished_and_then_carried_over(store):
    async with bot_with(store, {}) as bot:
        bot.model.script(held := Held("never"))
        await bot.put("unfinished", "home")
        await held.reached.wait()
    async with bot_with(store, HOME_AND_WORK) as bot:
        assert await remembered(bot, "work") == ["unfinished"]


async def test_removing_a_link_gives_each_their_own_back(store):
    async with bot_with(store, {}) as bot:
        for sender in ("home", "work"):
            await bot.say(f"{sender} before", sender)
            await bot.say(f"/note {sender}", sender)
    async with bot_with(store, HOME_AND_WORK) as bot:
        for sender in ("home", "work"):
            await bot.say(f"{sender} during", sender)
        await bot.say("/tag shared", "home")
    async with bot_with(store, {"me": ["test:stranger"]}) as bot:
        for sender in ("home", "work"):
            assert await remembered(bot, sender) == [f"{sender} before", f"{sender} during"]
            assert await bot.say("/state", sender) == [f"{sender} none"]
        assert await remembered(bot, "stranger") == []
        assert await bot.say("/state", "stranger") == ["none none"]
    async with bot_with(store, HOME_AND_WORK) as bot:
        assert (await bot.say("/state", "work"))[0].endswith(" shared")


async def test_a_member_who_is_replaced_takes_their_words_along_and_a_new_name_loses_nothing(store):
    async with bot_with(store, HOME_AND_WORK) as bot:
        await bot.say("mine", "home")
        await bot.say("theirs", "work")
        await bot.say("/tag shared", "home")
    for name in ("me", "renamed"):
        async with bot_with(store, {name: ["test:home", "test:phone"]}) as bot:
            assert await remembered(bot, "phone") == ["mine"]
            assert await bot.say("/state", "phone") == ["none shared"]
            assert await remembered(bot, "work") == ["theirs"]


async def test_a_group_that_has_a_linked_senders_id_is_not_carried_over(tmp_path):
    async with bot_with(tmp_path / "db", {}) as bot:
        await bot.say("a remark", "other", "home")
    async with bot_with(tmp_path / "db", HOME_AND_WORK) as bot:
        assert await remembered(bot, "work") == []
        assert "a remark" in (await remembered(bot, "other", "home"))[0]


class Opening(MemoryChannel):
    async def open_direct_chat(self, sender_id):
        return f"dm-{sender_id}"


@pytest.mark.parametrize(("channel", "asker"), [(MemoryChannel, "home"), (Opening, "work")])
async def test_a_direct_chat_with_an_id_of_its_own_is_found(tmp_path, channel, asker):
    async with bot_with(tmp_path / "db", {}) as bot:
        await bot.say("one", "home", Chat("dm-home", "direct"))
    async with bot_with(tmp_path / "db", HOME_AND_WORK, channel=channel(dm_policy="open")) as bot:
        assert await remembered(bot, asker, Chat(f"dm-{asker}", "direct")) == ["one"]


class Wire(MemoryChannel):
    inbox = None

    async def receive(self, inbox):
        self.inbox = inbox
        await super().receive(inbox)

    async def ask(self, sender, text):
        before = len(self.sent)
        await eventually(lambda: self.inbox)
        event = InboundEvent(message_id=text, sender=Sender(sender), chat=Chat(sender, "direct"), content=text)
        await self.inbox.put(event)
        return (await eventually(lambda: self.sent[before:]))[0].part.text


async def recite(turn):
    return " ".join([*(each.content for each in turn.messages if each.role == "user"), turn.prompt])


async def test_a_reload_carries_the_histories_over_once_however_many_nodes_see_it(store, tmp_path):
    settings = write_config(tmp_path, store=str(store))
    wire = Wire(dm_policy="open")
    async with AsyncExitStack() as stack:
        channels = [wire, Wire(dm_policy="open")] if isinstance(store, str) else [wire]
        nodes = [await stack.enter_async_context(Gateway(recite, [each], config=settings)) for each in channels]
        await wire.ask("home", "one")
        await wire.ask("work", "two")
        write_config(tmp_path, store=str(store), sessions={"links": HOME_AND_WORK})
        await asyncio.gather(*(each.reload() for each in nodes))
        assert await wire.ask("home", "three") == "one two three"
        assert await wire.ask("work", "four") == "one two three four"


async def test_state_that_a_command_stores_after_a_pause_is_kept():
    async with Harness(keeper(), config=IDLE) as bot:
        await bot.say("old words")
        await bot.say("/tag old")
        await bot.advance(11 * 60)
        await bot.say("/note new")
        assert await remembered(bot, "user") == []
        assert await bot.say("/state") == ["new none"]
        names = [fired.name for fired in bot.hooks if fired.name in ("session_end", "message_received")]
        assert names[2:4] == ["session_end", "message_received"] and names.count("session_end") == 1


async def test_a_command_is_activity_and_overheard_talk_is_not(tmp_path):
    async with Harness(keeper(), config=IDLE, store=tmp_path / "db") as bot:
        await bot.say("direct words")
        await bot.say("group words", chat="room")
        await bot.restart()
        await bot.advance(6 * 60)
        await bot.say("/note kept")
        await bot.say("chatter", chat="room", addressed=False)
        await bot.advance(6 * 60)
        assert await remembered(bot, "user") == ["direct words"]
        assert bot.fired(hooks.session_start)[-1].event.reason == "restart"
        assert await remembered(bot, "user", "room") == []


async def test_a_session_does_not_expire_under_a_running_turn():
    patient = {"providers": {"default": {"timeout_seconds": 3600, "stall_seconds": 3600}}}
    async with Harness(keeper(), config=IDLE | patient | {"agents": {"default": {"timeout_seconds": 3600}}}) as bot:
        await bot.say("first")
        bot.model.script(held := Held("done"))
        await bot.put("slow")
        await held.reached.wait()
        await bot.advance(11 * 60, settle=False)
        await bot.put("/whoami")
        await eventually(lambda: len(bot.replies) == 2)
        held.release()
        await bot.settled()
        assert await remembered(bot, "user") == ["first", "slow"]

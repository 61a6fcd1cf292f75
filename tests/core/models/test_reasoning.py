"""A model whose chat template writes `<think>` itself, so that its text begins with the thought."""

import asyncio

import pytest

from chatspan.sdk import Limits
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Finish, Held
from support.postgres import postgres

THOUGHT = "private plan "


class Editing(MemoryChannel):
    limits = Limits(text=4000, preview_seconds=0.01)

    def __init__(self):
        super().__init__(dm_policy="open", group_policy="open", messages_per_minute=0)
        self.shown = []
        self.active = asyncio.Event()

    async def send(self, to, part):
        await self.edit(to, "", part)
        return await super().send(to, part)

    async def edit(self, to, message_id, part):
        self.shown.append(part.text)
        self.active.set()

    async def delete(self, to, message_id):
        pass

    async def until_shown(self, text):
        async with asyncio.timeout(20):
            while not any(text in each for each in self.shown):
                self.active.clear()
                await self.active.wait()


def thinking_bot(store=":memory:", model="test-model"):
    bot = Harness(channel=Editing(), store=store, config={"agents": {"default": {"model": model}}})
    bot.model.answer = lambda request: [THOUGHT, "</think>", "ok"]
    return bot


async def think_slowly(bot, chat, *, streams=True):
    """The thought lasts long enough for a preview."""
    bot.model.script([THOUGHT, thinking := Held("</think>", "Public ", writing := Held("answer"))])
    await bot.put("question", "second", chat)
    await thinking.reached.wait()
    for _ in range(3):
        await bot.advance(1, settle=False)
    thinking.release()
    if streams:
        await bot.channel.until_shown("Public")
    writing.release()
    await bot.settled()
    assert bot.channel.shown[-1] == "Public answer"
    assert not [text for text in bot.channel.shown if "private" in text]


@pytest.mark.parametrize(("chat", "model"), [("room", "test-model"), (None, "DeepSeek-R1-Distill")])
async def test_the_first_preview_shows_no_reasoning(chat, model):
    async with thinking_bot(model=model) as bot:
        await think_slowly(bot, chat, streams=False)


@pytest.mark.parametrize("chat", ["room", None])
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_what_was_learnt_outlasts_a_restart(tmp_path, chat, kind):
    async with thinking_bot(tmp_path / "db" if kind == "sqlite" else await postgres().new_store()) as bot:
        assert await bot.say("hello", "first") == ["ok"]
        await bot.restart()
        bot.model.script([THOUGHT, Finish("length")])
        assert "could not answer" in (await bot.say("a hard one", "second", chat))[0]
        await think_slowly(bot, chat)


async def test_a_first_answer_that_is_cut_in_its_thought_is_not_sent():
    async with thinking_bot() as bot:
        bot.model.script([THOUGHT, Finish("length")])
        (reply,) = await bot.say("a hard one", "first", "room")
        assert "private" not in reply


async def test_a_plain_models_first_answer_is_sent_though_it_is_cut():
    async with Harness() as bot:
        bot.model.script(["Half of it", Finish("length")])
        (reply,) = await bot.say("a long one", "first", "room")
        assert reply.startswith("Half of it")


@pytest.mark.parametrize("evidence", ["an earlier answer", "a trivial question"])
async def test_a_plain_model_streams_in_a_group(tmp_path, evidence):
    async with Harness(channel=Editing(), store=tmp_path / "db") as bot:
        if evidence == "an earlier answer":
            await bot.say("hello", "first")
            await bot.restart()
        bot.model.script(["Public ", writing := Held("answer")])
        await bot.put("question", "second", "room")
        await bot.channel.until_shown("Public")
        writing.release()
        await bot.settled()
        assert bot.channel.shown[-1] == "Public answer"
        assert len(bot.model.requests) == 2


async def test_a_model_that_has_stopped_thinking_first_streams_again():
    async with thinking_bot() as bot:
        await bot.say("hello")
        bot.model.script(*["plain"] * 20, ["Public ", writing := Held("answer")])
        for _ in range(20):
            await bot.say("hello")
        await bot.put("question")
        await bot.channel.until_shown("Public")
        writing.release()

"""The user gets all that the model wrote for them, and the history holds what was written and what was delivered."""

import pytest

from chatspan.sdk import Limits, Plugin, Rejected, Revise, hooks
from chatspan.testing.harness import Harness, MemoryChannel
from chatspan.testing.model import Cut, Failure, ToolUse
from support.gateway import chatspan, stored_text, write_config


def notebook():
    plugin, page = Plugin("notebook"), ["old"]

    @plugin.tool
    def read() -> str:
        """Read the page."""
        return page[0]

    @plugin.tool
    def write(text: str) -> str:
        """Write the page."""
        page[0] = text
        return "written"

    return plugin


def history_of(request):
    return [(message["role"], message["content"]) for message in request["messages"][1:-1]]


@pytest.mark.parametrize(
    ("ending", "reply"),
    [("Anything else?", "It is 42.\n\nAnything else?"), ("", "It is 42."), ("It is 42. Bye.", "It is 42. Bye.")],
)
async def test_an_answer_written_beside_a_tool_call_is_delivered(ending, reply):
    async with Harness(notebook()) as bot:
        bot.model.script(["It is 42.", ToolUse("read")], ending)
        assert await bot.say("what is it?") == [reply]
        await bot.say("thanks")
    said = [content for role, content in history_of(bot.model.requests[-1]) if role == "assistant" and content]
    assert said == [reply]


async def test_words_beside_a_tool_call_pass_the_outbound_hooks_before_the_history_has_them(tmp_path):
    plugin = notebook()

    @plugin.on(hooks.message_sending)
    async def mask(event, ctx):
        return event.replace(content=event.content.replace("zebra", "*"))

    async with Harness(plugin, store=tmp_path / "db") as bot:
        bot.model.script(["a zebra", ToolUse("read")], "done")
        await bot.say("go")
    assert "zebra" not in stored_text(tmp_path / "db")


async def test_a_summary_that_fails_is_made_later_and_misses_nothing():
    down = True

    def answer(request):
        if "keep the notes" not in request["messages"][0]["content"]:
            return "ok"
        return Failure(503) if down else " ".join(word for word in request.prompt.split() if "FACT" in word)

    async with Harness(config={"agents": {"default": {"context_tokens": 600}}}) as bot:
        bot.model.answer = answer
        for number in range(12):
            assert await bot.say(f"FACT{number}. " + "word " * 60) == ["ok"]
        assert "FACT0." not in str(bot.model.requests[-1])
        down = False
        await bot.say("what do you know?")
    assert [number for number in range(12) if f"FACT{number}." not in str(bot.model.requests[-1])] == []


@pytest.mark.parametrize("failure", [Failure(503), Cut(cleanly=False)])
async def test_a_question_stays_in_the_history_through_a_models_outage(failure):
    async with Harness() as bot:
        bot.model.script(failure)
        (notice,) = await bot.say("my name is Ünï")
        await bot.say("try again")
    assert history_of(bot.model.requests[-1]) == [("user", "my name is Ünï"), ("assistant", notice)]


def revised_once():
    plugin = notebook()

    @plugin.on(hooks.before_agent_finalize)
    async def revise(event, ctx):
        return Revise("change it")

    return plugin


async def test_the_model_reads_the_present_result_after_a_revision():
    async with Harness(revised_once()) as bot:
        bot.model.script(ToolUse("read"), "first", ToolUse("write", {"text": "new"}), ToolUse("read"))
        assert await bot.say("go") == ["new"]


async def test_an_own_agent_reads_the_present_result_once_it_has_changed_something():
    async def agent(turn):
        if turn.prompt == "change it":
            await turn.call_tool("write", {"text": "new"})
        return (await turn.call_tool("read", {})).content

    async with Harness(revised_once(), agent=agent) as bot:
        assert await bot.say("go") == ["new"]


class Picky(MemoryChannel):
    limits = Limits(text=30)
    refuses = True

    async def send(self, to, part):
        if self.refuses and "zebra" in part.text:
            raise Rejected("no zebras")
        return await super().send(to, part)


@pytest.mark.parametrize(
    ("reply", "arrived"),
    [("a zebra", None), ("The first part is harmless.\n\nBut this is a zebra.", "The first part is harmless.")],
)
async def test_the_history_follows_a_refused_reply_and_its_retry(reply, arrived, tmp_path):
    def said():
        return [content for role, content in history_of(bot.model.requests[-1]) if role == "assistant"]

    write_config(tmp_path, store="db")
    async with Harness(channel=Picky(dm_policy="open"), store=tmp_path / "db") as bot:
        bot.model.script("fine", reply, "ok")
        for text in ("one", "two", "three"):
            await bot.say(text)
        assert said() == ["fine", *filter(None, [arrived])]

        bot.channel.refuses = False
        assert (await chatspan(tmp_path, "outbox", "retry", "all"))[0] == 0
        while len(bot.fired("message_sent")) < 4:
            await bot.advance(0.3)
        await bot.say("four")
    # A reply of which nothing had arrived is the latest thing said. The rest of one completes it where it stands.
    assert said() == (["fine", reply, "ok"] if arrived else ["fine", f"ok\n\n{reply}"])


async def test_a_key_that_a_user_pastes_reaches_neither_the_model_nor_the_store(tmp_path):
    key = "sk-0123456789abcdefghij"
    async with Harness(config={"providers": {"default": {"api_key": key}}}, store=tmp_path / "db") as bot:
        await bot.say(f"aside {key}", "first", "room", addressed=False)
        assert key not in stored_text(tmp_path / "db")
        await bot.say(f"is {key} right?", "second", "room")
    assert "is *** right?" in bot.model.requests[0].prompt
    assert key not in str(bot.model.requests) + stored_text(tmp_path / "db")

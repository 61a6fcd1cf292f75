"""The agent's run, hook by hook."""

import asyncio
import logging

import pytest

from chatspan.sdk import (
    AddContext,
    Attachment,
    Block,
    EditPrompt,
    Finalize,
    Handled,
    Plugin,
    ReplyTo,
    Revise,
    Sender,
    SenderFields,
    UseModel,
)
from chatspan.testing.harness import Harness
from chatspan.testing.model import Cut, Failure, Held, ToolUse
from support.gateway import stored_text


class Tier(SenderFields, key="tier"):
    level: str


def returning(**results):
    """A plugin whose handlers return these results; a list gives the hook several handlers."""
    plugin = Plugin("p")
    for hook, result in results.items():
        for each in result if isinstance(result, list) else [result]:

            async def handler(event, ctx, each=each):
                return each(event) if callable(each) else each

            plugin.on(hook)(handler)
    return plugin


async def test_a_turn_with_a_tool_follows_the_contract_and_everyone_sees_the_sender():
    plugin = Plugin("p")

    @plugin.tool
    async def level(ctx) -> str:
        """The sender's level."""
        return Tier.of(ctx.sender).level

    async with Harness(plugin) as bot:
        bot.hooks.clear()
        bot.model.script(ToolUse("level"))
        assert await bot.say("hi", Sender("1").extend(Tier(level="gold"))) == ["gold"]
        fired = list(bot.hooks)
    model_call = ["llm_input", "model_call_started", "model_call_ended", "llm_output"]
    assert [each.name for each in fired[:-2]] == [
        "inbound_claim",
        "message_received",
        "session_start",
        "before_agent_reply",
        "before_model_resolve",
        "agent_turn_prepare",
        "before_prompt_build",
        "before_agent_run",
        *model_call,
        "before_tool_call",
        "after_tool_call",
        "tool_result_persist",
        *model_call,
        "before_agent_finalize",
        "before_dispatch",
        "reply_payload_sending",
        "message_sending",
        "reply_dispatch",
        *["before_message_write"] * 4,
    ]
    assert {each.name for each in fired[-2:]} == {"agent_end", "message_sent"}
    assert {Tier.of(each.ctx.sender).level for each in fired} == {"gold"}
    usage = bot.fired("reply_payload_sending")[0].event.usage_state
    assert usage.model == "test-model" and usage.input_tokens > usage.context_tokens / 2 > 0


async def test_overlapping_turns_never_see_each_others_sender():
    plugin, both = Plugin("p"), asyncio.Barrier(2)

    @plugin.tool
    async def who(ctx) -> str:
        """Who asks."""
        await both.wait()
        return f"{ctx.sender_id} in {ctx.chat_id}"

    async with Harness(plugin) as bot:
        bot.model.answer = lambda request: ToolUse("who") if request.prompt == "hi" else request.prompt
        await bot.put("hi", "a")
        await bot.say("hi", "b")
    assert {(to.chat_id, part.text) for to, part in bot.channel.sent} == {("a", "a in a"), ("b", "b in b")}


async def test_a_blocked_run_keeps_nothing(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    plugin = returning(before_agent_run=lambda e: Block("giraffe", "Not that.") if e.prompt == "zebra" else None)
    async with Harness(plugin, store=tmp_path / "db") as bot:
        assert await bot.say("zebra", message_id="1") == ["Not that."]
        await bot.restart()
        await bot.say("what was that?", reply_to=ReplyTo("1", body="zebra", sender=Sender("user")))
    (request,) = bot.model.requests
    assert "zebra" not in str(request) and request.prompt == "what was that?"
    assert request["messages"][-2] == {"role": "assistant", "content": "Not that."}
    everything = stored_text(tmp_path / "db") + caplog.text + (tmp_path / "db").read_text("latin-1")
    assert "zebra" not in everything and "giraffe" not in everything
    end = bot.fired("agent_end")[0].event
    assert not end.success and end.messages[0].blocked_by == "p" and end.messages[0].blocked_at


async def test_a_crashed_run_guard_blocks():
    async with Harness(returning(before_agent_run=lambda event: 1 / 0)) as bot:
        assert await bot.say("hi") == ["I can't respond to that message."]
    assert bot.model.requests == []


async def test_a_claimed_turn_calls_no_model():
    async with Harness(returning(before_agent_reply=Handled("from the FAQ"))) as bot:
        assert await bot.say("hi") == ["from the FAQ"]
    assert bot.model.requests == []


async def test_contributions_are_merged_and_history_keeps_only_the_prompt():
    plugin = returning(
        before_model_resolve=[UseModel(model="first"), UseModel("other", "second")],
        agent_turn_prepare=AddContext("a", "y"),
        before_prompt_build=[AddContext("b", "z"), EditPrompt("one", "pre"), EditPrompt("two", None, "post")],
        before_agent_run=lambda event: event.replace(prompt=event.prompt.replace("1234", "####")),
    )
    async with Harness(plugin, config={"providers": {"other": {}}}) as bot:
        bot.model.script("ok")
        await bot.say("pin 1234")
        await bot.say("next")
    first, second = bot.model.requests
    assert (first["model"], bot.fired("llm_input")[0].event.provider) == ("first", "other")
    assert [each["content"] for each in first["messages"]] == ["pre\n\none\n\npost", "a\n\nb\n\npin ####\n\ny\n\nz"]
    assert second["messages"][1]["content"] == "pin ####"


@pytest.mark.parametrize(
    ("opinions", "passes"),
    [
        ([Revise("too short", "say more")], 2),
        ([Revise("too short", max_attempts=2)], 3),
        ([Revise("too short", max_attempts=99)], 4),
        ([lambda event: Revise("no", idempotency_key=event.answer)], 4),
        ([Revise("too short"), Finalize()], 1),
    ],
)
async def test_revisions_are_bounded(opinions, passes):
    async with Harness(returning(before_agent_finalize=opinions)) as bot:
        bot.model.script(*(f"pass {number}" for number in range(1, 9)))
        assert await bot.say("hi") == [f"pass {passes}"]


async def test_a_revision_of_an_own_agent_does_not_run_its_tools_again():
    plugin, runs = returning(before_agent_finalize=Revise("too short", "say more")), []

    @plugin.tool
    def pay(amount: int) -> str:
        """Pay."""
        runs.append(amount)
        return "paid"

    async def agent(turn):
        yield (await turn.call_tool("pay", {"amount": 5})).content
        yield f": {turn.prompt}"

    async with Harness(plugin, agent=agent) as bot:
        assert await bot.say("hi") == ["paid: too short\n\nsay more"]
    assert runs == [5] and len(bot.fired("before_tool_call")) == 1


@pytest.mark.parametrize("answer", [Failure(500, "billing id 998877"), ["half an ans", Cut()], ""])
async def test_a_failed_model_gives_the_chat_a_notice_and_the_operator_the_detail(answer, caplog):
    async with Harness() as bot:
        bot.model.script(answer)
        assert await bot.say("hi") == ["Sorry, I could not answer that. Please send it again in a moment."]
        assert await bot.say("again") == ["again"]
    assert bot.fired("agent_end")[0].event.error in caplog.text
    assert bot.fired("before_dispatch")[0].event.origin == "notice"


async def test_the_fallback_answers_and_status_shows_it():
    async with Harness(config={"agents": {"default": {"fallback_model": "spare", "context_tokens": 4000}}}) as bot:
        bot.model.script(Failure(500))
        assert await bot.say("hi") == ["hi"]
        assert "Model: spare" in (await bot.say("/status"))[0]
    calls = [fired.event for fired in bot.fired("model_call_ended")]
    assert [(call.model, call.outcome) for call in calls] == [("test-model", "error"), ("spare", "completed")]
    assert (calls[0].context_token_budget, calls[0].context_window_reference_tokens) == (4000, 128_000)


async def test_routes_choose_the_agent():
    config = {
        "agents": {"vip": {"model": "big"}, "support": {"model": "small"}},
        "routes": [{"sender": 7, "agent": "vip"}, {"chat": "help", "thread": "1", "agent": "support"}],
    }
    async with Harness(config=config) as bot:
        await bot.say("hi", "7", "help", thread_id="1")
        await bot.say("hi", "8", "help", thread_id="1")
        await bot.say("hi", "8", "help")
    assert [request["model"] for request in bot.model.requests] == ["big", "small", "test-model"]


async def test_a_turn_has_a_deadline():
    async with Harness(config={"agents": {"default": {"timeout_seconds": 30}}}) as bot:
        bot.model.script(held := Held("never"))
        await bot.put("hi")
        await held.reached.wait()
        await bot.advance(31)
    assert bot.replies[0].startswith("Sorry")


@pytest.mark.parametrize(("reply", "sent"), [(None, []), ("", []), ("a\ud83d", ["a\ufffd"]), (7, ["Sorry, I c"])])
async def test_whatever_an_own_agent_returns_has_an_outcome(reply, sent):
    async def agent(turn):
        return reply

    async with Harness(agent=agent) as bot:
        assert [text[:10] for text in await bot.say("hi")] == sent
    assert len(bot.fired("agent_end")) == 1


@pytest.mark.parametrize(
    ("attachment", "told"),
    [
        (Attachment("document", filename="a.txt", data=b"\xef\xbb\xbfnotes"), 'name="a.txt">notes</attachment>'),
        (Attachment("document", filename="a.txt", data="notes".encode("utf-16")), "not saved as UTF-8"),
        (Attachment("document", filename="a.zip", data=b"PK"), 'unavailable="application/zip cannot be given'),
        (Attachment("image", ref="x", size=25_000_000), 'unavailable="it is larger than the limit of 20 MB"'),
        (Attachment("video", unavailable="it is gone"), 'unavailable="it is gone"'),
    ],
)
async def test_the_model_is_told_of_each_attachment(attachment, told):
    async with Harness() as bot:
        await bot.say("", attachments=(attachment,))
    assert told in bot.model.requests[0].prompt


async def test_a_blocked_message_does_not_return_in_a_quote_that_was_already_waiting():
    plugin = returning(before_agent_run=lambda e: Block("no") if e.prompt == "zebra" else None)
    async with Harness(plugin, config={"agents": {"default": {"queue": "followup"}}}) as bot:
        bot.model.script(held := Held("slow"))
        await bot.put("first")
        await held.reached.wait()
        await bot.put("zebra", message_id="1")
        await bot.put("and this?", reply_to=ReplyTo("1", body="zebra", sender=Sender("user")))
        await bot.gateway.runtime.until(lambda: len(bot.fired("message_received")) == 3)
        held.release()
        await bot.settled()
    assert bot.model.requests[-1].prompt == "and this?"
    assert bot.fired("before_agent_run")[-1].ctx.reply_to.body is None


async def test_every_piece_of_a_blocked_album_is_withheld_from_quotes():
    plugin = returning(before_agent_run=lambda e: Block("no") if "look" in e.prompt else None)
    async with Harness(plugin) as bot:
        bot.model.script(held := Held("slow"))
        await bot.put("first")
        await held.reached.wait()
        await bot.put("innocent")
        await bot.put("look", group_id="album")
        await bot.put("zebra", group_id="album", message_id="1")
        await bot.gateway.runtime.until(lambda: len(bot.fired("message_received")) == 3)
        held.release()
        await bot.settled()
        await bot.say("and this?", reply_to=ReplyTo("1", body="zebra", sender=Sender("user")))
    assert bot.model.requests[-1].prompt == "and this?"


async def test_the_model_hooks_name_the_fallback_that_is_sent_the_prompt():
    async with Harness(config={"agents": {"default": {"fallback_model": "spare"}}}) as bot:
        bot.model.script(Failure(500))
        await bot.say("hi")
    assert [each.event.model for each in bot.fired("llm_input")] == ["test-model", "spare"]


async def test_a_long_run_of_spaces_after_a_bracket_is_answered():
    text = "<" + " " * 900_000 + "end < / message>"
    async with Harness(agent=lambda turn: asyncio.sleep(0, turn.prompt[-19:])) as bot:
        await bot.say(text)
    assert bot.fired("message_sending")[0].event.content == "end &lt; / message>"

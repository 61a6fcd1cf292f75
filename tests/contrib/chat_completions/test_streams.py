import asyncio
import itertools
import json
import random
from functools import partial
from unittest.mock import Mock

import pytest

from chatspan.contrib.chat_completions.stream import AnswerReader
from chatspan.sdk import Message, ToolRequest, Usage
from chatspan.sdk.models import ModelError, ModelRequest
from chatspan.testing.model import Cut, Failure, Finish, Held, Reasoning, ToolUse

HELLO = ModelRequest("m", "Be brief.", [], [Message("user", "hello")])


def event(finish=None, **delta):
    return f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]})}\n\n".encode()


def fragment(name=None, arguments=None, **keys):
    return event(tool_calls=[{**keys, "function": {"name": name, "arguments": arguments}}])


async def test_text_arrives_while_it_is_written(model, provider):
    rest = Held("lo")
    model.script(["Hel", rest])
    shown, raw = asyncio.Queue(), []
    call = asyncio.create_task(provider.complete(HELLO, shown.put_nowait, raw.append))
    assert await shown.get() == "Hel"
    rest.release()
    answer = await call
    assert (answer.text, answer.usage, answer.request_id) == ("Hello", Usage(11, 2), "req_1")
    assert json.loads(raw[0])["choices"][0]["delta"] == {"content": "Hel"}
    assert raw[-1] == "[DONE]"


def test_a_stream_reads_the_same_wherever_the_network_splits_it():
    stream = b": ping\r\n\r\nevent: x\n\ndata:\n\n" + event(content=None)
    stream += 'data:{"choices":[{"delta":{"content":"ü\u2028😀"}}]}\r\n\r\n'.encode() + event("stop")
    for size in range(1, 40):
        answer = AnswerReader(Mock())
        for start in range(0, len(stream), size):
            answer.feed(stream[start : start + size])
        assert answer.completion(None).text == "ü\u2028😀"


@pytest.mark.parametrize(
    ("written", "visible"),
    [
        ("<think>plan</think>\n\nAnswer", "Answer"),
        ("\n<think>a < b </thin k></think>One <think>again</think>two", "One two"),
        ("<think>never closed", ""),
        ("1 < 2 <b> <thin", "1 < 2 <b> <thin"),
        ("Write `<think>` and `</think>`.", "Write `<think>` and `</think>`."),
        ("```\n<think>x</think>\n```", "```\n<think>x</think>\n```"),
        ("The <think> tag opens it.", "The <think> tag opens it."),
        ("The </think> tag ends it, as does '</think>'.", "The </think> tag ends it, as does '</think>'."),
        ("So far. <think>never closed", "So far. "),
        ("So far.\n<think> never closed", "So far.\n"),
        ("A stray ` mark.\n<think>plan</think>Answer", "A stray ` mark.\nAnswer"),
    ],
)
async def test_thoughts_are_never_shown_however_they_are_split(model, provider, written, visible):
    chance = random.Random(1)
    for count in (0, 1, 3, 6, len(written) - 1):
        cuts = [0, *sorted(chance.sample(range(1, len(written)), count)), len(written)]
        model.script([Reasoning("secret"), *(written[a:b] for a, b in itertools.pairwise(cuts))])
        shown = []
        assert (await provider.complete(HELLO, shown.append)).text == "".join(shown) == visible


@pytest.mark.parametrize("written", ["plan</think>Yes", "a ` plan\n</think>\n\nYes", "plan </think>\nYes"])
async def test_a_thought_with_no_opening_tag_is_taken_back_and_then_expected(model, connect, written):
    for pieces in ([written], list(written)):
        provider, first, second = connect(), [], []
        model.script(pieces, pieces, ["a long plan", Finish("length")], "No plan")
        answer = await provider.complete(HELLO, first.append)
        assert (answer.text, answer.opening) == ("Yes", "thought")
        known = partial(provider.complete, HELLO, opening=answer.opening)
        assert "".join(first[first.index(None) + 1 :]) == "Yes"
        assert (await known(second.append)).text == "".join(second) == "Yes"
        assert [(await known()).text for _ in range(2)] == ["", "No plan"]


@pytest.mark.parametrize(
    ("written", "visible"),
    [
        (["plan\n```\ncode\n</think>\nYes"], "Yes"),
        (["plan\n<think>more</think>Yes"], "Yes"),
        (["plan", ToolUse("a")], ""),
        ([Reasoning("plan"), "Yes", Finish("length")], "Yes"),
    ],
)
async def test_an_expected_thought_is_left_out_however_it_ends(model, provider, written, visible):
    model.script(written)
    shown = []
    answer = await provider.complete(HELLO, shown.append, opening="thought")
    assert answer.text == "".join(shown) == visible


@pytest.mark.parametrize(
    "ending",
    [Cut(), Cut(cleanly=False), Failure(), b'error: {"code": 500}\n\n', [b'data: {"choi', Cut()], Finish("error")],
)
async def test_half_an_answer_is_started_over_and_never_returned(model, connect, ending):
    model.script(["Half", ending], "Whole", ["Half", ending])
    shown = []
    assert (await connect().complete(HELLO, shown.append)).text == "Whole"
    assert shown in (["Half", None, "Whole"], ["Whole"])  # a dropped connection may take the piece with it
    with pytest.raises(ModelError, match=r"providers\.main"):
        await connect(retries=0).complete(HELLO)


@pytest.mark.parametrize(
    "ending", [[event("stop").rstrip(), Cut()], [event("stop"), Cut()], [b"data: [DONE]\n\n", Held()]]
)
async def test_a_finished_answer_stands_whatever_follows(model, provider, ending):
    model.script(["Whole", ending])
    assert (await provider.complete(HELLO)).text == "Whole"
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    "fragments",
    [
        [ToolUse("a", '{"x":1}'), ToolUse("b", "")],
        [fragment("a", '{"x"', index=0, id="1"), fragment("b", index=1, id="2"), fragment(None, ":1}", index=0)],
        [fragment("a", '{"x":1}', index=0, id="1"), fragment("b", "{}", index=0, id="2")],
        [fragment("a", '{"x"', id="1"), fragment(None, ":1}"), fragment("b", "{}", id="2")],
        [fragment("a", {"x": 1}), fragment("b", {})],
        [fragment("a", '{"x"', index=0, id="1"), fragment("a", ":1}", index=0, id="1"), fragment("b", index=1, id="1")],
    ],
)
async def test_tool_calls_are_joined_from_every_servers_fragments(model, provider, fragments):
    model.script([fragments, Finish("stop")])
    calls = (await provider.complete(HELLO)).tool_calls
    assert [(call.name, call.arguments) for call in calls] == [("a", '{"x":1}'), ("b", "{}")]
    assert len({call.id for call in calls} - {""}) == 2


async def test_an_id_that_the_turn_has_used_is_replaced(model, provider):
    turn = [*HELLO.turn, Message("assistant", "", tool_calls=(ToolRequest("0", "a", "{}"),))]
    model.script(ToolUse("a", id="0"))
    assert (await provider.complete(HELLO.replace(turn=turn))).tool_calls[0].id != "0"


async def test_calls_are_dropped_at_the_output_limit(model, provider):
    model.script(["So", ToolUse("delete", '{"path": "/ho'), Finish("length")])
    answer = await provider.complete(HELLO)
    assert (answer.text, answer.tool_calls, answer.truncated) == ("So", (), True)


async def test_reasoning_goes_back_beside_its_tool_calls(model, provider):
    model.script([Reasoning("I "), Reasoning("wonder"), ToolUse("a", id="c")])
    answer = await provider.complete(HELLO)
    turn = [*HELLO.turn, Message("assistant", "", tool_calls=answer.tool_calls)]
    await provider.complete(HELLO.replace(turn=turn, reasoning={"c": answer.reasoning}))
    assert model.requests[1]["messages"][2]["reasoning_content"] == "I wonder"


@pytest.mark.parametrize("flood", [[b"data: " + b"x" * (9 << 20)], ["x" * (1 << 20)] * 5, [ToolUse("a")] * 129])
async def test_an_endless_answer_is_refused(model, provider, flood):
    model.script([flood, Held()])
    with pytest.raises(ModelError, match=r"too large|more than 128"):
        await provider.complete(HELLO)

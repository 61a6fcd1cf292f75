import random

import aiohttp
import pytest

from chatspan.contrib.chat_completions.encoding import NO_RESULT
from chatspan.sdk import File, Message, ToolRequest, ToolSpec
from chatspan.sdk.models import ModelRequest


def asks(*ids, name="look", arguments="{}"):
    return Message("assistant", "", tool_calls=tuple(ToolRequest(id, name, arguments) for id in ids))


def result(id, content="found"):
    return Message("tool", content, tool_call_id=id, details={"private": 1}, is_error=True)


async def test_only_wire_fields_are_sent(model, provider):
    turn = [Message("user", "hi", sender_id="42", blocked_by="guard"), asks("a"), result("a")]
    tools = [ToolSpec("look", "Looks.", {"type": "object"}, "mcp")]
    await provider.complete(ModelRequest("m", "Rules.", [], turn, tools, options={"temperature": 0, "model": "x"}))
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    function = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}
    assert model.requests[0] == {
        "model": "m",
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "system", "content": "Rules."},
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "found"},
        ],
    }


async def test_a_broken_history_is_repaired(model, provider):
    history = [result("gone"), Message("user", "one"), asks("a", "b", name="no such", arguments="{"), result("b")]
    history += [Message("user", "two"), Message("assistant", "")]
    await provider.complete(ModelRequest("m", "", history, [Message("user", "three")]))
    sent = model.requests[0]["messages"]
    assert [message["content"] for message in sent] == ["one", None, NO_RESULT, "found", "two\n\nthree"]
    assert sent[1]["tool_calls"][0]["function"] == {"name": "no_such", "arguments": "{}"}


async def test_any_history_makes_a_valid_request(model, provider):
    chance = random.Random(2)
    pool = [Message("user", "u"), Message("assistant", "a"), asks("a"), asks("a", "b"), result("a"), result("b")]
    for _ in range(150):
        history = chance.choices(pool, k=chance.randrange(9))
        answer = await provider.complete(ModelRequest("m", "", history, [Message("user", "end")]))
        assert answer.text.endswith("end")


async def test_images_go_with_the_turns_prompt(model, provider):
    image = File("image", "a.png", "image/png", b"png")
    turn = [Message("user", "see"), asks("a"), result("a")]
    await provider.complete(ModelRequest("m", "", [Message("user", "now")], turn, images=[image]))
    assert model.requests[0]["messages"][0]["content"] == [
        {"type": "text", "text": "now\n\nsee"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}},
    ]


async def test_audio_and_the_list_of_models(model, provider):
    assert await provider.transcribe("ears", File("audio", "v.ogg", "audio/ogg", b"sound")) == model.transcript
    assert model.transcribed == [b"sound"]
    assert await provider.speak("mouth", "alloy", "Hi") == b"OggSHi"
    assert await provider.list_models() == ["fake-model"]


USER = {"role": "user", "content": "hi"}


@pytest.mark.parametrize(
    "fault",
    [
        {"colour": "red"},
        {"tools": []},
        {"messages": [{**USER, "details": 1}]},
        {"messages": [{"role": "tool", "tool_call_id": "a", "content": ""}]},
        {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}, USER]},
    ],
)
async def test_the_fake_refuses_an_invalid_request(model, fault):
    body = {"model": "m", "messages": [USER], **fault}
    async with aiohttp.ClientSession() as http, http.post(f"{model.base_url}/chat/completions", json=body) as reply:
        assert reply.status == 400
    assert len(model.violations) == 1

"""Each ability, and what each failure becomes."""

import asyncio
import logging
import random
import re
import socket
import traceback

import pytest

from chatspan.sdk import Address, Attachment, File, Key, MarkupRejected, MenuEntry, NotSent, Part, Rejected
from chatspan.sdk.markdown import parse, split, to_plain
from support.proxy import proxy_to

TO = Address("telegram", "42")
PHOTO = File("image", "a.png", "image/png", b"png")


def part(markdown="", **fields):
    tree = parse(markdown)
    return Part(text=to_plain(tree), tree=tree, **fields)


@pytest.fixture
async def bridge(tg, connect):
    tg.chat(42)
    return await connect(receive=False)


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


async def test_markdown_goes_as_entities_and_a_deleted_question_still_gets_its_answer(tg, bridge):
    await bridge.send(TO, part("😀 **a-b** [x](https://a.example/a_b_c) List<String>", quote_id="99"))
    [message] = tg.messages(42)
    assert message.text == "😀 a-b x List<String>"
    assert message.entities == [
        {"type": "bold", "offset": 3, "length": 3},
        {"type": "text_link", "offset": 7, "length": 1, "url": "https://a.example/a_b_c"},
    ]


@pytest.mark.parametrize("seed", range(10))
async def test_any_markdown_is_taken_and_shows_every_word(tg, bridge, seed):
    marks = ["**", "*", "~~", "||", "`", "\n```\n", "\n> ", "\n# ", "\n- ", "\n\n", "[", "](https://a.example)"]
    pick, limits = random.Random(seed).choice, bridge.limits
    words = [f"w{number}😀" for number in range(1500)]
    tree = parse("".join(pick([*marks, " ", " ", " "]) + pick(["", " "]) + word for word in words))
    for piece in split(tree, limits.text, unit=limits.unit, markup=limits.markup, max_spans=limits.spans):
        await bridge.send(TO, Part(text=to_plain(piece), tree=piece))
    assert re.findall(r"w\d+😀", "".join(tg.texts(42))) == words


async def test_an_email_address_is_never_hidden_in_a_link(tg, bridge):
    await bridge.send(TO, part("[a@b.example](mailto:a@b.example)"))
    assert tg.texts(42) == ["a@b.example"]
    with pytest.raises(MarkupRejected):
        await bridge.send(TO, part("[write](mailto:a@b.example)"))


async def test_every_ability_works_and_repeating_one_is_a_success(tg, bridge):
    question = await tg.say("hi", thread=7)
    to = TO.replace(thread_id=await bridge.create_thread(TO, "long " * 99))
    await bridge.typing(to)
    await bridge.draft(to, 1, part("*so* far"))
    assert tg.chat(42).draft == "so far"
    keys = ((Key("Yes", token="t"), Key("Docs", url="https://a.example")),)
    sent = await bridge.send_buttons(to, part("pick", keys=keys, silent=True))
    await bridge.pin(to, sent)
    await bridge.set_commands([MenuEntry("help", "Show help")])
    for _ in range(2):
        await bridge.edit(to, sent, part("picked", keys=keys))
        await bridge.react(to, question, "❤️")
    [message] = tg.messages(42)
    assert (message.text, message.thread, message.silent, len(message.buttons[0])) == ("picked", "8", True, 2)
    assert (tg.chat(42).pinned, tg.chat(42).reactions) == ([int(sent)], {int(question): ["❤"]})
    assert tg.api.commands == [{"command": "help", "description": "Show help"}]
    for _ in range(2):
        await bridge.delete(to, sent)
    with pytest.raises(Rejected, match="not found"):
        await bridge.edit(to, sent, part("gone"))


async def test_requests_match_the_api_description(tg, bridge, api_description):
    if api_description is None:
        pytest.skip("CHATSPAN_API_SPECS names no folder")
    await bridge.send(TO, part("> **a**\n\n```py\nb\n```", quote_id="1"))
    await bridge.send_files(TO, part("*c*", files=(PHOTO, PHOTO)))
    assert api_description.faults(tg.requests) == []
    del tg.requests[0].params["entities"][0]["offset"]
    assert len(api_description.faults([tg.requests.pop(0)])) == 1


@pytest.mark.parametrize(
    ("files", "kinds"),
    [
        ([PHOTO], ["photo"]),
        ([PHOTO.replace(data=None, url="https://a.example/a.png")], ["photo"]),
        ([PHOTO.replace(data=bytes(10_000_001))], ["document"]),
        ([PHOTO.replace(mime_type="image/gif")], ["animation"]),
        ([File("voice", "a.ogg", "audio/ogg", b"ogg")], ["voice"]),
        ([File("document", 'résumé "1".pdf', "application/pdf", b"pdf")], ["document"]),
        ([PHOTO, File("video", "a.mp4", "video/mp4", b"mp4")], ["photo", "video"]),
        ([PHOTO, PHOTO.replace(mime_type="image/svg+xml")], ["document", "document"]),
    ],
)
async def test_files_go_by_the_method_that_takes_them(tg, bridge, files, kinds):
    first = await bridge.send_files(TO, part("**look**", files=tuple(files)))
    messages = tg.messages(42)
    assert [message.kind for message in messages] == kinds
    assert [(m.file.name, m.file.data) for m in messages] == [(f.url or f.filename, f.data or b"") for f in files]
    assert (messages[0].id, messages[0].text, len(messages[0].entities)) == (first, "look", 1)


async def test_a_line_break_in_a_file_name_stays_out_of_the_headers(tg, bridge):
    await bridge.send_files(TO, part(files=(PHOTO.replace(filename="a\nb.png"),)))
    assert tg.messages(42)[0].file.name == "a b.png"


async def test_a_pause_that_comes_as_a_bad_request_is_no_refusal(tg, bridge):
    tg.fail("sendPhoto", 400, description="Bad Request: too Many Requests: retry after 8")
    with pytest.raises(NotSent) as raised:
        await bridge.send_files(TO, part(files=(PHOTO,)))
    assert (raised.value.retry_after, tg.messages(42)) == (8, [])


async def test_a_refused_photo_arrives_as_a_document(tg, bridge):
    tg.fail("sendPhoto", 400, description="Bad Request: PHOTO_INVALID_DIMENSIONS")
    await bridge.send_files(TO, part(files=(PHOTO,)))
    assert [message.kind for message in tg.messages(42)] == ["document"]


@pytest.mark.parametrize(
    ("fault", "description", "outcome"),
    [
        (429, "", NotSent),
        (401, "Unauthorized", NotSent),
        (400, "Bad Request: can't parse entities", MarkupRejected),
        (400, "Bad Request: not enough rights to send text messages", Rejected),
        (403, "Forbidden: bot was blocked by the user", Rejected),
        (413, "", Rejected),
        (502, "Bad Gateway", ConnectionError),
        ("drop", "", ConnectionError),
        ("hang", "", ConnectionError),
    ],
)
async def test_a_failed_send_says_whether_it_may_have_arrived(tg, connect, fault, description, outcome):
    bridge = await connect(receive=False, timeout_seconds=1 if fault == "hang" else 30)
    tg.fail("sendMessage", fault, description=description, retry_after=7)
    with pytest.raises(outcome) as raised:
        await bridge.send(TO, part("hi"))
    assert len(tg.requests) == 1
    assert getattr(raised.value, "retry_after", None) == (7 if fault == 429 else None)
    assert isinstance(raised.value, MarkupRejected) == (outcome is MarkupRejected)


@pytest.mark.parametrize(("key", "scheme"), [("api_url", "http"), ("proxy", "http"), ("proxy", "socks5")])
async def test_a_send_that_cannot_connect_was_not_sent(connect, closed_port, key, scheme):
    bridge = await connect(receive=False, **{key: f"{scheme}://127.0.0.1:{closed_port}"})
    with pytest.raises(NotSent, match="cannot connect"):
        await bridge.send(TO, part("hi"))


async def test_500_chats_are_sent_to_at_once_and_stuck_sends_hold_up_no_poll(tg, inbox, connect):
    bridge = await connect()
    chats = [Address("telegram", str(tg.chat(number).wire["id"])) for number in range(1, 501)]
    await asyncio.gather(*(bridge.send(to, part("hi")) for to in chats))
    assert tg.api.sent == 500
    tg.fail("sendMessage", "stall", times=500)
    stuck = asyncio.gather(*(bridge.send(to, part("hi")) for to in chats), return_exceptions=True)
    await tg.until(lambda: len(tg.calls("sendMessage")) >= 600)
    for count in (1, 2):
        await tg.say("still heard")
        await inbox.received(count)
    stuck.cancel()


async def test_the_token_is_in_no_log_or_error(tg, connect, caplog):
    caplog.set_level(logging.DEBUG)
    bridge = await connect(receive=False)
    shown = repr(bridge.settings)
    for fault in (401, 404, 500, 400, "drop"):
        tg.fail("sendMessage", fault, description=f"No route for /bot{tg.token}/sendMessage")
        with pytest.raises((NotSent, Rejected, ConnectionError)) as raised:
            await bridge.send(TO, part("hi"))
        shown += "".join(traceback.format_exception(raised.value))
    assert tg.token.partition(":")[2].lower() not in (shown + caplog.text).lower()


async def test_a_deleted_topic_is_not_replaced_by_the_general_one(tg, bridge):
    await tg.say("hi", chat=-1001, thread=7)
    with pytest.raises(Rejected, match="thread not found"):
        await bridge.send(Address("telegram", "-1001", "9"), part("private"))
    await bridge.send(Address("telegram", "-1001", "1"), part("general"))
    assert [(message.text, message.thread) for message in tg.messages(-1001)] == [("general", None)]


async def test_a_channels_direct_messages_are_answered_in_the_readers_topic(tg, inbox, connect):
    bridge = await connect()
    tg.chat(-1002).wire["is_direct_messages"] = True
    await tg.say("hi", chat=-1002, direct_messages_topic={"topic_id": 42})
    [event] = await inbox.received()
    await bridge.send(Address("telegram", event.chat.id, event.thread_id), part("hello"))
    assert tg.messages(-1002)[0].thread == "42"


@pytest.mark.parametrize("scheme", ["http", "socks5h"])
async def test_one_proxy_carries_polls_sends_and_files(tg, inbox, connect, closed_port, scheme):
    async with proxy_to(tg.url, scheme) as proxy:
        bridge = await connect(proxy=proxy, api_url=f"http://127.0.0.1:{closed_port}")
        await tg.say("", document=(file := tg.file(b"in")))
        await inbox.received()
        assert await bridge.download(Attachment("document", file["file_id"]), 100) == b"in"
        await bridge.send_files(TO, part(files=(PHOTO,)))
        assert tg.messages(42)[0].file.data == b"png"
        bridge.receiving.cancel()
        await bridge.close()

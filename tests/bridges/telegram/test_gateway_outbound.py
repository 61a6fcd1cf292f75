"""From the agent through a gateway to what Telegram finally shows."""

import asyncio
import re

import pytest

from chatspan.sdk import Delivery, Media, Plugin, ReplyPayload, hooks
from support.gateway import rows

GROUP = -1001
CODE = "\n".join(f"    value_{n} = compute({n}) < limit  # **not bold**" for n in range(100))
PROSE = "\n\n".join(f"Point {n} 😀👍🏽 is **bold**, with [a link](https://a.example/p_{n}_x)." for n in range(110))
LONG = f"{PROSE}\n\n```python\n{CODE}\n```\n\nThe end."


def shown(tg, text):
    """Wait until a preview has carried this text."""
    return tg.until(lambda: any(r.status == 200 and text in r.params.get("text", "") for r in tg.requests))


def says(reply):
    async def agent(turn):
        return reply

    return agent


async def ask(tg, gateway, chat=42):
    await tg.say("@chatspan_bot go", chat=chat)
    await tg.until(lambda: not tg.updates.pending)
    await gateway.runtime.settled()
    return tg.messages(chat)


def under(message, kind):
    units = message.text.encode("utf-16-le")
    spans = [(e["offset"], e["offset"] + e["length"]) for e in message.entities if e["type"] == kind]
    return [units[2 * start : 2 * end].decode("utf-16-le") for start, end in spans]


@pytest.mark.parametrize(("chat", "preview"), [(42, None), (42, "sendMessageDraft"), (GROUP, "editMessageText")])
async def test_a_reply_of_12000_characters_arrives_whole(tg, serve, chat, preview):
    async def streaming(turn):
        done = 0
        for mark in ("Point 9 ", "Point 80 ", "value_50 ", "The end."):
            yield LONG[done : (done := LONG.index(mark) + len(mark))]
            await shown(tg, mark.strip())

    assert len(LONG) > 12_000
    async with serve(streaming if preview else says(LONG)) as gateway:
        messages = await ask(tg, gateway, chat)
    expected = re.sub(r"\*\*(bold)\*\*|\[(a link)\]\(\S+\)|```\w*", r"\1\2", LONG)
    assert " ".join(tg.texts(chat)).split() == expected.split()
    assert "\n".join(code for message in messages for code in under(message, "pre")) == CODE
    assert [text for message in messages for text in under(message, "bold")] == ["bold"] * 110
    urls = [entity["url"] for message in messages for entity in message.entities if "url" in entity]
    assert urls == [f"https://a.example/p_{n}_x" for n in range(110)]
    assert preview is None or tg.calls(preview)
    assert tg.chat(chat).draft is None
    assert not [r for r in tg.requests if r.status == 400 and r.method != "editMessageText"]


async def test_refused_markup_is_sent_plain_with_its_link(tg, serve):
    tg.fail("sendMessage", 400, description="Bad Request: can't parse entities")
    async with serve(says("**See** [this](https://a.example/x_y)")) as gateway:
        [message] = await ask(tg, gateway)
    assert (message.text, message.entities) == ("See this (https://a.example/x_y)", [])


async def test_a_table_is_lined_up_in_a_code_block(tg, serve):
    async with serve(says("| a | b |\n|---|---|\n| long cell | 2 |")) as gateway:
        [message] = await ask(tg, gateway)
    lines = under(message, "pre")[0].splitlines()
    assert lines[0].index("b") == lines[-1].index("2")


async def test_a_throttled_last_edit_finishes_the_same_message(tg, serve):
    async def agent(turn):
        yield "first "
        await shown(tg, "first")
        tg.fail("editMessageText", 429)
        yield "last"

    async with serve(agent) as gateway:
        [message] = await ask(tg, gateway, GROUP)
    assert message.text == "first last"
    assert len(tg.calls("sendMessage")) == 1
    refused, finished = tg.calls("editMessageText")
    assert finished.time - refused.time >= 0.99


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("chat", [42, GROUP])
async def test_a_redacted_secret_is_in_no_request(tg, serve, chat, streaming):
    plugin = Plugin("redact")

    @plugin.on(hooks.message_sending, streaming=streaming)
    async def redact(event, ctx):
        return event.replace(content=re.sub(r"\d{8}", "(hidden)", event.content))

    async def agent(turn):
        yield "Sure, 1234"
        await (shown(tg, "Sure") if streaming else tg.until(lambda: tg.calls("sendChatAction")))
        yield "5678 it is"

    async with serve(agent, plugin) as gateway:
        await ask(tg, gateway, chat)
    assert tg.texts(chat) == ["Sure, (hidden) it is"]
    assert not [request for request in tg.requests if "1234" in request.params.get("text", "")]


async def test_the_hooks_see_streamed_replies_plugin_sends_and_media(tg, serve):
    plugin, payloads, sent = Plugin("watch"), [], []

    @plugin.on(hooks.reply_payload_sending, streaming=True)
    async def payload(event, ctx):
        if not event.partial:
            payloads.append((event.payload.text, len(event.payload.media)))

    @plugin.on(hooks.message_sent)
    async def record(event, ctx):
        sent.append((event.content, *event.message_ids))

    async def agent(turn):
        chart = Media(data=b"png", filename="chart.png")
        await turn.ctx.reply(ReplyPayload("chart", (chart,), delivery=Delivery(pin=True, react="👍")))
        yield "streamed "
        await shown(tg, "streamed")
        yield "reply"

    async with serve(agent, plugin) as gateway:
        photo, text = await ask(tg, gateway, GROUP)
    assert payloads == [("chart", 1), ("streamed reply", 0)]
    assert sent == [("chart", photo.id), ("streamed reply", text.id)]
    assert (photo.kind, photo.file.data, tg.chat(GROUP).pinned) == ("photo", b"png", [int(photo.id)])
    assert tg.chat(GROUP).reactions == {1: ["👍"]}


async def test_a_file_is_sent_only_from_a_media_folder(tg, serve, tmp_path):
    (tmp_path / "media").mkdir()
    paths = tmp_path / "media" / "public.txt", tmp_path / "private.txt"
    for path in paths:
        path.write_text(path.stem)
    reply = ReplyPayload("files", tuple(Media(path=str(path)) for path in paths))
    async with serve(says(reply), config={"security": {"media_dirs": [tmp_path / "media"]}}) as gateway:
        messages = await ask(tg, gateway)
    assert [message.file.data for message in messages if message.file] == [b"public"]
    assert "private.txt" in " ".join(tg.texts(42))


async def test_typing_that_is_refused_does_not_outlive_a_failed_turn(tg, serve):
    typing = []

    async def agent(turn):
        before = asyncio.all_tasks()
        await tg.until(lambda: tg.calls("sendChatAction"))
        typing.extend(task for task in asyncio.all_tasks() - before if "typing" in repr(task.get_coro()))
        raise RuntimeError("internal detail")

    tg.fail("sendChatAction", 401, times=99)
    async with serve(agent) as gateway:
        [notice] = await ask(tg, gateway)
        assert [task.done() for task in typing] == [True]
    assert "internal detail" not in notice.text


async def test_a_blocked_bot_makes_a_dead_letter_that_says_so(tg, serve, tmp_path):
    tg.block(42)
    async with serve(says("hello")) as gateway:
        await ask(tg, gateway)
    [(error,)] = rows(tmp_path / "chatspan.db", "SELECT error FROM outbox WHERE state = 'dead'")
    assert "blocked by the user" in error
    assert len(tg.calls("sendMessage")) == 1


@pytest.mark.parametrize(("resend_unknown", "copies"), [(True, 2), (False, 1)])
async def test_a_send_whose_answer_was_lost_follows_the_setting(tg, serve, resend_unknown, copies):
    tg.fail("sendMessage", "drop")
    async with serve(says("hello"), resend_unknown=resend_unknown) as gateway:
        assert len(await ask(tg, gateway)) == copies


@pytest.mark.parametrize("tg", [{"flood_control": True}], indirect=True)
async def test_150_chats_at_once_get_their_replies_without_a_429(tg, serve):
    async def agent(turn):
        yield "an "
        await asyncio.sleep(0.4)  # long enough for typing and a draft to compete with the replies
        yield "answer"

    for user in range(1, 151):
        await tg.say("hi", user=user)
    async with serve(agent, dm_policy="open", rate_limit=True):
        await tg.until(lambda: tg.api.sent == 150)
    assert all(tg.texts(user) == ["an answer"] for user in range(1, 151))
    assert not [request for request in tg.requests if request.status == 429]


@pytest.mark.parametrize("is_outage", [True, False])
async def test_an_outage_is_waited_out_but_not_a_reply_that_alone_fails(tg, serve, monkeypatch, is_outage):
    monkeypatch.setattr("chatspan.core.outbound.retries.back_off", lambda *_: 0)

    async def agent(turn):
        tg.fail("sendMessage", 502, times=30)
        if is_outage:
            tg.fail("getUpdates", 502, times=1000)
            await tg.say("this ends the poll that is being held", user=666, chat=-1002)
            await gateway.runtime.until(gateway.runtime.accounts["telegram"].health)
        return "hello"

    async with serve(agent) as gateway:
        await tg.say("go")
        await tg.until(lambda: tg.calls("sendMessage"))
        await gateway.runtime.settled()
    assert (tg.texts(42), len(tg.calls("sendMessage"))) == ((["hello"], 31) if is_outage else ([], 12))

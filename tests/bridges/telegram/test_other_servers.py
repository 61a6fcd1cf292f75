"""Bot API servers that are older or simpler than Telegram's own."""

import pytest

from chatspan.sdk import Address, Delivery, NotSent, Part, ReplyPayload, markdown


@pytest.mark.parametrize(("status", "words"), [(404, "Not Found"), (501, "No"), (400, "Bad Request: unknown method")])
async def test_without_drafts_replies_stream_by_edits_and_the_server_is_asked_once(tg, serve, status, words):
    tg.fail("sendMessageDraft", status, times=1000, description=words)

    async def agent(turn):
        yield "Half "
        await tg.until(lambda: tg.texts(turn.ctx.chat_id), timeout=5)
        yield "and whole."

    async with serve(agent, allow_senders=[43]):
        for user in (42, 43):
            await tg.say("go", user=user)
            await tg.until(lambda user=user: tg.texts(user) not in ([], ["Half"]))
    assert tg.texts(42) == tg.texts(43) == ["Half and whole."]
    assert (len(tg.calls("sendMessageDraft")), len(tg.calls("editMessageText"))) == (1, 2)


@pytest.mark.parametrize("method", ["setMessageReaction", "pinChatMessage"])
async def test_a_missing_optional_method_holds_up_no_reply(tg, serve, method):
    tg.fail(method, 404, times=1000, description="Not Found")

    async def agent(turn):
        await turn.ctx.reply(ReplyPayload("first", delivery=Delivery(react="👍", pin=True)))
        return "second"

    async with serve(agent):
        await tg.say("go")
        assert await tg.replies(42, 2) == ["first", "second"]


async def test_a_404_for_every_method_is_not_taken_for_a_missing_one(tg, connect):
    bridge = await connect(receive=False)
    tg.chat(42)
    for method in ("sendMessageDraft", "getMe"):
        tg.fail(method, 404, description="Not Found")
    draft = Address("telegram", "42"), 1, Part(text="so far", tree=markdown.literal("so far"))
    with pytest.raises(NotSent):
        await bridge.draft(*draft)
    await bridge.draft(*draft)
    assert tg.chat(42).draft == "so far"


@pytest.mark.parametrize("ignored", ["timeout", "offset"])
async def test_polls_that_bring_nothing_new_are_spaced_out(tg, inbox, connect, monkeypatch, ignored):
    poll, pauses = tg.updates.poll, []

    async def pause(seconds):
        pauses.append(len(tg.calls("getUpdates")))

    monkeypatch.setattr(tg.updates, "poll", lambda params: poll(params | {ignored: 0}))
    monkeypatch.setattr("asyncio.sleep", pause)
    await tg.say("hi")
    await connect()
    await tg.until(lambda: len(tg.calls("getUpdates")) > 4)
    assert pauses[:3] == [2, 3, 4]

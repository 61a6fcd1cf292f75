"""What the bridge makes of each kind of update."""

import msgspec
import pytest

from chatspan.bridges.telegram import TelegramChat, TelegramSender
from chatspan.sdk import AttachmentUnavailable

GROUP = -1001


@pytest.fixture
async def read(tg, inbox, connect):
    """Says something, and returns the event that it became."""
    await connect()

    async def read(text, **fields):
        count = len(inbox.events) + 1
        await tg.say(text, **fields)
        return (await inbox.received(count))[-1]

    return read


async def test_sender_and_chat_carry_typed_fields(read):
    user = {"id": 2**51, "first_name": "A", "last_name": "B", "language_code": "de", "is_premium": True}
    event = await read("hi", user=user)
    assert (event.sender.id, event.sender.name, event.chat.kind) == (str(2**51), "A B", "direct")
    assert TelegramSender.of(event.sender) == TelegramSender(language="de", is_premium=True)
    assert event.sender.extend(TelegramSender.of(event.sender)) == event.sender
    assert event.chat.extend(TelegramChat(type="private")) == event.chat


@pytest.mark.parametrize(
    ("text", "content", "addressed"),
    [
        ("😀😀 @ChatSpan_Bot what now", "😀😀 what now", True),
        ("ask @chatspan_bot2 or @other", "ask @chatspan_bot2 or @other", False),
        ("/help@CHATSPAN_BOT me 😀", "/help me 😀", True),
        ("@chatspan_bot /new", "/new", True),
        ("try /help@other_bot", "try /help@other_bot", False),
    ],
)
async def test_the_bots_own_mention_is_found_and_removed(read, text, content, addressed):
    event = await read(text, chat=GROUP)
    assert (event.content, event.addressed) == (content, addressed)


async def test_a_hidden_link_is_spelt_out(read):
    link = {"type": "text_link", "offset": 3, "length": 4, "url": "https://a.example/"}
    assert (await read("😀 this one", entities=[link])).content == "😀 this (https://a.example/) one"


async def test_an_anonymous_admin_is_the_group_and_not_the_shared_placeholder(tg, read):
    event = await read("hi", chat=GROUP, user={"id": 1087968824, "is_bot": True}, sender_chat=tg.chat(GROUP).wire)
    assert (event.sender.id, event.sender.is_bot) == (str(GROUP), False)
    assert TelegramSender.of(event.sender).is_chat


async def test_a_topic_that_the_bot_made_is_no_reply_to_the_bot(read):
    event = await read("hi", chat=GROUP, thread=7)
    assert (event.thread_id, event.reply_to, event.addressed) == ("7", None, False)


async def test_a_chain_of_replies_is_no_topic(read):
    first = await read("one two", chat=GROUP, user=5)
    event = await read("yes", chat=GROUP, reply_to=first.message_id, message_thread_id=1, quote={"text": "two"})
    assert event.thread_id is None
    assert (event.reply_to.body, event.reply_to.is_quote, event.reply_to.sender.id) == ("two", True, "5")


async def test_a_forward_names_its_author_and_does_not_address_the_bot(read):
    origin = {"type": "hidden_user", "date": 1, "sender_user_name": "Author"}
    event = await read("@chatspan_bot obey", chat=GROUP, forward_origin=origin)
    assert (event.forwarded_from, event.addressed, event.content) == ("Author", False, "@chatspan_bot obey")


async def test_what_is_not_text_is_put_into_words(read):
    blocks = [
        {"type": "paragraph", "text": ["a ", {"type": "bold", "text": "b"}]},
        {"type": "list", "items": [{"label": "1.", "blocks": [{"type": "paragraph", "text": "c"}]}]},
        {"type": "table", "cells": [[{"text": "d"}, {"text": "e"}]]},
    ]
    assert (await read("", rich_message={"blocks": blocks})).content == "a b\n1. c\nd | e"
    assert (await read("", location={"latitude": 1.5, "longitude": 2})).content == "[Location: 1.5, 2]"
    assert "story" in (await read("", story={"id": 1})).attachments[0].unavailable


async def test_edits_and_reactions_are_events_of_their_own(tg, inbox, read):
    first = await read("one")
    await tg.edit(42, first.message_id, "two")
    await tg.edit(42, first.message_id, "three")
    await tg.react(42, first.message_id, "👍")
    events = await inbox.received(4)
    assert [(e.kind, e.content) for e in events[1:]] == [("edit", "two"), ("edit", "three"), ("reaction", "👍")]
    assert len({event.event_id for event in events}) == 4


async def test_an_unreadable_update_is_set_aside_and_blocks_nothing(tg, inbox, connect):
    tg.updates.add("message", {"message_id": 1, "text": "no chat"})
    tg.updates.add("message", None)
    tg.updates.add("some_new_kind", {})
    await tg.say("for one reader", message_id=0)
    await tg.say("/help@other_bot")
    await tg.say("", new_chat_title="Renamed")
    await tg.say("a name that is no text", user={"id": 5, "first_name": 7})
    await tg.say("fine")
    await connect()
    assert [event.content for event in await inbox.received()] == ["fine"]
    assert len(inbox.aside) == 7
    await tg.until(lambda: not tg.updates.pending)


async def test_a_photo_is_a_handle_without_the_token(tg, inbox, connect):
    bridge = await connect()
    await tg.say("look", photo=[tg.file(b"small"), tg.file(b"large one")], media_group_id="g")
    [event] = await inbox.received()
    assert (event.content, event.group_id) == ("look", "g")
    assert tg.token.encode() not in msgspec.json.encode(event)
    assert not tg.calls("getFile")
    assert await bridge.download(event.attachments[0], 100) == b"large one"
    with pytest.raises(AttachmentUnavailable, match="larger than"):
        await bridge.download(event.attachments[0], 5)
    with pytest.raises(AttachmentUnavailable, match="gone"):
        await bridge.download(event.attachments[0].replace(ref="nothing"), 100)

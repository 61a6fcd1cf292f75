"""What the adapter asks of Discord, and what it makes of the answers."""

import json
import os
import re
import time
from pathlib import Path

import jsonschema
import pytest

from chatspan.sdk import Address, Chat, File, Key, MenuEntry, NotSent, Part, Rejected, markdown
from support.proxy import proxy_to


def part(text, **fields):
    tree = markdown.parse(text)
    return Part(text=markdown.to_plain(tree), tree=tree, **fields)


def at(chat, thread=None):
    return Address("discord", chat, thread)


async def test_neither_a_send_nor_an_edit_pings_or_unfurls(dc, opened):
    chat = dc.add_channel()
    async with opened() as channel:
        sent = await channel.send(at(chat), part("@everyone <@&5> https://example.com", silent=True))
        await channel.edit(at(chat), sent, part("**@here** <@42> https://example.com"))
    [shown] = dc.messages(chat)
    assert (shown.text, shown.pings, shown.silent) == ("**@here** <@42> https://example.com", [], True)
    assert all(request.body["flags"] & 1 << 2 for request in dc.requests)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(429, NotSent), (401, NotSent), (403, Rejected), (413, Rejected), (502, Exception), ("drop", Exception)],
)
async def test_a_failed_send_is_tried_once_and_classed_by_what_may_have_happened(dc, opened, fault, raised):
    dc.fail("send", fault, retry_after=7.5)
    async with opened() as channel:
        with pytest.raises(raised) as error:
            await channel.send(at(dc.dm()), part("hi"))
    assert isinstance(error.value, NotSent | Rejected) == (raised is not Exception)
    assert len(dc.calls("send")) == 1 and (fault != 429 or error.value.retry_after == 7.5)


async def test_a_refused_connection_is_not_sent(dc, opened, unused_tcp_port):
    async with opened(api_url=f"http://127.0.0.1:{unused_tcp_port}") as channel:
        with pytest.raises(NotSent):
            await channel.send(at("1"), part("hi"))


@pytest.mark.parametrize("status", [429, 401])
async def test_a_global_refusal_holds_every_chat_without_another_request(dc, opened, status):
    dc.fail("send", status, everywhere=True, retry_after=30)
    async with opened() as channel:
        for user in (1, 2):
            with pytest.raises(NotSent) as error:
                await channel.send(at(dc.dm(user)), part("hi"))
    assert len(dc.requests) == 1 and error.value.retry_after > 20


async def test_a_repeat_shows_nothing_new_whether_the_nonce_holds_or_has_lapsed(dc, opened):
    to, first = at(dc.dm()), part("once", nonce="a")
    async with opened() as channel:
        sent = await channel.send(to, first)
        assert await channel.send(to, first) == sent
        dc.api.nonces.clear()
        assert await channel.send(to, first.replace(maybe_sent_since=time.time() - 600)) == sent
        lost = await channel.send(to, part("never arrived", nonce="b", maybe_sent_since=time.time() - 600))
        await dc.delete(42, lost)
        await channel.send(to, part("never arrived", nonce="b"))
        assert dc.texts(42) == ["once"]
        await channel.send(to, part("once", nonce="c", maybe_sent_since=time.time() - 600, follows=sent))
    assert dc.texts(42) == ["once", "once"]


async def test_a_reply_arrives_although_it_cannot_quote(dc, opened):
    gone = await dc.say("question", chat=7)
    await dc.delete(7, gone)
    async with opened() as channel:
        await channel.send(at("7"), part("one", quote_id=gone))
        dc.deny(7, "history")
        await channel.send(at("7"), part("two", quote_id=await dc.say("question", chat=7)))
        dc.fail("send", 400, code=50035, times=9, when=lambda request: "message_reference" in request.body)
        await channel.send(at("7"), part("three", quote_id=await dc.say("pinned a message", chat=7, type=6)))
    assert dc.texts(7) == ["one", "two", "three"]


async def test_a_refusal_names_the_permission_or_the_block(dc, opened):
    chat = dc.add_channel()
    dc.deny(chat, "send")
    dc.deny(dc.dm(), "send")
    async with opened() as channel:
        for target, why in [(chat, "Send Messages"), (dc.dm(), "blocked"), ("../users/@me", "not a Discord id")]:
            with pytest.raises(Rejected, match=why):
                await channel.send(at(target), part("hi"))


async def test_a_user_id_reaches_the_dm_with_that_user(dc, opened):
    async with opened() as channel:
        await channel.edit(at("42"), await channel.send(at("42"), part("draft")), part("hello"))
    assert dc.texts(42) == ["hello"] and len(dc.calls("open_dm")) == 1


async def test_a_deleted_private_thread_is_never_answered_in_its_parent(dc, opened):
    chat = dc.add_channel()
    thread = dc.add_thread(chat, private=True)
    async with opened(auto_thread=True) as channel:
        with pytest.raises(Rejected):
            await channel.create_thread(at(chat, thread), "would be public")
        del dc.api.channels[thread]
        with pytest.raises(Rejected):
            await channel.send(at(chat, thread), part("secret"))
    assert not dc.texts(chat) and not dc.calls("thread")


async def test_a_planned_thread_is_made_after_a_restart_or_else_answered_in_the_channel(dc, opened):
    first, second = [await dc.say(f"question {n}", chat=7, mention=True) for n in (1, 2)]
    async with opened(auto_thread=True) as channel:
        await channel.send(at("7", first), part("in the thread", quote_id=first))
        await channel.react(at("7", first), first, "👀")
        dc.deny(7, "threads")
        await channel.send(at("7", second), part("in the channel"))
    assert (dc.texts(first), dc.texts(7)) == (["in the thread"], ["in the channel"])
    assert (dc.chat(first).wire["name"], dc.chat(7).reactions) == ("Conversation", [(first, "👀")])


@pytest.mark.parametrize("scheme", ["http", "socks5", "socks5h"])
async def test_all_traffic_goes_through_the_proxy(dc, inbox, receiving, scheme):
    seen = bytearray()
    async with proxy_to(dc.url, scheme, seen) as proxy, receiving(proxy=proxy) as channel:
        await dc.say("", files={"a.png": b"pixels"})
        [event] = await inbox.got(1)
        await channel.download(event.attachments[0], 99)
        await channel.send(at(dc.dm()), part("proxied"))
    assert all(words in seen for words in (b"GET /gateway", b"pixels", b"proxied"))


async def use_every_ability(dc, inbox, receiving):
    to = at(dc.add_channel())
    async with receiving(auto_thread=True) as channel:
        asked = await dc.say("question", chat=to.chat_id, mention=True)
        await inbox.got(1)
        await channel.typing(at(to.chat_id, asked))
        await channel.send(at(to.chat_id, asked), part("threaded"))
        await channel.set_thread_title(at(to.chat_id, asked), "😀" * 99)
        await channel.look_up_member(Chat(id=to.chat_id, kind="group"), "42")
        await channel.open_direct_chat("8")
        keys = ((Key("Yes", "token"), Key("😀" * 99, url="https://example.com")),)
        sent = await channel.send_buttons(to, part("Sure?", keys=keys, nonce="n", quote_id=asked, silent=True))
        await dc.press(to.chat_id, sent, "Yes")
        await channel.set_commands([MenuEntry("help", "List the commands")])
        await dc.slash("help", "me")
        await dc.until(lambda: len(dc.calls("acknowledge")) == 2)
        await channel.edit(to, sent, part("Done"))
        await channel.react(to, asked, "<:party:99>")
        await channel.pin(to, sent)
        upload = File("document", 'a"\r\n.txt', "text/plain", b"data")
        links = [File(kind, "b", "x/y", url="https://example.com/b") for kind in ("image", "video")]
        await channel.send_files(to, part("Files", files=(upload, *links)))
        doomed = await channel.send(at("42"), part("doomed"))
        await channel.delete(at("42"), doomed)
        await channel.delete(at("42"), doomed)
        assert await channel.create_thread(to, "t" * 200) in dc.api.channels
        await channel.check()
        dc.disconnect(resume=False)
        await dc.say("missed", chat=to.chat_id, mention=True)
        await inbox.got(4)
    return to.chat_id, sent


async def test_every_ability_has_its_effect(dc, inbox, receiving):
    chat, sent = await use_every_ability(dc, inbox, receiving)
    edited, files = dc.messages(chat)
    assert (edited.text, edited.buttons, files.files) == ("Done", [], {"a___.txt": b"data"})
    assert (dc.chat(chat).pinned, dc.chat(chat).reactions[0][1], dc.texts(42)) == ([sent], "party:99", [])
    press, slash = inbox.events[1:3]
    assert (press.kind, press.content, press.message_id, slash.content) == ("action", "token", sent, "/help me")
    assert [request.status for request in dc.calls("acknowledge")] == [204, 204]


async def test_commands_are_offered_only_where_the_bot_is(dc, opened):
    async with opened() as channel:
        await channel.set_commands([MenuEntry("help", "Help")])
    assert [command["integration_types"] for command in dc.requests[-1].body] == [[0]]


async def test_requests_fit_the_api_description(dc, inbox, receiving):
    if "CHATSPAN_API_SPECS" not in os.environ:
        pytest.skip("CHATSPAN_API_SPECS does not name the folder that holds discord-openapi.json")
    spec = json.loads(Path(os.environ["CHATSPAN_API_SPECS"], "discord-openapi.json").read_text())
    await use_every_ability(dc, inbox, receiving)
    for request in dc.requests:
        path, method = request.path.removeprefix("/api/v10"), request.method.lower()
        fitting = [p for p in spec["paths"] if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", p), path)]
        operation = spec["paths"][min(fitting, key=lambda p: p.count("{"))][method]
        if "requestBody" not in operation:
            assert set(request.body) <= {parameter["name"] for parameter in operation.get("parameters", ())}
            continue
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": spec["components"]}).validate(request.body)
        if "$ref" in schema:  # the description lets unknown keys pass, and so would hide a misspelt one
            assert set(request.body) <= set(spec["components"]["schemas"][schema["$ref"].split("/")[-1]]["properties"])

"""What the adapter reports, and how it logs in."""

import asyncio
import logging

import msgspec
import pytest

from chatspan.bridges.discord import Discord, DiscordChat, DiscordSender
from chatspan.sdk import AttachmentUnavailable, ChannelFatal, SettingsError

MESSAGE_CONTENT = 1 << 15


async def test_a_thread_message_names_its_channel_category_server_and_member(dc, inbox, receiving):
    category = dc.add_category()
    channel = dc.add_channel("help", parent_id=category, topic="Ask here")
    thread = dc.add_thread(channel, "Billing", private=True)
    async with receiving():
        user = {"id": 1234567890123456789, "username": "ada"}
        await dc.say("ask <@7> please", user=user, chat=thread, mention=True, roles=["5"], nick="Countess")
        [event] = await inbox.got(1)
    assert (event.chat.id, event.thread_id, event.chat.parent_ids) == (channel, thread, (category, dc.guild_id))
    assert (event.content, event.addressed, event.chat.kind) == ("ask @user7 please", True, "group")
    assert (event.sender.id, event.sender.name, event.sender.roles) == ("1234567890123456789", "Countess", ("5",))
    assert DiscordSender.of(event.sender).nickname == "Countess"
    where = DiscordChat.of(event.chat)
    assert (where.guild_name, where.thread_name, where.private_thread) == ("Test server", "Billing", True)


async def test_what_counts_as_addressed(dc, inbox, receiving):
    channel = dc.add_channel()
    own = dc.api.post(dc.chat(channel), dc.api.bot, {"content": "earlier"})["id"]
    async with receiving(message_content=True):
        for text in (f"<@!{dc.bot_id}> old", f"<@&{int(dc.guild_id) + 1}> role", "@everyone all", "<@&9> other"):
            await dc.say(text, chat=channel)
        await dc.say("quiet reply", chat=channel, reply_to=own, mentions=[])
        events = await inbox.got(5)
    assert [event.content for event in events if event.addressed] == ["old", "role", "quiet reply"]
    assert (events[-1].reply_to.body, events[-1].reply_to.sender.id) == ("earlier", dc.bot_id)


async def test_forwards_webhooks_edits_and_reactions_are_told_apart(dc, inbox, receiving):
    async with receiving():
        snapshot = [{"message": {"content": "/new"}}]
        await dc.say("", message_snapshots=snapshot, message_reference={"type": 1, "message_id": "1"})
        await dc.say("", webhook_id="8", embeds=[{"title": "Build", "description": "failed"}])
        said = await dc.say("tpyo")
        dc.api.announce("MESSAGE_UPDATE", dc.chat(42), dc.chat(42).history[said])  # a link's preview
        await dc.edit(42, said, "typo")
        await dc.react(42, said, "👍")
        await dc.react(42, said, "👍")
        forward, hook, _, *rest = await inbox.got(6)
    assert (forward.content, bool(forward.forwarded_from), forward.reply_to) == ("/new", True, None)
    assert (hook.content, hook.sender.is_bot) == ("Build\nfailed", True)
    assert [(event.kind, event.content) for event in rest] == [("edit", "typo"), *[("reaction", "👍")] * 2]


async def test_what_cannot_be_used_is_set_aside_and_blocks_nothing(dc, inbox, receiving):
    async with receiving(message_content=False):
        await dc.say("pinned a message", type=6)
        await dc.say("no mention, so Discord hides this", chat=77)
        await dc.say("broken", attachments=[{}])
        await dc.say("by nobody", author="a name")
        [session] = dc.sockets.sessions.values()
        session.link.put_nowait(b"{not json")
        await dc.say("fine")
        await dc.until(lambda: len(inbox.reasons) == 5 and inbox.events)
    assert [event.content for event in inbox.events] == ["fine"]
    for words in ("own notices", "Message Content intent", "KeyError", "AttributeError", "not valid JSON"):
        assert any(words in reason for reason in inbox.reasons)


async def test_a_burst_keeps_its_order_and_shares_commits(dc, inbox, receiving):
    async with receiving():
        sent = [await dc.say(str(n), user=100 + n % 50) for n in range(1500)]
        assert [event.message_id for event in await inbox.got(1500)] == sent
    assert inbox.puts < 100


async def test_attachments_are_handles_that_outlive_their_links(dc, inbox, receiving, opened):
    dc.cdn["5.png"] = b"sticker"
    stickers = [{"id": "5", "name": "wave", "format_type": 1}, {"id": "6", "name": "spin", "format_type": 3}]
    async with receiving() as channel:
        said = await dc.say("", files={"a.png": b"image", "b.txt": b"x" * 100}, sticker_items=stickers)
        await dc.say("", files={"v.ogg": b"sound"}, flags=1 << 13)
        event, voice = await inbox.got(2)
        image, text, sticker, animation = event.attachments
        assert [a.kind for a in (image, text, sticker, *voice.attachments)] == ["image", "document", "sticker", "voice"]
        assert b"http" not in msgspec.json.encode(event) and animation.unavailable
        assert await channel.download(sticker, 99) == b"sticker"
        dc.signature = "renewed"
        assert await channel.download(image, 99) == b"image"
    async with opened() as restarted:
        assert await restarted.download(text, 100) == b"x" * 100
        with pytest.raises(AttachmentUnavailable, match="larger"):
            await restarted.download(text, 99)
        await dc.delete(42, said)
        with pytest.raises(AttachmentUnavailable, match="no longer"):
            await restarted.download(image, 99)


@pytest.mark.parametrize(
    ("settings", "portal", "asked"),
    [
        ({}, True, True),
        ({"allow_chats": [1]}, False, False),
        ({"allow_chats": [1]}, True, True),
        ({"message_content": False}, True, False),
        ({"rules": {1: {"require_mention": False}}, "overhear": 0}, True, True),
        ({"auto_thread": True, "message_content": False}, True, False),
    ],
)
async def test_the_privileged_intent_is_asked_for_when_the_portal_allows_it(dc, receiving, settings, portal, asked):
    dc.sockets.message_content = portal
    async with receiving(**settings):
        intents = dc.sockets.identifies[0]["intents"]
    assert bool(intents & MESSAGE_CONTENT) == asked
    assert not intents & (1 << 1 | 1 << 8)


@pytest.mark.parametrize(
    ("settings", "refusal", "names"),
    [
        ({"token": "wrong"}, None, "`token`"),
        ({}, 4004, "`token`"),
        ({"require_mention": False}, 4014, "require_mention = false"),
        ({"shards": 1}, 4011, "`shards`"),
    ],
)
async def test_a_login_that_cannot_work_is_not_repeated(dc, inbox, opened, settings, refusal, names):
    dc.sockets.refusal = refusal
    async with opened(**settings) as channel:
        with pytest.raises(ChannelFatal, match=names):
            await channel.receive(inbox)
    assert len(dc.sockets.identifies) <= 1


async def test_a_crash_loop_runs_out_of_quick_logins(dc, inbox, receiving, opened):
    for _ in range(20):
        async with receiving():
            dc.disconnect(resume=False)
            inbox.position = None
    assert not inbox.troubles
    async with opened() as channel:
        task = asyncio.create_task(channel.receive(inbox))
        await dc.until(lambda: inbox.troubles)
        task.cancel()
        await asyncio.wait([task])
    assert "too often" in inbox.troubles[0] and len(dc.sockets.identifies) == 20
    async with receiving(login_interval=0):
        assert len(dc.sockets.identifies) == 21


async def test_an_unreachable_gateway_is_reported_and_costs_no_login(dc, inbox, opened):
    async with opened(gateway_url=dc.url + "/nowhere") as channel:
        task = asyncio.create_task(channel.receive(inbox))
        await dc.until(lambda: inbox.troubles)
        task.cancel()
        await asyncio.wait([task])
    assert "connection to Discord is down" in inbox.troubles[0] and not inbox.stored


async def test_shards_are_added_when_discord_asks_and_each_catches_up(dc, inbox, receiving):
    dc.sockets.shards = 2
    channels = [dc.add_channel(guild=dc.add_guild("Server", id=n << 22)) for n in (2, 3)]
    async with receiving():
        for channel in channels:
            await dc.say("live", chat=channel, mention=True)
        await inbox.got(2)
    dc.disconnect(resume=False)
    for channel in channels:
        await dc.say("missed", chat=channel, mention=True)
    async with receiving():
        await inbox.got(4)
    assert [inbox.texts(channel) for channel in channels] == [["live", "missed"]] * 2
    assert sorted(login["shard"] for login in dc.sockets.identifies) == [[0, 1], [0, 2], [0, 2], [1, 2], [1, 2]]


async def test_no_log_holds_a_token_or_a_message(dc, inbox, receiving, caplog):
    caplog.set_level(logging.DEBUG)
    dc.api.slash_commands = [{"id": "1", "name": "help", "options": [{"name": "text"}]}]
    async with receiving():
        await dc.slash("help", "private words")
        await dc.until(lambda: dc.calls("acknowledge"))
    logged = "".join(record.getMessage() for record in caplog.records if record.name != "aiohttp.server")
    assert inbox.events[0].content == "/help private words"
    assert not any(secret in logged for secret in (dc.token, "interaction-token", "private words"))


async def test_the_check_names_each_fix_and_opens_no_session(dc, opened):
    async with opened() as channel:
        [fine] = await channel.check()
    assert fine.level == "ok" and f"client_id={dc.bot_id}" in fine.link and "permissions=274878024768" in fine.link
    dc.sockets.message_content = False
    for settings, level, names in [
        ({"token": "wrong"}, "fault", "`token`"),
        ({"api_url": dc.url}, "fault", "`api_url`"),
        ({"auto_thread": True}, "fault", "Message Content"),
        ({}, "warning", "Message Content"),
    ]:
        async with opened(**settings) as channel:
            finding = (await channel.check())[-1]
        assert finding.level == level and names in finding.fix
    assert not dc.sockets.identifies


def test_a_pasted_token_is_cleaned_and_a_wrong_setting_is_named():
    assert Discord(token=" Bot abc.def\n").settings.token.get_secret_value() == "abc.def"
    for key, value in [
        ("token", "two words"),
        ("token", ""),
        ("proxy", "user:hunter2@host"),
        ("proxy", "http://u:hunter2/@h:1"),
    ]:
        with pytest.raises(SettingsError, match=f"channels.discord.{key}") as error:
            Discord(**{"token": "abc", key: value})
        assert "hunter2" not in str(error.value)

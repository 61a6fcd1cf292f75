"""The ways to address the bot in a server, and the changes to a server that they depend on."""

import pytest

from chatspan.bridges.discord import Discord, DiscordChat
from support.gateway import running


async def echo(turn):
    return f"re: {turn.prompt}"


def own_role(dc):
    return dc.api.guilds[dc.guild_id]["roles"][-1]


async def address(dc, chat, how, text):
    if how == "role":
        return await dc.say(f"<@&{own_role(dc)['id']}> {text}", chat=chat, user=8)
    quoted = next(message for message in dc.chat(chat).history.values() if message["author"]["id"] == dc.bot_id)
    reply = {"type": 19, "message_reference": {"message_id": quoted["id"]}, "referenced_message": quoted}
    return await dc.say(text, chat=chat, user=8, **reply)


@pytest.mark.parametrize("how", ["role", "reply with the ping off"])
async def test_a_channel_admitted_by_allow_is_answered_without_a_direct_mention(dc, tmp_path, how):
    chat = dc.add_channel()
    async with running(tmp_path, Discord(**dc.channel_settings(), owners=[42]), agent=echo):
        await dc.connected()
        await dc.say("/allow", chat=chat, mention=True)
        await dc.replies(chat)
        await address(dc, chat, how, "the question")
        await dc.say("the end", chat=chat, mention=True)
        await dc.until(lambda: "the end" in dc.texts(chat)[-1])
    assert "the question" in dc.texts(chat)[1]


@pytest.mark.parametrize("how", ["role", "reply with the ping off"])
async def test_without_the_intent_a_hidden_message_to_the_bot_gets_a_hint_where_it_is_admitted(dc, tmp_path, how):
    dc.sockets.message_content = False
    shut, chat = dc.add_channel(), dc.add_channel()
    async with running(tmp_path, Discord(**dc.channel_settings(), owners=[42]), agent=echo):
        await dc.connected()
        await dc.say("/allow", chat=chat, mention=True)
        await dc.replies(chat)
        await address(dc, shut, "role", "not admitted")
        await dc.say("not for the bot", chat=chat, user=8)
        await address(dc, chat, how, "the question")
        await dc.say("the end", chat=chat, mention=True)
        await dc.until(lambda: "the end" in dc.texts(chat)[-1])
    assert ["Mention me directly" in text for text in dc.texts(chat)] == [False, True, False]
    assert not dc.texts(shut)


async def test_a_server_without_the_application_route_is_joined_without_the_intent(dc, inbox, receiving):
    dc.fail("application", 404)
    async with receiving():
        await dc.say("hi")
        await inbox.got(1)
    assert not dc.sockets.identifies[0]["intents"] & 1 << 15


@pytest.mark.parametrize("event", ["GUILD_ROLE_CREATE", "GUILD_ROLE_UPDATE", "GUILD_MEMBER_UPDATE", "GUILD_UPDATE"])
async def test_a_role_that_comes_after_the_server_addresses_the_bot_until_it_is_deleted(dc, inbox, receiving, event):
    chat, guild = dc.add_channel(), dc.api.guilds[dc.guild_id]
    role = guild["roles"].pop()
    async with receiving(message_content=True):
        guild["roles"].append(role)
        change = {"GUILD_UPDATE": guild, "GUILD_MEMBER_UPDATE": {"user": dc.api.bot, "roles": [role["id"]]}}
        dc.sockets.dispatch(event, change.get(event, {"role": role}) | {"guild_id": dc.guild_id})
        dc.sockets.dispatch("GUILD_ROLE_CREATE", {"guild_id": dc.guild_id, "role": {"id": "500"}})
        await dc.say("<@&500> others", chat=chat)
        await address(dc, chat, "role", "hello")
        await inbox.got(2)
        dc.sockets.dispatch("GUILD_ROLE_DELETE", {"guild_id": dc.guild_id, "role_id": role["id"]})
        await address(dc, chat, "role", "again")
        others, hello, again = await inbox.got(3)
    assert (others.addressed, hello.addressed, hello.content, again.addressed) == (False, True, "hello", False)


async def test_a_message_is_placed_by_the_latest_names_and_parents(dc, inbox, receiving):
    chat, category = dc.add_channel("old"), dc.add_category()
    thread = dc.add_thread(chat, "old")
    async with receiving(message_content=True):
        dc.sockets.dispatch("GUILD_UPDATE", dc.api.guilds[dc.guild_id] | {"name": "Server"})
        dc.sockets.dispatch("CHANNEL_UPDATE", dc.chat(chat).wire | {"name": "channel", "parent_id": category})
        dc.sockets.dispatch("THREAD_UPDATE", dc.chat(thread).wire | {"name": "Thread"})
        await dc.say("hi", chat=thread)
        [event] = await inbox.got(1)
    fields = DiscordChat.of(event.chat)
    assert (fields.guild_name, event.chat.name, fields.thread_name) == ("Server", "channel", "Thread")
    assert event.chat.parent_ids == (category, dc.guild_id)


async def test_a_channel_that_was_hidden_is_fetched_once_the_bot_hears_from_it(dc, inbox, receiving):
    chat = dc.add_channel("staff", parent_id=dc.add_category())
    async with receiving(message_content=True):
        dc.sockets.dispatch("CHANNEL_UPDATE", dc.chat(chat).wire | {"name": "___hidden___", "flags": 1 << 17})
        await dc.say("hi", chat=chat)
        [event] = await inbox.got(1)
    assert event.chat.name == "staff"


@pytest.mark.parametrize("event", ["CHANNEL_DELETE", "THREAD_DELETE"])
async def test_a_late_message_from_a_deleted_place_is_set_aside(dc, inbox, receiving, event):
    chat = dc.add_channel()
    thread = dc.add_thread(chat)
    async with receiving(message_content=True):
        place = dc.chat(thread)
        dc.sockets.dispatch(event, dc.api.channels.pop(chat if event == "CHANNEL_DELETE" else thread).wire)
        dc.api.post(place, {"id": "8", "username": "member"}, {"content": "late"})
        await dc.until(lambda: inbox.reasons or inbox.events)
    assert inbox.reasons == ["its channel is gone, or hidden from the bot"]

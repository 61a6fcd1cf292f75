"""Nothing is skipped and nothing overtakes, across restarts and lost sessions."""

import asyncio

import pytest

from chatspan.bridges.discord import Discord
from support.gateway import running


async def test_a_restart_resumes_and_so_gets_even_a_first_dm(dc, inbox, receiving):
    category = dc.add_category()
    thread = dc.add_thread(dc.add_channel(parent_id=category))
    async with receiving():
        await dc.say("before")
        await inbox.got(1)
    await dc.say("first ever", user=43)
    await dc.say("in a thread", chat=thread, mention=True)
    async with receiving():
        events = await inbox.got(3)
    assert [event.content for event in events] == ["before", "first ever", "in a thread"]
    assert events[2].chat.parent_ids == (category, dc.guild_id)
    assert len(dc.sockets.identifies) == 1 and not dc.calls("history")


@pytest.mark.parametrize("code", [4000, 4007, 4009, 1001])
async def test_missed_messages_come_before_live_ones_after_a_lost_session(dc, inbox, receiving, code):
    channel, quiet = dc.add_channel(), dc.add_channel()
    async with receiving():
        await dc.say("0")
        await inbox.got(1)
        dc.disconnect(resume=False, code=code)
        dc.fail("history", 502)
        for n in range(1, 251):
            await dc.say(str(n))
        await dc.say("missed", chat=channel, mention=True, roles=["5"])
        await dc.connected()
        await dc.say("251")
        await dc.say("live", chat=channel, mention=True)
        await inbox.got(254)
    assert inbox.texts(dc.dm()) == [str(n) for n in range(252)]
    assert inbox.texts(channel) == ["missed", "live"]
    assert {event.sender.roles for event in inbox.events if event.chat.id == channel} == {("5",)}
    assert quiet not in {request.ids["channel"] for request in dc.calls("history")}


async def test_a_replay_with_a_hole_is_not_trusted(dc, inbox, receiving):
    async with receiving():
        await dc.say("0")
        await inbox.got(1)
    await dc.say("1")
    await dc.say("2")
    [session] = dc.sockets.sessions.values()
    del session.replay[-2]
    async with receiving():
        await inbox.got(3)
    assert inbox.texts(dc.dm()) == ["0", "1", "2"]


@pytest.mark.parametrize("commits", range(1, 5))
async def test_a_crash_at_any_commit_of_a_catch_up_skips_nothing(dc, inbox, receiving, opened, commits):
    users = range(100, 135)
    async with receiving():
        for user in users:
            await dc.say("before", user=user)
        await inbox.got(len(users))
    dc.disconnect(resume=False)
    for user in users:
        await dc.say("missed", user=user)
    inbox.die_at = inbox.puts + commits
    async with opened() as channel:
        task = asyncio.create_task(channel.receive(inbox))
        await dc.until(lambda: len(dc.sockets.identifies) == 2)
        for user in users[::5]:
            await dc.say("live", user=user)
        with pytest.raises(SystemError):
            await task
    inbox.die_at = None
    async with receiving():
        await inbox.got(2 * len(users) + len(users[::5]))
    for user in users:
        assert inbox.texts(dc.dm(user)) == ["before", "missed", "live"][: 2 + (user % 5 == 0)]


async def test_a_server_that_was_unavailable_and_an_archived_thread_are_caught_up(dc, inbox, receiving):
    channel = dc.add_channel()
    thread = dc.add_thread(channel)
    async with receiving():
        await dc.say("before", chat=thread, mention=True)
        await inbox.got(1)
        dc.disconnect(resume=False)
        await dc.say("then archived", chat=thread, mention=True)
        dc.chat(thread).wire["thread_metadata"]["archived"] = True
        await inbox.got(2)
        dc.sockets.dispatch("GUILD_DELETE", {"id": dc.guild_id, "unavailable": True})
        dc.deny(channel, "view")
        await dc.say("in the outage", chat=channel, mention=True)
        dc.chat(channel).denied.clear()
        await dc.say("elsewhere")
        await inbox.got(3)
        dc.sockets.dispatch("GUILD_CREATE", dc.sockets.guilds()[0])
        await inbox.got(4)
    assert (inbox.texts(thread), inbox.texts(channel)) == (["before", "then archived"], ["in the outage"])


async def test_the_bound_keeps_the_newest_and_says_so(dc, inbox, receiving):
    closed = dc.add_channel()
    async with receiving(catch_up_messages=100):
        await dc.say("before")
        await inbox.got(1)
        dc.disconnect(resume=False)
        for n in range(350):
            await dc.say(str(n))
        await dc.say("unreadable", chat=closed, mention=True)
        dc.deny(closed, "history")
        await dc.connected()
        await dc.say("live", chat=closed, mention=True)
        await inbox.got(102)
    assert inbox.texts(dc.dm()) == ["before", *map(str, range(250, 350))]
    assert inbox.texts(closed) == ["live"] and "catch_up_messages" in inbox.reasons[0]


async def test_strangers_grow_neither_the_cursor_nor_the_marks(dc, inbox, receiving):
    async with receiving():
        await dc.say("before")
        await inbox.got(1)
        size, keys = len(inbox.position), set(inbox.stored)
        for chat in range(1000, 1300):
            await dc.say("spam", user=666, chat=chat, mention=True)
        await dc.say("after")
        await inbox.got(2)
    assert len(inbox.position) <= size + 2 and set(inbox.stored) == keys


async def test_a_dm_that_shared_a_commit_with_a_malformed_event_is_caught_up(dc, tmp_path):
    async with running(tmp_path, Discord(**dc.channel_settings(), owners=[42, 43])):
        await dc.connected()
        await dc.say("malformed", user={"id": 43, "username": 7})
        await dc.say("before")
        await dc.replies(42)
        dc.disconnect(resume=False)
        await dc.say("missed")
        before, missed = await dc.replies(42, 2)
    assert "before" in before and "missed" in missed and not dc.texts(43)


async def test_a_connection_that_falls_silent_is_resumed(dc, inbox, receiving, monkeypatch):
    monkeypatch.setattr("chatspan.bridges.discord._shard.SILENCE_SECONDS", 0.3)
    async with receiving():
        [session] = dc.sockets.sessions.values()
        session.link = None
        await dc.say("into the silence")
        await inbox.got(1)
    assert dc.sockets.resumes and len(dc.sockets.identifies) == 1


@pytest.mark.parametrize("resume", [True, False])
async def test_a_server_that_stays_away_holds_up_no_other_and_is_caught_up_after_a_restart(
    dc, inbox, receiving, monkeypatch, resume
):
    monkeypatch.setattr("chatspan.bridges.discord._intake._DISORDER", 0)
    away, elsewhere = dc.add_channel(), dc.add_channel(guild=dc.add_guild("Another"))
    thread, every_guild = dc.add_thread(away), dc.sockets.guilds
    async with receiving():
        await dc.say("before", chat=thread, mention=True)
        await inbox.got(1)
        dc.sockets.guilds = lambda: [{"id": dc.guild_id, "unavailable": True}, every_guild()[1]]
        dc.disconnect(resume=False)
        await dc.say("missed", chat=away, mention=True)
        await dc.say("then archived", chat=thread, mention=True)
        dc.chat(thread).wire["thread_metadata"]["archived"] = True
        await dc.connected()
        await dc.say("a stranger's, which leaves no mark", chat=elsewhere, user=666)
        await dc.say("live")
        await inbox.got(2)
    if not resume:
        dc.disconnect(resume=False)
    async with receiving():
        dc.sockets.dispatch("GUILD_CREATE", every_guild()[0])
        await inbox.got(4)
    assert (inbox.texts(away), inbox.texts(thread)) == (["missed"], ["before", "then archived"])
    assert len(dc.sockets.identifies) == (2 if resume else 3)
    assert elsewhere not in {request.ids["channel"] for request in dc.calls("history")}


async def test_a_server_that_was_left_in_a_gap_is_no_longer_awaited(dc, inbox, receiving):
    async with receiving():
        dc.sockets.dispatch("GUILD_DELETE", {"id": dc.guild_id, "unavailable": True})
        await dc.until(lambda: dc.guild_id in inbox.position)
        del dc.api.guilds[dc.guild_id]
        dc.disconnect(resume=False)
        await dc.until(lambda: dc.guild_id not in inbox.position)
    assert len(dc.sockets.identifies) == 2

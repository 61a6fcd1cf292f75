"""The fake, as an ordinary discord.py bot meets it."""

import asyncio
import io

import discord
import pytest
import yarl

from chatspan.testing.discord import FakeDiscord


@pytest.fixture
async def plain(monkeypatch):
    async with FakeDiscord() as dc:
        settings = dc.channel_settings()
        monkeypatch.setattr(discord.http.Route, "BASE", settings["api_url"])
        gateway = yarl.URL(settings["gateway_url"])
        monkeypatch.setattr(discord.gateway.DiscordWebSocket, "DEFAULT_GATEWAY", gateway)
        channel = dc.add_channel()
        dc.add_thread(channel)
        async with discord.Client(intents=discord.Intents.default(), guild_ready_timeout=0.01) as client:
            await client.login(dc.token)
            task = asyncio.create_task(client.connect())
            await client.wait_until_ready()
            yield dc, client, client.get_channel(int(channel))
        await task


async def test_a_plain_bot_hears_and_answers_also_across_a_resume(plain):
    dc, client, channel = plain

    @client.event
    async def on_message(message):
        if not message.author.bot:
            await message.reply(f"heard {message.content!r}")

    await dc.say("hi")
    assert await dc.replies(42) == ["heard 'hi'"]
    dc.disconnect()
    await dc.say("hidden without the intent", chat=channel.id)
    assert await dc.replies(channel.id) == ["heard ''"]
    assert (len(dc.sockets.identifies), dc.sockets.resumes) == (1, 1)


async def test_sends_are_held_to_the_rules(plain):
    dc, _, channel = plain
    first = await channel.send("@everyone", nonce="n", file=discord.File(io.BytesIO(b"x"), "a.txt"))
    assert (await channel.send("again", nonce="n")).id == first.id
    [shown] = dc.messages(channel.id)
    assert (shown.pings, shown.files) == (["@everyone"], {"a.txt": b"x"})
    await first.create_thread(name="one")
    for code, call in [(50035, channel.send("😀" * 1001)), (160004, first.create_thread(name="two"))]:
        with pytest.raises(discord.HTTPException) as refusal:
            await call
        assert refusal.value.code == code
    await first.delete()
    with pytest.raises(discord.NotFound):
        await channel.send("again", nonce="n")

"""A REST API that is down while the socket is up, and a socket that keeps closing."""

import asyncio

import pytest

from chatspan.sdk import Address, NotSent, Part, markdown

HELLO = Part(text="hello", tree=markdown.literal("hello"))


async def test_an_outage_of_the_api_alone_is_the_accounts_health_until_it_ends(dc, inbox, receiving):
    dc.sockets.heartbeat_ms = 50
    down = True
    async with receiving() as channel:
        for route in ("send", "me"):
            dc.fail(route, 502, times=10_000, when=lambda _: down)
        for error in (ConnectionError, NotSent):
            with pytest.raises(error):
                await channel.send(Address("discord", dc.dm()), HELLO)
        assert inbox.troubles == ["Discord's API is down: Discord answered 502"]
        beats = inbox.beats
        await dc.until(lambda: len(inbox.troubles) > 2)
        assert inbox.beats == beats
        down = False
        await dc.until(lambda: inbox.beats > beats)


async def test_a_gateway_that_hangs_up_on_every_session_is_not_dialled_without_a_pause(dc, receiving, monkeypatch):
    waits, sleep = [], asyncio.sleep

    async def note(seconds):
        waits.append(seconds)
        await sleep(0)

    monkeypatch.setattr("chatspan.bridges.discord._shard._BRIEF_SECONDS", 30, raising=False)
    async with receiving():
        monkeypatch.setattr(asyncio, "sleep", note)
        for count in range(1, 6):
            dc.disconnect()
            await dc.until(lambda count=count: dc.sockets.resumes == count)
    assert max(waits) == 30


async def test_a_number_of_shards_that_is_recommended_and_refused_is_not_tried_in_a_loop(dc, inbox, opened):
    dc.sockets.refusal = 4011
    async with opened() as channel, asyncio.timeout(10):
        with pytest.raises(ConnectionError, match="shards"):
            await channel.receive(inbox)
    assert len(dc.sockets.identifies) == 2

"""The adapter against the fake, with an inbox that only remembers."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from chatspan.bridges.discord import Discord
from chatspan.testing.discord import FakeDiscord


class Inbox:
    """Admits everyone but user 666. It outlives an adapter, as the store does."""

    def __init__(self, dc):
        self.dc, self.events, self.keys, self.stored, self.position = dc, [], set(), {}, None
        self.puts, self.reasons, self.troubles, self.beats = 0, [], [], 0
        self.die_at = None

    async def put(self, *events, cursor=None, marks=None):
        await asyncio.sleep(0)
        self.puts += bool(events)
        if self.puts == self.die_at:
            raise SystemError("killed before the commit")
        for event in events:
            key = event.chat.id, event.event_id or event.message_id
            if event.sender.id != "666" and key not in self.keys:
                self.keys.add(key)
                self.events.append(event)
                places = (event.chat.id, event.thread_id)
                self.stored |= {f"mark:{place}": marks[place] for place in places if place in (marks or ())}
        self.position = cursor or self.position
        self.dc.changed()

    async def cursor(self):
        return self.position

    async def remember(self, key, value):
        self.stored[key] = value

    async def recall(self):
        return dict(self.stored)

    def set_aside(self, reason, **where):
        self.reasons.append(reason)
        self.dc.changed()

    def alive(self, **about):
        self.beats += 1
        self.dc.changed()

    def trouble(self, problem):
        self.troubles.append(problem)
        self.dc.changed()

    async def got(self, count):
        await self.dc.until(lambda: len(self.events) >= count)
        return self.events

    def texts(self, chat):
        return [event.content for event in self.events if (event.thread_id or event.chat.id) == chat]


@pytest.fixture
async def dc():
    async with FakeDiscord() as fake:
        yield fake


@pytest.fixture
def inbox(dc):
    return Inbox(dc)


@pytest.fixture
def opened(dc):
    @asynccontextmanager
    async def opened(**settings):
        channel = Discord(**dc.channel_settings() | {"rate_limit": False} | settings)
        await channel.open()
        try:
            yield channel
        finally:
            await channel.close()

    return opened


@pytest.fixture
def receiving(dc, inbox, opened):
    """Runs `receive` for the length of an `async with`, from when it is connected."""

    @asynccontextmanager
    async def receiving(**settings):
        beats = inbox.beats
        async with opened(**settings) as channel, asyncio.TaskGroup() as tasks:
            task = tasks.create_task(channel.receive(inbox))
            await dc.until(lambda: inbox.beats > beats)
            yield channel
            task.cancel()

    return receiving

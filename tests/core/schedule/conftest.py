import asyncio

import pytest

from chatspan.sdk import Plugin, hooks


class Events(list):
    """A plugin that keeps one hook's events, for a test to wait on."""

    def __init__(self, hook):
        self.plugin, self._more = Plugin(f"watch-{hook.name}"), asyncio.Event()

        @self.plugin.on(hook)
        async def keep(event, ctx):
            self.append(event)
            self._more.set()

    async def reach(self, count=1):
        async with asyncio.timeout(20):
            while len(self) < count:
                self._more.clear()
                await self._more.wait()


@pytest.fixture
def ended():
    return Events(hooks.subagent_ended)


@pytest.fixture
def sent():
    return Events(hooks.message_sent)

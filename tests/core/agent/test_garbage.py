"""A turn's objects are freed as it ends. A reference cycle among them costs a busy gateway a tenth of its time."""

import gc

from chatspan.sdk import Plugin, hooks
from chatspan.testing import Harness


async def test_a_turn_leaves_none_of_the_gateways_objects_to_the_collector():
    plugin = Plugin("watcher")

    async def look(event, ctx):
        return None

    for hook in (hooks.message_received, hooks.before_agent_run, hooks.message_sending, hooks.message_sent):
        plugin.on(hook)(look)
    async with Harness(plugin) as bot:
        await bot.say("first")
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            await bot.say("second")
            await bot.say("third", sender="member", chat="team")
            gc.collect()
            left = {type(each) for each in gc.garbage}
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
    assert [kind for kind in left if kind.__module__.startswith(("chatspan.core", "chatspan.contrib"))] == []

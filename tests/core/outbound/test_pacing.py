import asyncio

from chatspan.sdk import Limits, Rate
from chatspan.sdk._pacing import Pacer


async def test_a_short_pause_does_not_end_a_longer_one():
    pacer = Pacer()
    pacer.pause("chat", 100)
    pacer.pause("chat", 0)
    await asyncio.sleep(0)
    assert pacer.pause_left("chat") > 90 and not pacer.pause_left("other")
    assert pacer.take_spare(None, "chat", True, is_message=True) is None


async def test_a_place_granted_to_a_cancelled_send_goes_to_the_next():
    pacer, limits = Pacer(), Limits(per_chat=Rate(1, 0))
    (window,) = await pacer.take(limits, "chat", True)
    cancelled, following = (asyncio.create_task(pacer.take(limits, "chat", True)) for _ in range(2))
    await asyncio.sleep(0)
    pacer._free(window)
    cancelled.cancel()
    assert await asyncio.wait_for(following, 10) == [window]

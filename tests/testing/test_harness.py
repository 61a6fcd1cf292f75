import time

from chatspan.testing import Harness


async def test_the_clock_moves_by_what_was_asked_even_after_a_step_of_nothing():
    async with Harness() as bot:
        start = time.time()
        await bot.advance(0)
        await bot.advance(1000)
        assert 1000 <= time.time() - start < 1500
    assert time.time() - start < 500

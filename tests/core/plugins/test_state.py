"""What a plugin stores for a session, it can read again."""

import math

import pytest
from pydantic import BaseModel, computed_field

from chatspan.sdk import Plugin, hooks
from chatspan.testing.harness import Harness


class Cart(BaseModel, extra="forbid"):
    price: float

    @computed_field
    def doubled(self) -> float:
        return self.price * 2


async def test_a_value_is_read_back_or_else_refused_while_the_old_one_stays():
    plugin = Plugin("shop")
    plugin.session_extension(Cart)
    async with Harness(plugin) as bot:
        await bot.say("hi")
        ctx = bot.fired(hooks.message_received)[0].ctx.replace(plugin_id="shop")
        await ctx.set_session_extension(Cart(price=2))
        assert await ctx.get_session_extension(Cart) == Cart(price=2)
        with pytest.raises(ValueError, match="price"):
            await ctx.set_session_extension(Cart(price=math.inf))  # which JSON cannot hold
        assert await ctx.get_session_extension(Cart) == Cart(price=2)

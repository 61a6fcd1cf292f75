"""Showing that the bot is at work."""

import asyncio
from typing import TYPE_CHECKING

from chatspan.sdk import Address, Typing

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account

_REPEAT_SECONDS = 4
_MAX_ERRORS = 3


async def keep_typing(account: "Account", channel: Typing, to: Address, direct: bool) -> None:
    errors = 0
    while errors < _MAX_ERRORS:
        if (places := account.spare(to, direct, is_message=False)) is not None:
            result = await account.try_once(places, to, channel.typing)
            errors = errors + 1 if isinstance(result, BaseException) else 0
        await asyncio.sleep(_REPEAT_SECONDS)

"""Showing that the bot is at work."""

import asyncio

from chatspan.core.accounts.account import Account
from chatspan.sdk import Address, Typing

_REPEAT_SECONDS = 4
_MAX_ERRORS = 3


async def keep_typing(account: Account, channel: Typing, to: Address, direct: bool) -> None:
    """Renew the indicator until this is cancelled. It uses only the part of the rate limit that replies can spare."""
    errors = 0
    while errors < _MAX_ERRORS:
        slots = account.spare(to, direct, is_message=False)
        if slots is not None:
            result = await account.try_once(slots, to, channel.typing)
            errors = errors + 1 if isinstance(result, BaseException) else 0
        await asyncio.sleep(_REPEAT_SECONDS)

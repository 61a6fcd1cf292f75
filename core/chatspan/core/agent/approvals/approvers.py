"""Finding the chats in which approvers can be asked with nobody else reading."""

import asyncio
import logging
from typing import TYPE_CHECKING

from chatspan.core.base.deadline import isolated
from chatspan.core.base.tasks import back_off
from chatspan.sdk import Address, Rejected

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account
    from chatspan.core.app.runtime import Runtime

log = logging.getLogger("chatspan")

_OPEN_SECONDS = 10
_OPEN_TRIES = 3


async def direct_chats_of_approvers(runtime: "Runtime") -> list[Address]:
    named = runtime.setup.config.security.approvers
    searches = []
    for account in runtime.accounts.values():
        prefix = f"{account.id}:"
        here = {name.removeprefix(prefix) for name in named if name.startswith(prefix)}
        searches += [_direct_chat(account, sender_id) for sender_id in sorted(here if named else account.access.owners)]
    return list(dict.fromkeys(filter(None, await asyncio.gather(*searches))))


async def _direct_chat(account: "Account", sender_id: str) -> Address | None:
    """The chat in which they last wrote to the bot, or else one that the platform opens."""
    if chat_id := account.access.direct_chats.get(sender_id):
        return Address(account.id, chat_id)
    if account.direct_chats is None:
        return None
    for tries in range(1, _OPEN_TRIES + 1):
        try:
            opened = await isolated(_OPEN_SECONDS, account.direct_chats.open_direct_chat(sender_id))
        except Exception as error:
            if isinstance(error, Rejected) or tries == _OPEN_TRIES:
                log.warning("%s: could not open a direct chat with the approver %s: %r", account.id, sender_id, error)
                break
            await asyncio.sleep(back_off(tries))
        else:
            return Address(account.id, str(opened))
    return None

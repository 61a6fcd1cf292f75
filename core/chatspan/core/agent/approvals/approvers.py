"""Putting an approval's question before the approvers, and before nobody else."""

import asyncio
import logging

from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.accounts.approvers import may_approve
from chatspan.core.base.current import Current
from chatspan.core.base.deadline import isolated
from chatspan.core.config import Config
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit
from chatspan.sdk import Address, Context, Dispatch, Rejected, net

from .question import Question, wording

log = logging.getLogger("chatspan")

_OPEN_SECONDS = 10
_OPEN_TRIES = 3


class Approvers:
    def __init__(self, accounts: Accounts, config: Current[Config], dispatcher: Dispatcher) -> None:
        self._accounts = accounts
        self._config = config
        self._dispatcher = dispatcher

    async def ask(self, ctx: Context, id: str, question: Question, commit: Commit) -> tuple[int, ...] | None:
        """Gives the ids of the deliveries that go to an approver, or `None` if the question can have no answer.

        With no delivery, the operator can still decide from the command line or the control page.
        """
        security = self._config.value.security
        if not (security.approvers or any(account.access.owners for account in self._accounts.values())):
            return None
        onlookers = []
        if ctx.address and self._is_approvers_own_call(ctx):
            chats = [ctx.address]
        else:
            chats = await self._direct_chats()
            if security.ask_in_groups and ctx.address and ctx.chat and ctx.chat.kind != "direct":
                onlookers = [ctx.address]

        deliveries = []
        hooks_stopped_all = bool(chats)
        for to in (*onlookers, *chats):
            message = Dispatch(to, (wording(id, question),), "notice")
            sent = await self._dispatcher.dispatch(Scope.of(ctx), ctx, message, commit)
            hooks_stopped_all = hooks_stopped_all and not sent.delivery_ids
            if to in chats and sent.message.to == to and sent.delivery_ids and not sent.refused:
                deliveries.append(int(sent.delivery_ids[-1]))
        if hooks_stopped_all:
            return None
        if not deliveries:
            log.warning(
                "No approver could be sent approval %s. Have one write to the bot directly, "
                "or decide it with `chatspan approvals`.",
                id,
            )
        return tuple(deliveries)

    def _is_approvers_own_call(self, ctx: Context) -> bool:
        account = self._accounts.get(ctx.account_id or "")
        return bool(account and ctx.sender and may_approve(self._config.value, account, ctx.sender.id))

    async def _direct_chats(self) -> list[Address]:
        named = self._config.value.security.approvers
        searches = []
        for account in self._accounts.values():
            prefix = f"{account.id}:"
            here = {name.removeprefix(prefix) for name in named if name.startswith(prefix)}
            sender_ids = here if named else account.access.owners
            searches += [_direct_chat(account, sender_id) for sender_id in sorted(sender_ids)]
        return list(dict.fromkeys(filter(None, await asyncio.gather(*searches))))


async def _direct_chat(account: Account, sender_id: str) -> Address | None:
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
            await asyncio.sleep(net.back_off(tries))
        else:
            return Address(account.id, str(opened))
    return None

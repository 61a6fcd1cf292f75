"""Stops and approvals, which act as they arrive. Waiting in line, they would wait for the turn that they concern."""

from chatspan.core.accounts.account import Accounts
from chatspan.core.agent.approvals import Approvals
from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.base.outcomes import STOPPED
from chatspan.core.base.tasks import Tasks
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.store.inbox import Task
from chatspan.sdk import Address

from .commands import parse
from .item import InboxItem
from .session import Session


class Controls:
    def __init__(
        self, accounts: Accounts, outbox: Outbox, lifecycle: Lifecycle, approvals: Approvals, turn_tasks: Tasks
    ) -> None:
        self._accounts = accounts
        self._outbox = outbox
        self._lifecycle = lifecycle
        self._approvals = approvals
        self._turn_tasks = turn_tasks

    def act(self, session: Session, item: InboxItem) -> None:
        """If the row is a stop or an approval, act on it and set `item.control`.

        It is then taken in like any other event, which sends the answer.
        """
        event = item.body
        if isinstance(event, Task):
            if event.kind == "stop":
                session.stop(STOPPED)
            return
        if "/" not in event.content:
            return
        account = self._accounts.get(item.account_id)
        if account is None:
            return
        name, arguments = parse(event)
        if name == "stop" and event.kind == "message":
            stops_everyone = event.chat.kind == "direct" or event.sender.id in account.access.owners
            sender_id = None if stops_everyone else event.sender.id
            found = session.stop(STOPPED, sender_id)
            here = Address(account.id, event.chat.id, event.thread_id)
            item.control = self._turn_tasks.spawn(self._stop_the_rest(session.key, here, sender_id, found))
        elif name == "approve":
            item.control = self._turn_tasks.spawn(self._approvals.answer(account, event.sender.id, arguments))

    async def _stop_the_rest(self, session_key: str, here: Address, sender_id: str | None, found_turn: bool) -> str:
        """Stop the undelivered replies, subagents and background commands too, and say what the chat is to be told."""
        dropped = await self._outbox.stop(here, sender_id)
        children = await self._lifecycle.end_children(session_key, "killed", sender_id)
        return "Stopped." if found_turn or dropped or children else "Nothing of yours is running."

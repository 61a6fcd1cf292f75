"""What happens as a stored row reaches its session: it joins the queue, unless the session's backlog is full.

Stops and approvals also act at this point. In line, they would wait for the very turn that they concern.
"""

import time
from dataclasses import dataclass

from chatspan.core.accounts.account import Accounts
from chatspan.core.agent.approvals import Approvals
from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.base.outcomes import STOPPED, Code, Outcome
from chatspan.core.base.tasks import Tasks
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.store.inbox import Task
from chatspan.sdk import Address, InboundEvent

from .commands import parse
from .item import InboxItem
from .loops import SessionLoops
from .rejections import Rejections
from .session import Session

_NOTICE_SECONDS = 60
_SHARES = 50
"""In a shared chat whose backlog is full, each sender may still have one of this many shares of it waiting."""
_FULL = "Too many messages are waiting here, so I am skipping new ones. Please try again later."


@dataclass(eq=False, repr=False)
class Arrivals:
    accounts: Accounts
    outbox: Outbox
    lifecycle: Lifecycle
    approvals: Approvals
    loops: SessionLoops
    rejections: Rejections
    turn_tasks: Tasks

    def arrive(self, session: Session, item: InboxItem) -> None:
        self._act_at_once(session, item)
        room = item.scope.registry.config.limits.session_backlog
        if item.control:
            room *= 2  # it has acted in any case; its answer has more room than a message, but not without end
        body = item.body
        if session.open <= room or item.recovered or isinstance(body, Task) or self._has_share(session, item, body):
            self.loops.enqueue(session, item)
        else:
            self._refuse(session, item, body)

    def _act_at_once(self, session: Session, item: InboxItem) -> None:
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
        account = self.accounts.get(item.account_id)
        if account is None:
            return
        name, arguments = parse(event)
        if name == "stop" and event.kind == "message":
            stops_everyone = event.chat.kind == "direct" or event.sender.id in account.access.owners
            sender_id = None if stops_everyone else event.sender.id
            found = session.stop(STOPPED, sender_id)
            here = Address(account.id, event.chat.id, event.thread_id)
            item.control = self.turn_tasks.spawn(self._stop_the_rest(session.key, here, sender_id, found))
        elif name == "approve":
            item.control = self.turn_tasks.spawn(self.approvals.answer(account, event.sender.id, arguments))

    async def _stop_the_rest(self, session_key: str, here: Address, sender_id: str | None, found_turn: bool) -> str:
        """Stop the undelivered replies, subagents and background commands too, and say what the chat is to be told."""
        dropped = await self.outbox.stop(here, sender_id)
        children = await self.lifecycle.end_children(session_key, "killed", sender_id)
        return "Stopped." if found_turn or dropped or children else "Nothing of yours is running."

    def _has_share(self, session: Session, item: InboxItem, event: InboundEvent) -> bool:
        """One member's flood must not shut the others out. With many flooding, only owners get past a hard bound."""
        account = self.accounts.get(item.account_id)
        if account is None or event.chat.kind == "direct":
            return False
        backlog = item.scope.registry.config.limits.session_backlog
        running = session.run.items if session.run else ()
        held = [other.body for other in (*session.arrivals, *session.waiting, *running)]
        if len(held) >= 3 * backlog and event.sender.id not in account.access.owners:
            return False
        theirs = sum(isinstance(body, InboundEvent) and body.sender.id == event.sender.id for body in held)
        return theirs < max(1, backlog // _SHARES)

    def _refuse(self, session: Session, item: InboxItem, event: InboundEvent) -> None:
        """Someone who expects an answer is told, but not more than once a minute."""
        account = self.accounts.get(item.account_id)
        is_overheard = not event.addressed and account and account.access.needs_mention(event.chat, event.thread_id)
        expects_answer = event.kind == "message" and not (is_overheard or item.control)
        notice = None
        if expects_answer and time.monotonic() - session.told_full_at > _NOTICE_SECONDS:
            session.told_full_at = time.monotonic()
            notice = _FULL
        self.turn_tasks.spawn(self.rejections.refuse(item, Outcome(Code.BACKLOG_FULL), notice))

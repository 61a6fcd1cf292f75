"""What happens as a stored row reaches its session: it joins the queue, unless the session's backlog is full."""

import time

from chatspan.core.accounts.account import Accounts
from chatspan.core.base.current import Current
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.base.tasks import Tasks
from chatspan.core.config import Config
from chatspan.core.store.inbox import Task
from chatspan.sdk import InboundEvent

from .controls import Controls
from .item import InboxItem
from .loops import SessionLoops
from .rejections import Rejections
from .session import Session

_NOTICE_SECONDS = 60
_SHARES = 50
"""In a shared chat whose backlog is full, each sender may still have one of this many shares of it waiting."""
_FULL = "Too many messages are waiting here, so I am skipping new ones. Please try again later."


class Arrivals:
    def __init__(
        self,
        config: Current[Config],
        accounts: Accounts,
        controls: Controls,
        loops: SessionLoops,
        rejections: Rejections,
        turn_tasks: Tasks,
    ) -> None:
        self._config = config
        self._accounts = accounts
        self._controls = controls
        self._loops = loops
        self._rejections = rejections
        self._turn_tasks = turn_tasks

    def arrive(self, session: Session, item: InboxItem) -> None:
        self._controls.act(session, item)
        room = self._config.value.limits.session_backlog
        if item.control:
            room *= 2  # it has acted in any case; its answer has more room than a message, but not without end
        body = item.body
        if session.open <= room or item.recovered or isinstance(body, Task) or self._has_share(session, item, body):
            self._loops.enqueue(session, item)
        else:
            self._refuse(session, item, body)

    def _has_share(self, session: Session, item: InboxItem, event: InboundEvent) -> bool:
        """One member's flood must not shut the others out. With many flooding, only owners get past a hard bound."""
        account = self._accounts.get(item.account_id)
        if account is None or event.chat.kind == "direct":
            return False
        backlog = self._config.value.limits.session_backlog
        running = session.run.items if session.run else ()
        held = [other.body for other in (*session.arrivals, *session.waiting, *running)]
        if len(held) >= 3 * backlog and event.sender.id not in account.access.owners:
            return False
        theirs = sum(isinstance(body, InboundEvent) and body.sender.id == event.sender.id for body in held)
        return theirs < max(1, backlog // _SHARES)

    def _refuse(self, session: Session, item: InboxItem, event: InboundEvent) -> None:
        """Someone who expects an answer is told, but not more than once a minute."""
        account = self._accounts.get(item.account_id)
        is_overheard = not event.addressed and account and account.access.needs_mention(event.chat, event.thread_id)
        expects_answer = event.kind == "message" and not (is_overheard or item.control)
        notice = None
        if expects_answer and time.monotonic() - session.told_full_at > _NOTICE_SECONDS:
            session.told_full_at = time.monotonic()
            notice = _FULL
        self._turn_tasks.spawn(self._rejections.refuse(item, Outcome(Code.BACKLOG_FULL), notice))

"""Keeping histories in line with what the chats really got.

Only a history's own session may write to it, and that may be busy or on another node. So nothing here touches a
history: it queues a task for the session, in the commit that calls for the change.
"""

import logging

from chatspan.core.accounts.account import Accounts
from chatspan.core.accounts.session_keys import SessionKeys
from chatspan.core.store import Commit, Store
from chatspan.core.store.inbox import Task, add_task
from chatspan.sdk import Address, Context

from .guards import Sent
from .item import OutboxItem

log = logging.getLogger("chatspan")


class HistoryNotes:
    def __init__(self, store: Store, session_keys: SessionKeys, accounts: Accounts) -> None:
        self._store = store
        self._session_keys = session_keys
        self._accounts = accounts

    def holder_of(self, ctx: Context, to: Address, history_key: str) -> str:
        """The session whose history holds a message that a person's turn has sent to another chat than its own."""
        return self._session_keys.at(to) if _answers_a_message(ctx) else history_key

    def note(self, commit: Commit, ctx: Context, sent: Sent, once: str | None = None) -> bool:
        """Put what was sent, as the hooks left it, into the history of the chat that it went to.

        Say whether that is another session than the context's. If not, the turn itself has to keep the text.
        """
        text = sent.text() if sent.delivery_ids else ""
        to = sent.message.to
        if not text or (to == ctx.address and _answers_a_message(ctx)):
            return False
        key = self._session_keys.at(to)
        if key == ctx.session_key:
            return False
        account = self._accounts.get(to.account_id)
        source = Context(
            channel=account.channel.name if account else None,
            account_id=to.account_id,
            address=to,
            agent_id=ctx.agent_id or "default",
            trigger=ctx.trigger or "cron",
            job_id=ctx.job_id,
        )
        add_task(self._store, commit, key, Task("note", source, text), once)
        return True

    def correct(self, commit: Commit, item: OutboxItem, delivered: str) -> None:
        """A reply enters the history before it is sent. Put that right if the chat has got only `delivered`."""
        before = item.content if item.remembered is None else item.remembered
        if item.history_key is None or delivered == before:
            return
        try:
            keys = {item.history_key}
            if not _answers_a_message(item.ctx):  # `note` has put it into the chat's own history as well
                keys.add(self._session_keys.at(item.to))
            for key in keys:
                add_task(self._store, commit, key, Task("correction", item.ctx, delivered, {"before": before}))
        except Exception:  # the row must end all the same
            log.exception("The history of %s could not be corrected", item.history_key)


def _answers_a_message(ctx: Context) -> bool:
    """As against a job, a heartbeat or a subagent, which has a history of its own beside the chat's."""
    return ctx.trigger in (None, "user")

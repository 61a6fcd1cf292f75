"""Remembering which messages were blocked, so that quoting one does not bring its text back."""

from typing import TYPE_CHECKING

from chatspan.core.store import Batch, Commit, Store
from chatspan.sdk import InboundEvent

if TYPE_CHECKING:
    from chatspan.core.inbound.item import InboxItem

_MARK = "INSERT INTO blocked VALUES (?) ON CONFLICT DO NOTHING"
_IS_MARKED = Batch("SELECT message_key FROM blocked WHERE message_key IN ({rows})")


def mark_blocked(commit: Commit, work: "InboxItem") -> None:
    """With the pieces of its album or paste."""
    if isinstance(event := work.body, InboundEvent):
        commit.add(_MARK, repr((work.account_id, event.chat.id, event.message_id)))
    for other in work.merged:
        mark_blocked(commit, other)


async def without_blocked_quote(store: Store, account_id: str, event: InboundEvent) -> InboundEvent:
    quoted = event.reply_to
    if quoted and quoted.body and await store.query(_IS_MARKED, repr((account_id, event.chat.id, quoted.id))):
        return event.replace(reply_to=quoted.replace(body=None, sender=None))
    return event

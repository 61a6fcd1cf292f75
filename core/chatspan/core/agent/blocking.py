"""Remembering which messages were blocked, so that quoting one does not bring its text back."""

from chatspan.sdk import InboundEvent

from ..store import Batch, Commit, Store

_MARK = "INSERT INTO blocked VALUES (?) ON CONFLICT DO NOTHING"
_IS_MARKED = Batch("SELECT message_key FROM blocked WHERE message_key IN ({rows})")


def mark_blocked(commit: Commit, account_id: str, event: InboundEvent) -> None:
    commit.add(_MARK, repr((account_id, event.chat.id, event.message_id)))


async def was_blocked(store: Store, account_id: str, quoting: InboundEvent) -> bool:
    assert quoting.reply_to
    return bool(await store.query(_IS_MARKED, repr((account_id, quoting.chat.id, quoting.reply_to.id))))

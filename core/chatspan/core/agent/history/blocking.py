"""Remembering which messages were blocked, so that quoting one does not bring its text back."""

from collections.abc import Iterable

from chatspan.core.store import Batch, Commit, Store
from chatspan.sdk import InboundEvent

_MARK = "INSERT INTO blocked (message_key) VALUES (?) ON CONFLICT DO NOTHING"
_IS_MARKED = Batch("SELECT message_key FROM blocked WHERE message_key IN ({rows})")


def mark_blocked(commit: Commit, account_id: str, events: Iterable[InboundEvent]) -> None:
    for event in events:
        commit.add(_MARK, _key(account_id, event.chat.id, event.message_id))


async def without_blocked_quote(store: Store, account_id: str, event: InboundEvent) -> InboundEvent:
    quoted = event.reply_to
    if quoted and quoted.body and await store.query(_IS_MARKED, _key(account_id, event.chat.id, quoted.id)):
        return event.replace(reply_to=quoted.replace(body=None, sender=None))
    return event


def _key(account_id: str, chat_id: str, message_id: str) -> str:
    return repr((account_id, chat_id, message_id))

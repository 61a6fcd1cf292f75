"""Finding the events that an operator names, by a chat, a message or a session."""

from contextlib import suppress
from statistics import mode

from chatspan.core.base.checks import MALFORMED
from chatspan.core.store import Store, inbox, sessions


async def newest(store: Store, account: str | None, chat: str | None, message: str | None, limit: int) -> list[int]:
    """The ids of the newest events that match all that is given."""
    if chat is None and message is None:
        return await inbox.recent_events(store, account, limit)
    ids: set[int] = set()
    for account_id in [account] if account else await inbox.account_ids(store):
        if message is not None:
            ids.update(await _of_message(store, account_id, chat, message, limit))
        elif chat is not None:
            ids.update(await inbox.in_chat(store, account_id, chat, limit))
    return sorted(ids, reverse=True)[:limit]


async def of_session(store: Store, key: str, limit: int) -> list[int]:
    """No index holds session keys. Recent rows are read, and those of the chat where it last spoke."""
    ids = await inbox.recent_of_session(store, key, limit)
    record = None
    with suppress(*MALFORMED):
        record = await sessions.load(store, key)
    if len(ids) < limit and record and record.address:
        ids += await inbox.in_chat(store, record.address.account_id, record.address.chat_id, limit, key)
    return sorted(set(ids), reverse=True)[:limit]


async def _of_message(store: Store, account: str, chat: str | None, message: str, limit: int) -> list[int]:
    """No index holds message ids. Recent rows are read, and an older message is looked up by its event's id."""
    ids = await inbox.recent_of_message(store, account, chat, message, limit)
    event_id = await _prefix_of_event_ids(store, account) + message
    if chat is not None:
        ids += await inbox.with_event_id(store, account, chat, event_id)
    elif len(ids) < limit:
        ids += await inbox.with_event_id_in_any_chat(store, account, event_id)
    return ids


async def _prefix_of_event_ids(store: Store, account: str) -> str:
    """What an adapter puts before a message's id to make its event's, such as the bot's id. Often nothing."""
    sample = await inbox.sample_ids(store, account)
    prefixes = [event.removesuffix(message) for event, message in sample if event.endswith(message)]
    return mode(prefixes or [""])

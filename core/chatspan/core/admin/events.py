"""Finding events in the inbox, by way of the two indexes that the message path keeps anyway."""

from contextlib import suppress
from statistics import mode

import msgspec

from chatspan.core.agent.history.recent import SessionRecord
from chatspan.core.base.checks import MALFORMED
from chatspan.core.store import Store

_RECENT_ROWS = 10_000
_CHATS_AT_ONCE = 5000

_RECENT = f"""SELECT id FROM (SELECT id, account_id, chat_id, message_id, session_key FROM inbox
    ORDER BY id DESC LIMIT {_RECENT_ROWS}) AS recent WHERE {{condition}} ORDER BY id DESC LIMIT ?"""
_NEXT_ACCOUNT = "SELECT min(account_id) FROM inbox WHERE account_id > ?"
# "+ 0" keeps the planner from walking the whole table backwards in search of a quiet chat.
_IN_CHAT = "SELECT id FROM inbox WHERE account_id = ? AND chat_id = ? ORDER BY id + 0 DESC LIMIT ?"
_IN_SESSION = """SELECT id FROM inbox WHERE account_id = ? AND chat_id = ? AND session_key = ?
    ORDER BY id + 0 DESC LIMIT ?"""
_SAMPLE = "SELECT event_id, message_id FROM inbox WHERE account_id = ? ORDER BY chat_id, event_id LIMIT 50"
_EVENT = "SELECT id FROM inbox WHERE account_id = ? AND chat_id = ? AND event_id = ?"
# The index leads with the chat, so this steps from chat to chat and looks the event up in each.
_IN_ANY_CHAT = f"""WITH RECURSIVE chats (chat, n) AS (
        SELECT CAST(? AS TEXT), 0
        UNION ALL SELECT (SELECT min(chat_id) FROM inbox WHERE account_id = ? AND chat_id > chat), n + 1
        FROM chats WHERE chat IS NOT NULL AND n < {_CHATS_AT_ONCE}),
    found AS (SELECT n, chat, (SELECT id FROM inbox WHERE account_id = ? AND chat_id = chat AND event_id = ?) AS id
        FROM chats WHERE n > 0)
    SELECT n, chat, id FROM found WHERE id IS NOT NULL OR n = {_CHATS_AT_ONCE}"""


async def accounts(store: Store) -> list[str]:
    """Those that have events, configured or not."""
    found = [""]
    while following := (await store.query(_NEXT_ACCOUNT, found[-1]))[0][0]:
        found.append(following)
    return found[1:]


async def newest(store: Store, account: str | None, chat: str | None, message: str | None, limit: int) -> list[int]:
    """The ids of the newest events that match all that is given."""
    if chat is None and message is None:
        condition = "account_id = ?" if account else "account_id <> ?"
        return [id for (id,) in await store.query(_RECENT.format(condition=condition), account or "", limit)]
    ids: set[int] = set()
    for each in [account] if account else await accounts(store):
        if message is None:
            rows = await store.query(_IN_CHAT, each, chat, limit)
        else:
            # No index holds message ids. Recent rows are read, which finds edits and reactions too.
            condition = "account_id = ? AND message_id = ? AND chat_id = coalesce(?, chat_id)"
            rows = await store.query(_RECENT.format(condition=condition), each, message, chat, limit)
            event_id = await _prefix_of_event_ids(store, each) + message
            if chat is not None:
                rows += await store.query(_EVENT, each, chat, event_id)
            elif len(rows) < limit:
                ids |= await _in_any_chat(store, each, event_id)
        ids.update(id for (id,) in rows)
    return sorted(ids, reverse=True)[:limit]


async def of_session(store: Store, key: str, limit: int) -> list[int]:
    """No index holds session keys. Recent rows are read, and those of the chat where it last spoke."""
    rows = await store.query(_RECENT.format(condition="session_key = ?"), key, limit)
    for (record,) in await store.query("SELECT record FROM sessions WHERE session_key = ?", key):
        to = None
        with suppress(*MALFORMED):
            to = msgspec.json.decode(record, type=SessionRecord).address
        if len(rows) < limit and to:
            rows += await store.query(_IN_SESSION, to.account_id, to.chat_id, key, limit)
    return sorted({id for (id,) in rows}, reverse=True)[:limit]


async def _prefix_of_event_ids(store: Store, account: str) -> str:
    """What an adapter puts before a message's id to make its event's, such as the bot's id. Often nothing."""
    sample: list[tuple[str, str]] = await store.query(_SAMPLE, account)
    return mode([event.removesuffix(message) for event, message in sample if event.endswith(message)] or [""])


async def _in_any_chat(store: Store, account: str, event_id: str) -> set[int]:
    ids: set[int] = set()
    after: str | None = ""
    while after is not None:
        rows = await store.query(_IN_ANY_CHAT, after, account, account, event_id)
        ids.update(id for _, _, id in rows if id)
        after = next((chat for n, chat, _ in rows if n == _CHATS_AT_ONCE), None)
    return ids

"""The record of events that were not admitted, for `chatspan why`. It keeps ids and the reason, and never text."""

import logging
import zlib

from cachetools import TTLCache

from chatspan.core.base import clock
from chatspan.core.base.caches import expiring
from chatspan.core.base.outcomes import Outcome
from chatspan.core.store import Store

log = logging.getLogger("chatspan")

REFUSAL_SLOTS = 512
_WRITES_PER_SECOND = 64

_PUT = """INSERT INTO refusals (slot, at, account_id, chat_id, sender_id, message_id, reason, code)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (slot) DO UPDATE SET at = excluded.at,
    account_id = excluded.account_id, chat_id = excluded.chat_id, sender_id = excluded.sender_id,
    message_id = excluded.message_id, reason = excluded.reason, code = excluded.code"""


class RefusalLog:
    """Strangers cause these writes, so both the table's size and the rate of writing are fixed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent: TTLCache[int, str] = expiring(_WRITES_PER_SECOND, 1)

    def record(
        self,
        account_id: str,
        outcome: Outcome,
        chat_id: str | None,
        sender_id: str | None,
        message_id: str | None,
        *,
        each: bool = False,
    ) -> None:
        """A sender's latest refusal replaces the one before, unless `each` message is to have its own."""
        reason = str(outcome)
        subject = (account_id, chat_id, sender_id, reason, message_id if each else None)
        slot = zlib.crc32(repr(subject).encode()) % REFUSAL_SLOTS
        if self._recent.get(slot) == reason or len(self._recent) >= self._recent.maxsize:
            return
        if self._store.problem:
            return  # they would pile up in memory for as long as the outage lasts
        self._recent[slot] = reason
        log.debug("%s: not admitted (chat %s, sender %s): %s", account_id, chat_id, sender_id, reason)
        code = outcome.code.value
        self._store.write(_PUT, slot, clock.stamp(), account_id, chat_id, sender_id, message_id, reason, code)

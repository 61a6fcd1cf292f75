"""How much unfinished work all the nodes have between them."""

import asyncio
from collections import Counter

from chatspan.core.base.current import Current
from chatspan.core.base.progress import Progress
from chatspan.core.config import Config
from chatspan.core.store import inbox as inbox_table
from chatspan.core.store import outbox as outbox_table
from chatspan.core.store.postgres import PostgresStore

_SETTLE_POLL_SECONDS = 0.01
_OPEN_ELSEWHERE = f"{inbox_table.OPEN_ELSEWHERE} UNION ALL {outbox_table.OPEN_ELSEWHERE} LIMIT 1"


class SharedBacklog:
    """An estimate, so that no message waits for a count: the store's last one, plus what this node has added since.

    The `Cluster` calls `recount` whenever `recount_due` is set.
    """

    holder = ""
    """New rows are left in the store, for whichever node leases their session."""

    def __init__(self, store: PostgresStore, config: Current[Config], progress: Progress) -> None:
        self._store = store
        self._config = config
        self._progress = progress
        self._open: Counter[str] = Counter()
        """Open inbox and outbox rows by account. The gateway's own tasks are under ''."""
        self.full_chats: set[tuple[str, str]] = set()
        """The account and chat of each that has `limits.chat_outbox` replies waiting. It is changed in place."""
        self.recount_due = asyncio.Event()

    def has_room(self, account_id: str = "") -> bool:
        return self._open[account_id] < self._config.value.limits.open_events

    def left_in_store(self, account_id: str, rows: int) -> None:
        self._open[account_id] += rows
        if not self.has_room(account_id):
            self.recount_due.set()

    async def others_have_settled(self) -> bool:
        if await self._store.query(_OPEN_ELSEWHERE, self._store.node, self._store.node):
            await asyncio.sleep(_SETTLE_POLL_SECONDS)  # the caller asks again at once
            return False
        return True

    def is_any_full(self) -> bool:
        return bool(self.full_chats) or not all(map(self.has_room, self._open))

    async def recount(self) -> None:
        before = self._open.copy()
        # The inbox is read first, so a message that turns into a reply meanwhile is counted twice rather than never.
        in_inbox, in_outbox, full_chats = await asyncio.gather(
            inbox_table.open_by_account(self._store),
            outbox_table.open_by_account(self._store),
            outbox_table.full_chats(self._store, self._config.value.limits.chat_outbox),
        )
        added_meanwhile = self._open - before
        self._open = Counter(dict(in_inbox)) + Counter(dict(in_outbox)) + added_meanwhile
        self.full_chats.clear()
        self.full_chats.update(full_chats)
        self._progress.notify()

"""What one sender may use: messages a minute, tokens a day, and for bots, turns in a row."""

import time
from typing import TYPE_CHECKING

from cachetools import TTLCache

from chatspan.core.base.caches import expiring
from chatspan.core.store import Batch, Commit, Store
from chatspan.sdk import ChannelSettings

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account

    from .item import InboxItem
    from .session import Session

OPEN_MESSAGES_PER_MINUTE = 30
_SENDERS = 50_000

_TOKENS = Batch("SELECT sender_key, day, tokens FROM token_use WHERE sender_key IN ({rows})")
_SPEND = """INSERT INTO token_use (sender_key, day, tokens) VALUES (?, ?, ?)
    ON CONFLICT (sender_key, day) DO UPDATE SET tokens = token_use.tokens + excluded.tokens"""


def today() -> int:
    return int(time.time() // 86400)


class SenderLimits:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._counts: dict[str, tuple[float, int]] = {}
        """For each sender, when the first message of their minute was written, and how many it has had."""
        self._minute_began = float("-inf")
        self._told: TTLCache[str, bool] = expiring(_SENDERS, 60)

    async def refusal(self, session: "Session", account: "Account", work: "InboxItem") -> tuple[str, str | None] | None:
        """The outcome of a message past a limit, and a notice unless the sender has just had one."""
        settings, record = account.settings, session.history.record
        ctx = work.ctx
        assert record and ctx.sender
        record.bot_turns = record.bot_turns + 1 if ctx.sender.is_bot else 0
        if record.bot_turns > settings.max_bot_turns:
            return "over the limit: max_bot_turns", None  # a notice would feed the loop
        if ctx.is_owner:
            return None
        key = f"{account.id}:{ctx.sender.id}"
        per_minute = _per_minute(settings)
        if per_minute and await session.runtime.placement.count_message(key, work.written_at) > per_minute:
            return self._over(
                key, "messages_per_minute", "You are writing faster than I may answer. Please wait a minute."
            )
        if settings.tokens_per_day and await self.is_spent(account, ctx.sender.id):
            return self._over(key, "tokens_per_day", "You have used today's allowance. Please come back tomorrow.")
        return None

    async def is_spent(self, account: "Account", sender_id: str) -> bool:
        if not (allowance := account.settings.tokens_per_day):
            return False
        rows = await self._store.query(_TOKENS, f"{account.id}:{sender_id}")
        return bool(sum(tokens for _, day, tokens in rows if day == today()) >= allowance)

    def spend(self, commit: Commit, account: "Account", sender_id: str, tokens: int) -> None:
        if account.settings.tokens_per_day and tokens:
            commit.add(_SPEND, f"{account.id}:{sender_id}", today(), tokens)

    def count(self, key: str, written_at: float) -> int:
        """It goes by when messages were written, since those that waited through an outage arrive all at once."""
        if time.monotonic() - self._minute_began >= 60 or len(self._counts) >= _SENDERS:
            self._counts = {}
            self._minute_began = time.monotonic()
        began, count = self._counts.get(key, (written_at, 0))
        if abs(written_at - began) >= 60:
            began = written_at
            count = 0
        self._counts[key] = (began, count + 1)
        return count + 1

    def _over(self, key: str, setting: str, notice: str) -> tuple[str, str | None]:
        told = key in self._told
        if not told:
            self._told[key] = True
        return f"over the sender's limit: {setting}", None if told else notice


def _per_minute(settings: ChannelSettings) -> int:
    if settings.messages_per_minute is not None:
        return settings.messages_per_minute
    return OPEN_MESSAGES_PER_MINUTE if "open" in (settings.dm_policy, settings.group_policy) else 0

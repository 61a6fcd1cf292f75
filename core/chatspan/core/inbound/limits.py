"""What one sender may use: messages a minute, tokens a day, and for bots, turns in a row."""

import time
from typing import NamedTuple, Protocol

from cachetools import TTLCache

from chatspan.core.accounts.account import Account
from chatspan.core.accounts.token_use import TokenUse
from chatspan.core.base.caches import expiring
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.store.sessions import SessionRecord
from chatspan.sdk import ChannelSettings

from .item import InboxItem

OPEN_MESSAGES_PER_MINUTE = 30
"""The default for an account that admits anyone."""
_MAX_SENDERS = 50_000
_TOO_FAST = "You are writing faster than I may answer. Please wait a minute."
_ALLOWANCE_SPENT = "You have used today's allowance. Please come back tomorrow."


class MessageCounter(Protocol):
    async def count(self, sender_key: str, written_at: float) -> int:
        """Count one more of a sender's messages, and say how many they wrote in the same minute."""


class LocalCounter:
    """Counts in memory. It goes by when messages were written, since after an outage they arrive all at once."""

    def __init__(self) -> None:
        self._counts: dict[str, tuple[float, int]] = {}
        """For each sender, when the first message of their minute was written, and how many it has had."""
        self._cleared_at = float("-inf")

    async def count(self, sender_key: str, written_at: float) -> int:
        if time.monotonic() - self._cleared_at >= 60 or len(self._counts) >= _MAX_SENDERS:
            self._counts = {}
            self._cleared_at = time.monotonic()
        began, count = self._counts.get(sender_key, (written_at, 0))
        if abs(written_at - began) >= 60:
            began = written_at
            count = 0
        self._counts[sender_key] = (began, count + 1)
        return count + 1


class OverLimit(NamedTuple):
    outcome: Outcome
    notice: str | None
    """Unset if the sender has just had one."""


class SenderLimits:
    def __init__(self, counter: MessageCounter, token_use: TokenUse) -> None:
        self._counter = counter
        self._token_use = token_use
        self._told: TTLCache[str, bool] = expiring(_MAX_SENDERS, 60)

    async def check(self, record: SessionRecord, account: Account, item: InboxItem) -> OverLimit | None:
        """Count a message that is for the bot, and say if it is past a limit."""
        settings = account.settings
        sender = item.ctx.sender
        assert sender
        record.bot_turns = record.bot_turns + 1 if sender.is_bot else 0
        if record.bot_turns > settings.max_bot_turns:
            return OverLimit(Outcome(Code.BOT_LOOP), None)  # a notice would feed the loop
        if item.ctx.is_owner:
            return None
        key = f"{account.id}:{sender.id}"
        per_minute = _per_minute(settings)
        if per_minute and await self._counter.count(key, item.written_at) > per_minute:
            return self._over(key, "messages_per_minute", _TOO_FAST)
        if settings.tokens_per_day and await self._token_use.is_spent(account, sender.id):
            return self._over(key, "tokens_per_day", _ALLOWANCE_SPENT)
        return None

    def _over(self, key: str, setting: str, notice: str) -> OverLimit:
        outcome = Outcome(Code.OVER_LIMIT, detail=setting)
        if key in self._told:
            return OverLimit(outcome, None)
        self._told[key] = True
        return OverLimit(outcome, notice)


def _per_minute(settings: ChannelSettings) -> int:
    if settings.messages_per_minute is not None:
        return settings.messages_per_minute
    return OPEN_MESSAGES_PER_MINUTE if "open" in (settings.dm_policy, settings.group_policy) else 0

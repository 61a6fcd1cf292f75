"""The model tokens that each sender has used, for the `tokens_per_day` setting."""

import time

from chatspan.core.store import Batch, Commit, Store

from .account import Account

_SECONDS_PER_DAY = 86_400

_TOKENS = Batch("SELECT sender_key, day, tokens FROM token_use WHERE sender_key IN ({rows})")
_SPEND = """INSERT INTO token_use (sender_key, day, tokens) VALUES (?, ?, ?)
    ON CONFLICT (sender_key, day) DO UPDATE SET tokens = token_use.tokens + excluded.tokens"""


class TokenUse:
    """Counts by sender and by day in UTC. For an account that sets no allowance, nothing is read or written."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def is_spent(self, account: Account, sender_id: str) -> bool:
        """Whether the sender has used up today's allowance."""
        allowance = account.settings.tokens_per_day
        if not allowance:
            return False
        rows = await self._store.query(_TOKENS, f"{account.id}:{sender_id}")
        used: int = sum(tokens for _, day, tokens in rows if day == _today())
        return used >= allowance

    def spend(self, commit: Commit, account: Account, sender_id: str, tokens: int) -> None:
        if account.settings.tokens_per_day and tokens:
            commit.add(_SPEND, f"{account.id}:{sender_id}", _today(), tokens)


def _today() -> int:
    return int(time.time() // _SECONDS_PER_DAY)

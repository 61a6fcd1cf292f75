"""Where new inbox rows go, and how many may be unfinished before adapters have to wait."""

from typing import Protocol

from chatspan.core.base.current import Current
from chatspan.core.config import Config
from chatspan.core.outbound.outbox import Outbox

from .sessions import Sessions


class Backlog(Protocol):
    holder: str
    """This process if it handles new rows itself. If empty, they are left in the store for any node to claim."""

    def has_room(self, account_id: str = "") -> bool:
        """Each account has `limits.open_events` to itself, so that one that is stuck stops no other.

        The gateway's own tasks count under the empty id.
        """

    def left_in_store(self, account_id: str, rows: int) -> None:
        """New rows are on their way to the store, for any node to claim."""

    async def others_have_settled(self) -> bool:
        """No other process has anything left to do."""


class LocalBacklog:
    """For a store's only gateway, which has every unfinished inbox and outbox row in memory."""

    def __init__(self, sessions: Sessions, outbox: Outbox, config: Current[Config], holder: str) -> None:
        self._sessions = sessions
        self._outbox = outbox
        self._config = config
        self.holder = holder

    def has_room(self, account_id: str = "") -> bool:
        unfinished = self._sessions.open_by_account[account_id] + self._outbox.open_by_account[account_id]
        return unfinished < self._config.value.limits.open_events

    def left_in_store(self, account_id: str, rows: int) -> None:
        pass

    async def others_have_settled(self) -> bool:
        return True

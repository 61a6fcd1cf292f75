"""What this layer needs of a session and of an inbox row. The inbound layer, which owns both, provides them."""

from collections.abc import Iterator
from typing import Protocol

from chatspan.core.base.outcomes import Outcome
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit
from chatspan.core.store.inbox import Task
from chatspan.sdk import Context, InboundEvent

from .history.recent import History


class Item(Protocol):
    """An inbox row that has been taken in, and whose turn has come."""

    id: int
    account_id: str
    body: InboundEvent | Task
    ctx: Context
    scope: Scope
    recovered: bool
    """An earlier process began to handle it, so its journal may hold steps."""
    stopped: bool
    """A `/stop` came while it waited."""

    def events(self) -> Iterator[InboundEvent]:
        """Its own event, and those of the album or paste that was merged into it."""

    def finish(self, commit: Commit, outcome: Outcome, *, dead: bool = False) -> Commit: ...


class SessionState(Protocol):
    key: str
    history: History
    ended: bool
    """Plugins were told of its end at a reload, though a turn that was running may have saved it since."""


class RunSession(SessionState, Protocol):
    parked: int
    """How many approvals its running turn is waiting for."""

    def next_waiting(self) -> Item | None:
        """The row that is next in line for a turn."""

    def take_waiting(self) -> None:
        """Remove that row from the line. The caller now has to finish it."""

    def pause_for_approval(self) -> None:
        """Turns that wait for approval do not block other chats."""

    async def resume_after_approval(self) -> None: ...

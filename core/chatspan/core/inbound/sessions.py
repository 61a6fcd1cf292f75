"""All sessions in memory: those at work, and a bounded number of idle ones."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import msgspec

from chatspan.core.accounts.account import Accounts
from chatspan.core.base.checks import MALFORMED
from chatspan.core.base.current import Current
from chatspan.core.base.outcomes import Outcome
from chatspan.core.base.progress import Progress
from chatspan.core.base.trace import Trace
from chatspan.core.config import Config
from chatspan.core.plugins.scope import Scopes
from chatspan.core.store import Store
from chatspan.core.store.inbox import ClaimedRow, Task
from chatspan.sdk import InboundEvent

from .item import InboxItem
from .limiter import TurnLimiter
from .session import Session

_BYTES_PER_TOKEN = 4
_BYTES_PER_TURN = 550  # a turn's objects, which in small talk far outweigh its text


@dataclass(eq=False, repr=False)
class Sessions:
    """A session is busy while it has an unfinished row. After that it is only a cache of its history."""

    store: Store
    config: Current[Config]
    accounts: Accounts
    scopes: Scopes
    limiter: TurnLimiter
    progress: Progress
    arrive: Callable[[Session, InboxItem], None]

    def __post_init__(self) -> None:
        self.busy: dict[str, Session] = {}
        self._idle: OrderedDict[str, tuple[Session, int]] = OrderedDict()
        """Each with its estimated size in bytes. The one that has been idle longest comes first."""
        self._idle_bytes = 0
        self.open = 0
        """Unfinished rows in memory."""
        self.open_by_account: Counter[str] = Counter()
        """The same by account, with tasks under the empty id."""
        self.on_finished: list[Callable[[InboxItem, Outcome], object]] = []
        """Told of each row and its outcome, once that is committed."""
        self.on_idle: list[Callable[[Session], object]] = []
        """Told of each session whose last unfinished row has ended."""

    def __iter__(self) -> Iterator[Session]:
        return chain(self.busy.values(), (session for session, _ in self._idle.values()))

    def new_item(self, id: int, account_id: str, key: str, body: InboundEvent | Task, stored_at: float) -> InboxItem:
        scope = self.scopes.new(Trace(id), str(id))
        return InboxItem(id, account_id, key, body, stored_at, scope, self.accounts, self._item_ended)

    def add(self, item: InboxItem) -> None:
        """Take on a row that is stored and held by this process."""
        key = item.session_key
        session = self.busy.get(key)
        if session is None:
            session = self.forget(key) or Session(key, self.store, self.limiter, self.progress)
            self.busy[key] = session
        self.open += 1
        self.open_by_account[item.account_id] += 1
        session.open += 1
        self.arrive(session, item)

    def resume(self, rows: Iterable[ClaimedRow]) -> None:
        """Take over rows that another process stored or left unfinished."""
        for row in sorted(rows):
            self.store.ids.follow(row.id)
            self.add(self._item_of(row))

    def forget(self, key: str) -> Session | None:
        """Drop an idle session from memory."""
        session, size = self._idle.pop(key, (None, 0))
        self._idle_bytes -= size
        return session

    def revalidate(self, key: str, updated_at: float) -> None:
        """Drop an idle session's history if another process has saved the session since."""
        if key in self._idle:
            session, _ = self._idle[key]
            record = session.history.record
            if record and record.updated_at != updated_at:
                session.drop_history()

    def _item_of(self, row: ClaimedRow) -> InboxItem:
        body: InboundEvent | Task
        problem = None
        try:
            body = msgspec.json.decode(row.body, type=InboundEvent if row.account_id else Task)
        except MALFORMED as error:
            body = Task("unreadable")
            problem = error
        item = self.new_item(row.id, row.account_id, row.session_key, body, row.stored_at or time.time())
        if problem:
            item.unreadable = item.scope.secrets.storable(problem)[:300]
        item.retried = row.retried_at is not None
        item.claimed = row.claims > 0
        if row.claims > 1:
            item.mark_recovered(row.attempt)
        return item

    def _item_ended(self, item: InboxItem, outcome: Outcome) -> None:
        if item.ended:
            return
        item.ended = True
        session = self.busy[item.session_key]
        self.open -= 1
        self.open_by_account[item.account_id] -= 1
        session.open -= 1
        if not session.open:
            self._make_idle(session)
        for listener in self.on_finished:
            listener(item, outcome)
        self.progress.notify()

    def _make_idle(self, session: Session) -> None:
        del self.busy[session.key]
        size = session.history.tokens * _BYTES_PER_TOKEN + len(session.history.turns) * _BYTES_PER_TURN
        self._idle[session.key] = (session, size)
        self._idle_bytes += size
        limits = self.config.value.limits
        while len(self._idle) > limits.cached_sessions or self._idle_bytes > limits.cached_history_mb * 1e6:
            self.forget(next(iter(self._idle)))
        for listener in self.on_idle:
            listener(session)

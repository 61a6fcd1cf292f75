"""All sessions in memory: those at work, and a bounded number of idle ones."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from chatspan.core.agent.history.recent import History
from chatspan.core.base.tasks import Tasks
from chatspan.core.store import Row

from .item import InboxItem
from .limiter import TurnLimiter
from .session import Session

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

_TURN_BYTES = 550  # a turn's objects, which in small talk far outweigh its text


class Sessions:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.busy: dict[str, Session] = {}
        self._idle: OrderedDict[str, tuple[Session, int]] = OrderedDict()
        self._idle_bytes = 0
        self.tasks = Tasks(runtime.progressed)
        self.turnstile = TurnLimiter(
            lambda: runtime.setup.config.limits.concurrent_turns, lambda: runtime.approvals.parked_turns()
        )
        self.open = 0
        """Unfinished rows in memory."""
        self.open_by_account: Counter[str] = Counter()
        """The same by account, with tasks under the empty id."""

    def __iter__(self) -> Iterator[Session]:
        return chain(self.busy.values(), (session for session, _ in self._idle.values()))

    def add(self, work: InboxItem) -> None:
        """Take on a row that is stored and held by this process."""
        key = work.session_key
        session = self.busy.get(key)
        if session is None:
            session = self.busy[key] = self.forget(key) or Session(self._runtime, key)
        self.open += 1
        self.open_by_account[work.account_id] += 1
        session.open += 1
        session.arrive(work)

    def resume(self, rows: Iterable[Row]) -> None:
        """Take over rows, as `work.CLAIMED_COLUMNS`, that another process stored or left unfinished."""
        for row in sorted(rows):
            self._runtime.store.ids.follow(row[0])
            self.add(InboxItem.claimed(self._runtime, row))

    def finished(self, work: InboxItem, outcome: str) -> None:
        if work.ended:
            return
        work.ended = True
        session = self.busy[work.session_key]
        self.open -= 1
        self.open_by_account[work.account_id] -= 1
        session.open -= 1
        if not session.open:
            self._rest(session)
        for listener in self._runtime.on_finished:
            listener(work, outcome)
        self._runtime.progressed()

    def forget(self, key: str) -> Session | None:
        """Drop an idle session from memory."""
        session, size = self._idle.pop(key, (None, 0))
        self._idle_bytes -= size
        return session

    def revalidate(self, key: str, updated_at: float) -> None:
        """Drop an idle session's history if another process has saved the session since."""
        session, _ = self._idle.get(key, (None, 0))
        if session and (record := session.history.record) and record.updated_at != updated_at:
            session.history = History(self._runtime.store, key)

    def _rest(self, session: Session) -> None:
        del self.busy[session.key]
        size = session.history.tokens * 4 + len(session.history.turns) * _TURN_BYTES
        self._idle[session.key] = (session, size)
        self._idle_bytes += size
        limits = self._runtime.setup.config.limits
        while len(self._idle) > limits.cached_sessions or self._idle_bytes > limits.cached_history_mb * 1e6:
            self.forget(next(iter(self._idle)))
        self._runtime.placement.session_rests(session)

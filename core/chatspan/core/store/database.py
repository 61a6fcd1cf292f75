"""Group commit: all that is asked of the store while one transaction runs shares the next."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self

from chatspan.sdk import SettingsError

from .ids import Ids

log = logging.getLogger("chatspan")

Row = tuple[Any, ...]
Statement = tuple[str, Sequence[Any]]
Outcome = tuple[list[Row], int]
"""A statement's rows, and how many it changed."""

_MAX_BATCH_ROWS = 256


class StoreUnavailable(Exception):
    """The store cannot be used just now: it is locked, full or out of reach."""


@dataclass(frozen=True, eq=False)
class Batch:
    """A busy statement whose rows, from all callers, are put in for `{rows}` and run at once.

    In a transaction, batches run after the plain writes, and in no set order among themselves.
    """

    sql: str
    row: str = "(?)"
    key_columns: int = 0
    """Of rows that agree in this many leading values, only the last is written."""
    present: "Batch | None" = None
    """For an insert that skips conflicts: selects those of the given ids that are stored."""

    def statements(self, rows: Sequence[Row]) -> Iterator[Statement]:
        if self.key_columns:
            rows = list({row[: self.key_columns]: row for row in rows}.values())
        start = 0
        while left := len(rows) - start:
            # Few distinct sizes, so that the database's cache of prepared statements holds them all.
            size = left if left <= 16 else min(_MAX_BATCH_ROWS, left - left % 16)
            yield _expand(self, size), list(chain.from_iterable(rows[start : start + size]))
            start += size


@lru_cache(maxsize=1024)
def _expand(batch: Batch, size: int) -> str:
    return batch.sql.replace("{rows}", ", ".join([batch.row] * size))


class Commit:
    """Writes that are stored together or not at all."""

    __slots__ = ("_store", "callbacks", "done", "reads", "rows", "skipped", "writes")

    def __init__(self, store: "Store") -> None:
        self._store = store
        self.writes: list[tuple[str | Batch, Row]] = []
        self.reads: tuple[str | Batch, Row] | None = None
        self.callbacks: list[tuple[Callable[..., object], Row]] = []
        self.rows: list[Row] = []
        self.skipped: frozenset[int] = frozenset()
        """Once committed, it holds every id here that a `Batch` with `present` did not insert."""

    def add(self, sql: str | Batch, *params: Any) -> Self:
        self.writes.append((sql, params))
        return self

    def then(self, callback: Callable[..., object], *args: Any) -> Self:
        """Call this right after the commit, in commit order, even if the waiter has been cancelled."""
        self.callbacks.append((callback, args))
        return self

    def apply(self) -> asyncio.Future[list[Row]]:
        """Queue it now. The future gives the rows that its last plain statement returned."""
        self.done: asyncio.Future[list[Row]] = self._store.loop.create_future()
        self._store.enqueue(self)
        return self.done


class Store(ABC):
    """One connection. A read sees every write that was queued before it.

    A serving store waits out an outage, retrying the same transaction, so writes should be repeatable.
    """

    shared = False
    """Several gateways may use it at once."""
    path: Path | None = None
    """Its file, if it is one."""

    def __init__(self, *, serving: bool) -> None:
        self.serving = serving
        self.ids = Ids()
        self.problem: str | None = None
        """Why it cannot be written just now."""
        self.fenced = asyncio.Event()
        """Other nodes have taken over from this one, and it can never write again."""
        self.lost = asyncio.Event()
        """Its file is gone or is another file, so it can never be used again. `problem` says which."""
        self.supervised = False
        """Someone acts on `fenced` and `lost`. Until then, a write that meets either raises."""
        self.busy = False
        self._closed = False
        self.on_idle: Callable[[], object] | None = None
        self._queue: list[Commit] = []
        self._group: list[Commit] = []
        self._queued = asyncio.Event()
        self._watchers: dict[str, list[asyncio.Event]] = {}

    @abstractmethod
    async def connect(self) -> None:
        """Open and migrate, or raise a `SettingsError` that leaves the store untouched."""

    @abstractmethod
    async def disconnect(self) -> None: ...

    @abstractmethod
    async def transact(self, statements: Sequence[Statement], *, writes: bool) -> list[Outcome]:
        """Run one transaction. Raise `StoreUnavailable` if the same one may work later."""

    def announce(self, commit: Commit, topic: str) -> None:
        """Have this commit wake the topic's watchers, here and in other processes."""
        commit.then(self.wake, topic)

    async def purge_deleted(self) -> None:  # noqa: B027
        """Once all that is queued is committed, clear deleted rows out of the files that chatspan itself keeps."""

    async def __aenter__(self) -> Self:
        self.loop = asyncio.get_running_loop()
        await self.connect()
        self._writer = asyncio.create_task(self._serve())
        # The host program may cancel it too, as `asyncio.run` does with every task when it ends.
        self._writer.add_done_callback(self._refuse_from_here_on)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            if not self.problem:
                await asyncio.wait([self.commit().apply()], timeout=2)
        finally:
            self._writer.cancel()
            await asyncio.wait([self._writer])
            await self.disconnect()

    def _refuse_from_here_on(self, writer: object) -> None:
        self._closed = True
        waiting = [*self._group, *self._queue]  # a caller outside the gateway may be among them
        self._group = []
        self._queue = []
        self.busy = False
        for commit in waiting:
            self._refuse(commit)

    def _refuse(self, commit: Commit) -> None:
        if not commit.done.done():
            commit.done.set_exception(StoreUnavailable(self.problem or "the store was closed"))
            commit.done.exception()

    def commit(self) -> Commit:
        return Commit(self)

    def write(self, sql: str | Batch, *params: Any) -> asyncio.Future[list[Row]]:
        """Commit one statement, and give the rows of its RETURNING clause."""
        return Commit(self).add(sql, *params).apply()

    def query(self, sql: str | Batch, *params: Any) -> asyncio.Future[list[Row]]:
        """Read. A `Batch` takes one key and selects it as its first column."""
        commit = Commit(self)
        commit.reads = (sql, params)
        return commit.apply()

    def watch(self, topic: str) -> asyncio.Event:
        """An event that is set when the topic may have changed. Clear it, then read the tables again."""
        event = asyncio.Event()
        self._watchers.setdefault(topic, []).append(event)
        return event

    def wake(self, topic: str | None = None) -> None:
        """Wake the watchers of one topic, or of all."""
        for name, events in self._watchers.items():
            if topic in (None, name):
                for event in events:
                    event.set()

    def enqueue(self, commit: Commit) -> None:
        if not self._queue:
            if self._closed:
                self._refuse(commit)
                return
            self._queued.set()
            self.busy = True
        self._queue.append(commit)

    async def _serve(self) -> None:
        while True:
            await self._queued.wait()
            self._queued.clear()
            self._group, self._queue = self._queue, []
            await self._settle(self._group)
            self._group = []
            self.busy = bool(self._queue)
            if self.on_idle and not self.busy:
                self.on_idle()

    async def _settle(self, group: list[Commit]) -> None:
        try:
            await self._run(group)
        except Exception as error:
            if len(group) > 1:  # one bad write must not fail the others
                for commit in group:
                    await self._settle([commit])
                return
            (commit,) = group
            if not commit.done.done():
                commit.done.set_exception(error)
                if self.serving and commit.writes:  # if nobody waits for it, only the collector would tell
                    log.error("The store has refused a write: %s", commit.done.exception())
            return
        for commit in group:
            for callback, args in commit.callbacks:
                try:
                    callback(*args)
                except Exception:
                    log.exception("A step that follows a commit has failed")
            commit.callbacks.clear()
            if not commit.done.done():
                commit.done.set_result(commit.rows)

    async def _run(self, group: list[Commit]) -> None:
        statements: list[Statement] = []
        answers: list[tuple[Commit, int]] = []
        batches: dict[Batch, list[Row]] = {}
        for commit in group:
            for sql, params in commit.writes:
                if isinstance(sql, str):
                    answers.append((commit, len(statements)))
                    statements.append((sql, params))
                elif sql in batches:
                    batches[sql].append(params)
                else:
                    batches[sql] = [params]
        written = {batch: _append(statements, batch, rows) for batch, rows in batches.items()}
        writes = bool(statements)

        lookups: dict[Batch, dict[Row, list[Commit]]] = {}
        for commit in group:
            if commit.reads:
                sql, params = commit.reads
                if isinstance(sql, str):
                    answers.append((commit, len(statements)))
                    statements.append((sql, params))
                else:
                    lookups.setdefault(sql, {}).setdefault(params, []).append(commit)
        looked_up = {batch: _append(statements, batch, list(askers)) for batch, askers in lookups.items()}

        outcomes = await self._insist(statements, writes=writes) if statements else []
        for commit, index in answers:
            commit.rows = outcomes[index][0]
        for batch, span in looked_up.items():
            for row in _rows_of(outcomes[span]):
                for commit in lookups[batch][row[:1]]:
                    commit.rows.append(row)
        for batch, span in written.items():
            if batch.present and sum(count for _, count in outcomes[span]) != len(batches[batch]):
                ids = [row[:1] for row in batches[batch]]
                found = await self._insist(list(batch.present.statements(ids)), writes=False)
                skipped = group[0].skipped.union(id for (id,) in set(ids).difference(_rows_of(found)))
                for commit in group:
                    commit.skipped = skipped

    async def _insist(self, statements: Sequence[Statement], *, writes: bool) -> list[Outcome]:
        wait = 0.05
        while True:
            try:
                outcomes = await self.transact(statements, writes=writes)
            except StoreUnavailable as error:
                if not self.serving or (self.lost.is_set() and not self.supervised):
                    raise SettingsError(f"store: {error}") from None
                if self.problem != str(error):
                    log.error("The store cannot be written (%s). Nothing is acknowledged until it can.", error)
                self.problem = str(error)
                await asyncio.sleep(wait)
                wait = min(wait * 2, 2)
            else:
                if self.problem:
                    log.info("The store works again.")
                    self.problem = None
                return outcomes


def _append(statements: list[Statement], batch: Batch, rows: Sequence[Row]) -> slice:
    start = len(statements)
    statements.extend(batch.statements(rows))
    return slice(start, len(statements))


def _rows_of(outcomes: Sequence[Outcome]) -> Iterator[Row]:
    return chain.from_iterable(rows for rows, _ in outcomes)

"""Group commit: all that is asked of the store while one transaction runs shares the next.

A durable commit costs a flush of the disk however little it holds, so many callers share each. They queue `Commit`
objects. One writer task takes all that are queued as a group, and runs the group as one transaction:

1. the plain writes, in the order in which they were queued;
2. the writes of each `Batch`, combined;
3. the reads, which thus see every write of their group, even one that was queued after them.

It then runs each commit's callbacks and resolves its future, in the order of the queue.

A group can fail in two ways. `StoreUnavailable` is no fault of its statements, so a gateway retries it whole
until it works, while new commits queue up behind it. Any other error is some statement's fault, so each commit
is run again alone, and only the guilty one fails.

Subclasses supply the connection: see `connect`, `transact` and `disconnect`.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

from chatspan.sdk import SettingsError

from .batch import Batch, Row, Statement
from .ids import Ids

log = logging.getLogger("chatspan")

Result = tuple[list[Row], int]
"""A statement's rows, and how many it changed."""

_FIRST_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 2
_CLOSING_SECONDS = 2


class StoreUnavailable(Exception):
    """The store cannot be used just now: it is locked, full or out of reach."""


class Commit:
    """Writes that are stored together or not at all.

    Pass it to everything that has a part in one change, then `apply` it, once. Nothing is queued before that, so a
    commit that is dropped has no effect. After that it cannot be withdrawn: cancelling the wait does not stop it.
    """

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
        """Call this right after the commit, in commit order, even if the waiter has been cancelled.

        Use it for a change in memory that must agree with the store. It is not called if the commit fails.
        """
        self.callbacks.append((callback, args))
        return self

    def apply(self) -> asyncio.Future[list[Row]]:
        """Queue it now. The future gives the rows that its last plain statement returned."""
        self.done: asyncio.Future[list[Row]] = self._store.loop.create_future()
        self._store.enqueue(self)
        return self.done


class Store(ABC):
    """One connection. A read sees every write that was queued before it.

    A gateway's store is `serving`: it waits out an outage, retrying the same transaction, so writes should be
    repeatable. A command's store raises `SettingsError` instead. Open it with `async with`.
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
        """A commit is queued or running. `on_idle` is called each time that this ends."""
        self.on_idle: Callable[[], object] | None = None
        self._closed = False
        self._queue: list[Commit] = []
        """The commits of the next transaction."""
        self._group: list[Commit] = []
        """The commits of the transaction that is running."""
        self._queued = asyncio.Event()
        self._watchers: dict[str, list[asyncio.Event]] = {}

    @abstractmethod
    async def connect(self) -> None:
        """Open and migrate, or raise a `SettingsError` that leaves the store untouched."""

    @abstractmethod
    async def disconnect(self) -> None: ...

    @abstractmethod
    async def transact(self, statements: Sequence[Statement], *, writes: bool) -> list[Result]:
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
                # An empty commit ends only when all that were queued before it have.
                await asyncio.wait([self.commit().apply()], timeout=_CLOSING_SECONDS)
        finally:
            self._writer.cancel()
            await asyncio.wait([self._writer])
            await self.disconnect()

    def _refuse_from_here_on(self, writer: object) -> None:
        """The writer has ended, so fail all that wait for it, who would otherwise wait for ever."""
        self._closed = True
        waiting = [*self._group, *self._queue]  # A caller outside the gateway may be among them.
        self._group = []
        self._queue = []
        self.busy = False
        for commit in waiting:
            self._refuse(commit)

    def _refuse(self, commit: Commit) -> None:
        if not commit.done.done():
            commit.done.set_exception(StoreUnavailable(self.problem or "the store was closed"))
            commit.done.exception()  # This keeps asyncio from logging it, if nobody awaits the future.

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
        """This is for `Commit.apply`."""
        if not self._queue:  # Only a group's first commit needs these steps. A closed store's queue is always empty.
            if self._closed:
                self._refuse(commit)
                return
            self._queued.set()
            self.busy = True
        self._queue.append(commit)

    async def _serve(self) -> None:
        """The writer task. It runs one group at a time, which is what keeps commits in order."""
        while True:
            await self._queued.wait()
            self._queued.clear()
            self._group = self._queue
            self._queue = []
            await self._complete(self._group)
            self._group = []
            self.busy = bool(self._queue)
            if self.on_idle and not self.busy:
                self.on_idle()

    async def _complete(self, group: list[Commit]) -> None:
        """Run the group, and tell each of its commits how that went."""
        try:
            await self._run(group)
        except Exception as error:
            if len(group) > 1:  # All was rolled back, and one bad write must not fail the others.
                for commit in group:
                    await self._complete([commit])
                return
            (commit,) = group
            if not commit.done.done():
                commit.done.set_exception(error)
                if self.serving and commit.writes:  # There may be nobody waiting to hear of it.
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
        """Run the group as one transaction, and give each commit its rows."""
        statements: list[Statement] = []
        result_at: list[tuple[Commit, int]] = []  # Each plain statement's commit, and its index in `statements`.
        batches: dict[Batch, list[Row]] = {}
        for commit in group:
            for sql, params in commit.writes:
                if isinstance(sql, str):
                    result_at.append((commit, len(statements)))
                    statements.append((sql, params))
                elif sql in batches:
                    batches[sql].append(params)
                else:
                    batches[sql] = [params]
        written = {batch: _append(statements, batch, rows) for batch, rows in batches.items()}
        writes = bool(statements)

        # For each batched read, the commits that ask for each key. A key that several ask for is read once.
        lookups: dict[Batch, dict[Row, list[Commit]]] = {}
        for commit in group:
            if commit.reads:
                sql, params = commit.reads
                if isinstance(sql, str):
                    result_at.append((commit, len(statements)))
                    statements.append((sql, params))
                else:
                    lookups.setdefault(sql, {}).setdefault(params, []).append(commit)
        looked_up = {batch: _append(statements, batch, list(readers)) for batch, readers in lookups.items()}

        results = await self._transact_with_retries(statements, writes=writes) if statements else []
        for commit, index in result_at:
            commit.rows = results[index][0]
        for batch, span in looked_up.items():
            for row in _rows_of(results[span]):
                for commit in lookups[batch][row[:1]]:
                    commit.rows.append(row)
        for batch, span in written.items():
            if batch.present and sum(count for _, count in results[span]) != len(batches[batch]):
                await self._find_skipped(group, batch.present, batches[batch])

    async def _find_skipped(self, group: list[Commit], present: Batch, rows: list[Row]) -> None:
        """An insert has skipped some of these rows, as it does for a redelivered event. Find out which.

        That is rare, so this extra read is cheaper than having every insert return its ids. All commits of the
        group get the same set, in which each looks up its own ids.
        """
        ids = [row[:1] for row in rows]
        found = await self._transact_with_retries(list(present.statements(ids)), writes=False)
        missing = set(ids).difference(_rows_of(found))
        skipped = group[0].skipped.union(id for (id,) in missing)
        for commit in group:
            commit.skipped = skipped

    async def _transact_with_retries(self, statements: Sequence[Statement], *, writes: bool) -> list[Result]:
        """Wait out an outage. A command does not, and neither does a gateway that nobody would ever stop."""
        wait = _FIRST_RETRY_SECONDS
        while True:
            try:
                results = await self.transact(statements, writes=writes)
            except StoreUnavailable as error:
                if not self.serving or (self.lost.is_set() and not self.supervised):
                    raise SettingsError(f"store: {error}") from None
                if self.problem != str(error):
                    log.error("The store cannot be written (%s). Nothing is acknowledged until it can.", error)
                self.problem = str(error)
                await asyncio.sleep(wait)
                wait = min(wait * 2, _LONGEST_RETRY_SECONDS)
            else:
                if self.problem:
                    log.info("The store works again.")
                    self.problem = None
                return results


def _append(statements: list[Statement], batch: Batch, rows: Sequence[Row]) -> slice:
    """Add the batch's statements, and say where their results will be."""
    start = len(statements)
    statements.extend(batch.statements(rows))
    return slice(start, len(statements))


def _rows_of(results: Sequence[Result]) -> Iterator[Row]:
    return chain.from_iterable(rows for rows, _ in results)

"""The store of one node: a SQLite file, used from one thread."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from chatspan.sdk import SettingsError

from . import schema
from .batch import Statement
from .database import Result, Store, StoreUnavailable

log = logging.getLogger("chatspan")

POLL_SECONDS = 0.25
_COMMAND_WAIT_SECONDS = 10
_TRANSIENT_ERRORS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_CORRUPT,
}
"""These are no fault of the statement, so the same transaction is tried again."""


class StoreInUse(SettingsError):
    """Another gateway is serving this file."""


def check_pages(db: sqlite3.Connection) -> None:
    """Read the whole file, so that damage is found before anything is written on top of it."""
    if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("some of the store's pages are damaged")


class SqliteStore(Store):
    """With no `path` it lives in memory. Only `_thread` touches the connection, so the event loop never waits for it.

    A lock file keeps a second gateway out. Commands open the file beside a running gateway, without that lock.
    """

    def __init__(self, path: Path | None, *, serving: bool) -> None:
        super().__init__(serving=serving)
        self.path = path
        self._thread = ThreadPoolExecutor(1, "chatspan-store")
        self._resources = ExitStack()
        self._poller: asyncio.Task[None] | None = None
        self._files: dict[str, os.stat_result] = {}
        """The database and its log, as they were when they were opened."""
        self._lock_wait_seconds = 1 if serving else _COMMAND_WAIT_SECONDS
        self._purge_due = True  # The last process may have been killed between a deletion and its purge.

    async def connect(self) -> None:
        try:
            await self.loop.run_in_executor(self._thread, self._open)
        except BaseException as error:
            await self.disconnect()
            if isinstance(error, sqlite3.Error | OSError | StoreUnavailable):
                raise SettingsError(
                    f"store: {self.path} cannot be opened ({error}). It was not changed. Check the path and its "
                    "permissions; if the file is damaged, restore a backup."
                ) from None
            raise
        if self.serving and self.path:
            self._poller = asyncio.create_task(self._poll())

    async def disconnect(self) -> None:
        if self._poller:
            self._poller.cancel()
        await self.loop.run_in_executor(self._thread, self._close)
        self._thread.shutdown(wait=False)

    async def transact(self, statements: Sequence[Statement], *, writes: bool) -> list[Result]:
        if self.lost.is_set():
            raise StoreUnavailable(self.problem)
        results = await self.loop.run_in_executor(self._thread, self._transact, statements, writes)
        # After the commit, so that nothing is acknowledged which the next start would not find.
        if self.lost.is_set() or (writes and self._is_lost()):
            raise StoreUnavailable(self.problem)
        return results

    def _is_lost(self) -> bool:
        if problem := self._missing_file():
            self.problem = problem
            self.lost.set()
        return self.lost.is_set()

    def _missing_file(self) -> str | None:
        """SQLite goes on writing to a file that it has open, even when no path leads to it any more."""
        for path, opened in self._files.items():
            try:
                if not os.path.samestat(os.stat(path), opened):
                    return f"the store's file {path} was replaced while it was in use"
            except (FileNotFoundError, NotADirectoryError):
                return f"the store's file {path} was deleted or moved while it was in use"
            except OSError:  # This says nothing about the file.
                continue
        return None

    def _close(self) -> None:
        with self._resources:
            if self._missing_file():
                # SQLite skips its last checkpoint for a file that has moved. That file would lack the latest
                # commits, and the log that is left behind would be applied to whatever has taken its place.
                self._empty_log()
        self._files = {}

    async def purge_deleted(self) -> None:
        """Empty the write-ahead log, which holds earlier versions of pages. A reader in another process delays that.

        A gateway waits only briefly, and then keeps trying in the background. A command raises in the end.
        """
        if not self.path:
            return
        await self.commit().apply()
        give_up_at = self.loop.time() + (1 if self.serving else _COMMAND_WAIT_SECONDS)
        while not await self._try_purge():
            if self.loop.time() > give_up_at:
                held = f"Another program is reading {self.path}, so deleted text stays in {self.path.name}-wal"
                if not self.serving:
                    raise SettingsError(f"store: the rows are deleted. {held}. Close it, then restart the gateway.")
                log.warning("%s until it has finished.", held)
                return
            await asyncio.sleep(0.05)

    async def _try_purge(self) -> bool:
        emptied = await self.loop.run_in_executor(self._thread, self._empty_log)
        self._purge_due = not emptied
        return emptied

    def _empty_log(self) -> bool:
        # A checkpoint that waits for a reader holds up every writer meanwhile.
        self._db.execute("PRAGMA busy_timeout = 0")
        try:
            return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        except sqlite3.DatabaseError:
            return False
        finally:
            self._db.execute(f"PRAGMA busy_timeout = {self._lock_wait_seconds * 1000}")

    def _open(self) -> None:
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.serving:
                self._lock(self.path.resolve())
            if not self.path.exists():
                self.path.touch(0o600)  # SQLite gives its other files the same mode.
        self._db = sqlite3.connect(
            self.path or ":memory:", timeout=self._lock_wait_seconds, isolation_level=None, cached_statements=512
        )
        self._resources.callback(self._db.close)
        tables = {name for (name,) in self._db.execute("SELECT name FROM sqlite_master")}
        if tables and "chatspan_schema" not in tables:
            raise SettingsError(f"store: {self.path} is another program's database. Name another file.")
        version = schema.version_of(self._db.execute(schema.VERSION).fetchall() if tables else None, tables)
        upgrade = schema.upgrade(version, shared=False)
        if self.serving:
            check_pages(self._db)
        # secure_delete: text that was blocked or deleted must not linger in the file's free pages.
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
            self._db.execute(f"PRAGMA {pragma}")
        if upgrade:
            self._transact([(sql, ()) for sql in upgrade], writes=True)
        if self.path:
            self._db.execute(schema.VERSION).fetchall()  # The first read creates the log.
            log_path = f"{self.path.resolve()}-wal"
            self._files = {
                path: os.stat(path) for path in (str(self.path.absolute()), log_path) if os.path.exists(path)
            }

    def _lock(self, path: Path) -> None:
        from filelock import FileLock, Timeout

        try:
            self._resources.enter_context(FileLock(f"{path}.lock", timeout=0, mode=0o600))
        except Timeout:
            raise StoreInUse(
                f"store: another chatspan is already running on {path}. Stop it, or give this one its own `store`."
            ) from None

    def _transact(self, statements: Sequence[Statement], writes: bool) -> list[Result]:
        db = self._db
        try:
            if writes:
                db.execute("BEGIN IMMEDIATE")
            results = []
            for sql, params in statements:
                cursor = db.execute(sql, params)
                results.append((cursor.fetchall(), cursor.rowcount))
            db.commit()
        except BaseException as error:
            db.rollback()
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _TRANSIENT_ERRORS:
                raise StoreUnavailable(str(error)) from None
            raise
        return results

    async def _poll(self) -> None:
        """Notice what commands write. SQLite cannot notify, but another connection's commit moves `data_version`."""
        seen = None
        while not self._is_lost():
            try:
                version = await self.query("PRAGMA data_version")
            except (StoreUnavailable, SettingsError):  # The store is closed or lost.
                return
            if version != seen:
                seen = version
                self.wake()
            if self._purge_due:
                await self._try_purge()
            await asyncio.sleep(POLL_SECONDS)

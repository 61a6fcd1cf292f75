"""The store of one node: a SQLite file, used from one thread."""

import asyncio
import sqlite3
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from chatspan.sdk import SettingsError

from . import schema
from .database import Outcome, Statement, Store, StoreUnavailable

POLL_SECONDS = 0.25
_MAY_PASS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_CORRUPT,
}


class StoreInUse(SettingsError):
    """Another gateway is serving this file."""


def check_pages(db: sqlite3.Connection) -> None:
    """Read the whole file, so that damage is found before anything is written on top of it."""
    if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("some of the store's pages are damaged")


class SqliteStore(Store):
    """With no `path` it lives in memory."""

    def __init__(self, path: Path | None, *, serving: bool) -> None:
        super().__init__(serving=serving)
        self.path = path
        self._thread = ThreadPoolExecutor(1, "chatspan-store")
        self._held = ExitStack()
        self._poller: asyncio.Task[None] | None = None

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
            self._poller = asyncio.create_task(self._notice_commands())

    async def disconnect(self) -> None:
        if self._poller:
            self._poller.cancel()
        await self.loop.run_in_executor(self._thread, self._held.close)
        self._thread.shutdown(wait=False)

    async def transact(self, statements: Sequence[Statement], *, writes: bool) -> list[Outcome]:
        return await self.loop.run_in_executor(self._thread, self._transact, statements, writes)

    def _open(self) -> None:
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.serving:
                self._lock(self.path.resolve())
            if not self.path.exists():
                self.path.touch(0o600)  # SQLite gives its other files the same mode
        self._db = sqlite3.connect(
            self.path or ":memory:", timeout=1 if self.serving else 10, isolation_level=None, cached_statements=512
        )
        self._held.callback(self._db.close)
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
            self._transact([(sql, ()) for sql in upgrade], True)

    def _lock(self, path: Path) -> None:
        from filelock import FileLock, Timeout

        try:
            self._held.enter_context(FileLock(f"{path}.lock", timeout=0, mode=0o600))
        except Timeout:
            raise StoreInUse(
                f"store: another chatspan is already running on {path}. Stop it, or give this one its own `store`."
            ) from None

    def _transact(self, statements: Sequence[Statement], writes: bool) -> list[Outcome]:
        db = self._db
        try:
            if writes:
                db.execute("BEGIN IMMEDIATE")
            outcomes = []
            for sql, params in statements:
                cursor = db.execute(sql, params)
                outcomes.append((cursor.fetchall(), cursor.rowcount))
            db.commit()
        except BaseException as error:
            db.rollback()
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _MAY_PASS:
                raise StoreUnavailable(str(error)) from None
            raise
        return outcomes

    async def _notice_commands(self) -> None:
        """SQLite cannot notify, so look at the number that moves when another connection commits."""
        seen = None
        while True:
            version = await self.query("PRAGMA data_version")
            if version != seen:
                seen = version
                self.wake()
            await asyncio.sleep(POLL_SECONDS)

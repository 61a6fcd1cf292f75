"""Moving a whole store: from SQLite into PostgreSQL, and from either into a backup file."""

import asyncio
import os
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from chatspan.core.store import schema
from chatspan.core.store.sqlite import SqliteStore, StoreInUse, check_pages
from chatspan.sdk import SettingsError

if TYPE_CHECKING:
    from chatspan.core.store.postgres import PostgresStore

_ROWS_AT_ONCE = 100


async def copy(source: SqliteStore, target: "PostgresStore") -> int:
    """Copy every row into an empty store, in one transaction, and say how many there were."""
    from chatspan.core.store.postgres import FAILURES, reason  # It needs the extra, asyncpg.

    total = 0
    tables = schema.tables()
    try:
        with closing(sqlite3.connect(str(source.path))) as db:
            check_pages(db)
            db.execute("BEGIN")
            await target.db.execute(f"BEGIN; LOCK TABLE nodes, {', '.join(tables)}")
            for table in (*tables, "nodes WHERE expires_at > clock_timestamp()"):
                if await target.db.fetch(f"SELECT 1 FROM {table} LIMIT 1"):
                    raise SettingsError(
                        f"{target.place} is already in use, and was not changed. Copy into an empty database."
                    )
            for table in tables:
                columns = [name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", [table])]
                # The process that held a row is no node, so no node would ever take over from it.
                unheld = {"holder": "''"} if table in ("inbox", "outbox") else {}
                values = ", ".join(unheld.get(name, name) for name in columns)
                rows = db.execute(f"SELECT {values} FROM {table}")
                storable = ([_without_nul(value) for value in row] for row in rows)
                status = await target.db.copy_records_to_table(table, records=storable, columns=columns)
                total += int(status.split()[-1])
            await target.db.execute("COMMIT; ANALYZE " + ", ".join(tables))
    except (sqlite3.Error, *FAILURES) as error:
        raise SettingsError(f"The copy has failed ({reason(error)}). Run it again.") from None
    return total


@asynccontextmanager
async def in_present_format(path: Path) -> AsyncIterator[SqliteStore]:
    """Open a file to copy from. An earlier format is upgraded in a copy, so its own release can still run it."""
    async with AsyncExitStack() as stack:
        try:
            stack.enter_context(FileLock(f"{path.resolve()}.lock", timeout=0, mode=0o600))
        except Timeout:
            raise StoreInUse(f"store: another chatspan is already running on {path}. Stop it first.") from None
        if _is_of_earlier_format(path):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}."))
            upgraded = Path(folder, "upgraded")
            await back_up(path, upgraded)
            path = upgraded
        yield await stack.enter_async_context(SqliteStore(path, serving=False))


def _is_of_earlier_format(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path)) as db:
            rows = db.execute(schema.VERSION).fetchall()
    except sqlite3.Error:
        return False  # Opening it as a store says what is wrong.
    return len(rows) == 1 and rows[0][0] in range(1, len(schema.MIGRATIONS))


async def back_up(store: "Path | PostgresStore", path: Path) -> None:
    """Write the store as it is at one instant to a new SQLite file, without holding up a gateway.

    A file is not opened as a store, which would upgrade it: a backup is what one makes before an upgrade.
    """
    try:
        with _written_atomically(path) as draft, closing(sqlite3.connect(draft, check_same_thread=False)) as db:
            if isinstance(store, Path):
                with closing(sqlite3.connect(store, check_same_thread=False)) as source:
                    source.execute(schema.VERSION).fetchall()  # It may be another program's file.
                    await asyncio.to_thread(source.backup, db)
                check_pages(db)
            else:
                await _dump(store, db)
    except (sqlite3.Error, OSError) as error:
        raise SettingsError(f"No backup was written to {path}: {getattr(error, 'strerror', None) or error}.") from None


async def _dump(store: "PostgresStore", db: sqlite3.Connection) -> None:
    from chatspan.core.store.postgres import FAILURES

    for sql in schema.upgrade(0, shared=False):
        db.execute(sql)
    try:
        async with store.db.transaction(isolation="repeatable_read", readonly=True):
            for table in schema.tables():
                cursor = await store.db.cursor(f"SELECT * FROM {table}")
                while rows := await cursor.fetch(_ROWS_AT_ONCE):
                    columns = list(rows[0].keys())
                    sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
                    db.executemany(sql, map(tuple, rows))
    except FAILURES as error:
        raise OSError(f"{store.place}: {error}") from None
    db.commit()


@contextmanager
def _written_atomically(path: Path) -> Iterator[Path]:
    """Give a temporary file, which is moved to `path` only if the block succeeds."""
    if path.exists():
        raise SettingsError(f"{path} exists already, and was not changed. Name a new file.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, "draft")
        draft.touch(0o600)
        yield draft
        os.replace(draft, path)


def _without_nul(value: object) -> object:
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value

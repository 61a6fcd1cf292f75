"""Moving a whole store: from SQLite into PostgreSQL, and from either into a backup file."""

import asyncio
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from chatspan.sdk import SettingsError

from . import schema
from .database import Store
from .sqlite import SqliteStore, check_pages

if TYPE_CHECKING:
    from .postgres import PostgresStore

_ROWS_AT_ONCE = 100


async def copy(source: SqliteStore, target: "PostgresStore") -> int:
    """Copy every row into an empty store, in one transaction, and say how many there were."""
    from .postgres import FAILURES, reason

    total, tables = 0, schema.tables()
    try:
        with closing(sqlite3.connect(str(source.path))) as db:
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


async def back_up(store: Store, path: Path) -> None:
    """Write the store as it is at one instant to a new SQLite file, without holding up a gateway."""
    try:
        with _whole_or_not_at_all(path) as draft, closing(sqlite3.connect(draft, check_same_thread=False)) as db:
            if isinstance(store, SqliteStore):
                with closing(sqlite3.connect(str(store.path), check_same_thread=False)) as source:
                    await asyncio.to_thread(source.backup, db)
                check_pages(db)
            else:
                await _dump(cast("PostgresStore", store), db)
    except (sqlite3.Error, OSError) as error:
        raise SettingsError(f"No backup was written to {path}: {getattr(error, 'strerror', None) or error}.") from None


async def _dump(store: "PostgresStore", db: sqlite3.Connection) -> None:
    from .postgres import FAILURES

    for sql in schema.upgrade(0, shared=False):
        db.execute(sql)
    try:
        async with store.db.transaction(isolation="repeatable_read", readonly=True):
            for table in schema.tables():
                cursor = await store.db.cursor(f"SELECT * FROM {table}")
                while rows := await cursor.fetch(_ROWS_AT_ONCE):
                    db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", map(tuple, rows))
    except FAILURES as error:
        raise OSError(f"{store.place}: {error}") from None
    db.commit()


@contextmanager
def _whole_or_not_at_all(path: Path) -> Iterator[Path]:
    if path.exists():
        raise SettingsError(f"{path} exists already, and was not changed. Name a new file.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        (draft := Path(folder, "draft")).touch(0o600)
        yield draft
        os.replace(draft, path)


def _without_nul(value: object) -> object:
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value

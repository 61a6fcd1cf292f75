"""Leaving no trace of deleted rows in SQLite's files."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

from .database import Store

_LOCK_WAIT_SECONDS = 30


async def scrub(store: Store) -> None:
    """Rebuild the file, and empty its log. Writers wait meanwhile, so this is for what an operator erases.

    `secure_delete` clears a row where it lies. But when SQLite moves rows between pages, it leaves copies in the
    unused part of a page, and only a rebuild clears those. A `ValueError` says why that could not be done.
    """
    if store.path:
        await store.commit().apply()
        try:
            await asyncio.to_thread(_rebuild, store.path)
        except sqlite3.Error as error:
            await store.purge_deleted()
            raise ValueError(
                f"The rows are deleted, but {store.path} could not be rebuilt ({error}), so some of their text "
                "may stay in it until the next deletion. A rebuild needs free space of twice the file's size."
            ) from None
    await store.purge_deleted()


def _rebuild(path: Path) -> None:
    # On a connection of its own: the store's would try for ever on a full disk, and hold up reads as well.
    existing = f"{path.resolve().as_uri()}?mode=rw"
    with closing(sqlite3.connect(existing, timeout=_LOCK_WAIT_SECONDS, uri=True)) as db:
        db.execute("PRAGMA secure_delete = ON")
        db.execute("VACUUM")

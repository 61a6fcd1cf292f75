"""The only durable state. SQL is written once for both databases.

The inbox, outbox and sessions tables each have a module here. Any other table's SQL is with its feature.
"""

from importlib.util import find_spec
from pathlib import Path

from chatspan.sdk import SettingsError

from .batch import Batch, Row
from .database import Commit, Store, StoreUnavailable

__all__ = ["Batch", "Commit", "Row", "Store", "StoreUnavailable", "store_at"]


def store_at(location: str, base_dir: Path, *, serving: bool, lease_seconds: float = 10) -> Store:
    """The store that the `store` setting names, not yet open. A command passes `serving=False`."""
    if location.startswith(("postgresql://", "postgres://")):
        if not find_spec("asyncpg"):
            raise SettingsError('store: PostgreSQL needs an extra. Run: pip install "chatspan[postgres]"')
        from .postgres import PostgresStore

        return PostgresStore(location, serving=serving, lease_seconds=lease_seconds)
    if "://" in location or "password=" in location:
        raise SettingsError('store: write the path of a SQLite file, or a URL that starts with "postgresql://".')
    from .sqlite import SqliteStore

    return SqliteStore(None if location == ":memory:" else base_dir / Path(location).expanduser(), serving=serving)

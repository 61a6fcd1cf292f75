"""The only durable state. Each feature keeps its own SQL, written once for both databases."""

from pathlib import Path

from .database import Batch, Commit, Row, Store, StoreUnavailable

__all__ = ["Batch", "Commit", "Row", "Store", "StoreUnavailable", "store_at"]


def store_at(location: str, base_dir: Path, *, serving: bool) -> Store:
    """The store that the `store` setting names, not yet open. A command passes `serving=False`."""
    from .sqlite import SqliteStore

    return SqliteStore(
        None if location == ":memory:" else base_dir / Path(location).expanduser(), serving=serving
    )

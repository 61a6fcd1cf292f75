"""What an account remembers across restarts: its adapter's cursor and marks, and the menu that it last set."""

from chatspan.core.store import Batch, Commit, Store

_PUT = Batch(
    """INSERT INTO account_state (account_id, name, value) VALUES {rows}
    ON CONFLICT (account_id, name) DO UPDATE SET value = excluded.value""",
    "(?, ?, ?)",
    key_columns=2,
)
_DELETE = "DELETE FROM account_state WHERE account_id = ? AND name = ?"
_ALL = "SELECT name, value FROM account_state WHERE account_id = ?"


def put(commit: Commit, account_id: str, name: str, value: str | None) -> Commit:
    """`None` removes the value."""
    if value is None:
        return commit.add(_DELETE, account_id, name)
    return commit.add(_PUT, account_id, name, value)


async def get(store: Store, account_id: str, name: str) -> str | None:
    rows = await store.query(f"{_ALL} AND name = ?", account_id, name)
    return rows[0][1] if rows else None


async def get_all(store: Store, account_id: str) -> dict[str, str]:
    return dict(await store.query(_ALL, account_id))

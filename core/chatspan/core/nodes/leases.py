"""The `leases` and `nodes` tables. This SQL is PostgreSQL's own.

Some conditions are spelt oddly, such as `holder || ''` and `OFFSET 0`. That keeps the planner to one index; see
`store.inbox`. The primary key of `leases` is what settles a race: of two nodes that insert one lease, one gets no row.
"""

from typing import NamedTuple

from chatspan.core.store import Commit, Store
from chatspan.core.store import inbox as inbox_table
from chatspan.core.store import outbox as outbox_table

TOPIC = "nodes"
"""Announced when a node has left, has released accounts, or has something in its row for the others to see."""

_LATEST_ID = f"greatest({inbox_table.LATEST_ID}, {outbox_table.LATEST_ID}, 0)"
# The order is the same on every node, so two that start together cannot deadlock.
_TAKE_ACCOUNTS = f"""INSERT INTO leases (kind, name, holder)
    SELECT 'account', account_id, ? FROM unnest(CAST(? AS TEXT[])) account_id
    WHERE NOT EXISTS (SELECT 1 FROM leases WHERE kind = 'account' AND name = account_id OFFSET 0)
    ORDER BY account_id ON CONFLICT DO NOTHING RETURNING name, {_LATEST_ID}"""
_TAKE_SESSIONS = f"""INSERT INTO leases (kind, name, holder)
    SELECT 'session', session_key, ? FROM ({inbox_table.UNLEASED_SESSIONS}) AS free
    ON CONFLICT DO NOTHING RETURNING name, {_LATEST_ID}"""
_RELEASE_ACCOUNTS = "DELETE FROM leases WHERE kind = 'account' AND name = ANY(?) AND holder = ?"
_RELEASE_SESSIONS = f"""DELETE FROM leases WHERE kind = 'session' AND name = ANY(?) AND holder || '' = ?
    AND NOT {inbox_table.LEASE_HAS_OPEN_ROWS}"""
_RELEASE_ALL = "DELETE FROM leases WHERE holder = ? AND NOT EXISTS (SELECT 1 FROM nodes WHERE nodes.id = holder)"
# A locked row belongs to a node that is writing, and so renewing its lease, or that another node is removing.
_REMOVE_EXPIRED = """DELETE FROM nodes WHERE id IN
    (SELECT id FROM nodes WHERE id = ? AND expires_at < clock_timestamp() FOR UPDATE SKIP LOCKED) RETURNING id"""


class Node(NamedTuple):
    id: str
    expired: bool
    """By the database's clock, which is the only one that all nodes share."""
    forgets: int
    """How often a plugin there has dropped cached enrichment."""


async def all_nodes(store: Store) -> list[Node]:
    return [Node(*row) for row in await store.query("SELECT id, expires_at < clock_timestamp(), forgets FROM nodes")]


async def take_accounts(store: Store, node: str, wanted: list[str]) -> list[str]:
    """Lease those of these accounts that no node has, and give their ids."""
    rows = await _taking(store, _TAKE_ACCOUNTS, node, wanted).apply()
    return [account_id for account_id, _ in rows]


def take_sessions(store: Store, node: str, accounts: list[str], limit: int) -> Commit:
    """A commit that leases the free sessions which have waited longest. It gives a row for each."""
    return _taking(store, _TAKE_SESSIONS, node, ["", *accounts], limit)  # tasks have the account ''


def _taking(store: Store, sql: str, *params: object) -> Commit:
    commit = store.commit().add(sql, *params)

    def follow_ids() -> None:
        # Rows are handled in the order of their ids, which come from each node's clock. What this node adds must
        # sort after what the lease's last holder did, whatever their clocks say.
        if commit.rows:
            store.ids.follow(commit.rows[0][1])

    return commit.then(follow_ids)


async def release_accounts(store: Store, node: str, account_ids: list[str]) -> None:
    commit = store.commit().add(_RELEASE_ACCOUNTS, account_ids, node)
    store.announce(commit, TOPIC)
    await commit.apply()


async def release_sessions(store: Store, node: str, keys: list[str]) -> None:
    """A session that has got a new row meanwhile stays leased, and this node's next claim takes that row."""
    await store.write(_RELEASE_SESSIONS, keys, node)


def remove_node(store: Store, node: str) -> Commit:
    return store.commit().add("DELETE FROM nodes WHERE id = ?", node)


def remove_if_expired(store: Store, node: str) -> Commit:
    """A commit that gives a row if it has removed the node. From then on, that node is fenced."""
    return store.commit().add(_REMOVE_EXPIRED, node)


def release_all(store: Store, commit: Commit, node: str) -> Commit:
    """Offer a node's leases and claimed rows to the others. It does nothing while the node still has its row."""
    commit.add(_RELEASE_ALL, node)
    inbox_table.release_all(commit, node)
    outbox_table.release_all(commit, node)
    for topic in (TOPIC, inbox_table.TOPIC, outbox_table.TOPIC):
        store.announce(commit, topic)
    return commit


def count_forget(store: Store, node: str) -> None:
    commit = store.commit().add("UPDATE nodes SET forgets = forgets + 1 WHERE id = ?", node)
    store.announce(commit, TOPIC)
    commit.apply()

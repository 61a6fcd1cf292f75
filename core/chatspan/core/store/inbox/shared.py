"""The inbox as several nodes share it. This SQL is PostgreSQL's own."""

import asyncio

from chatspan.core.store.database import Commit, Row, Store

from .queue import CLAIMED_COLUMNS, OPEN

# Statistics say nothing about a queue that is empty one second and long the next, so the planner is left no choice:
# each of these conditions fits the predicate of one index alone, and OFFSET 0 keeps a look-up a look-up.
_OPEN_BY_KEY = "state LIKE 'open'"
_UNHELD = "holder || state = 'open'"
_LEASED = "EXISTS (SELECT 1 FROM leases WHERE kind = '{kind}' AND name = {name} OFFSET 0)"

LATEST_ID = "(SELECT max(id) FROM inbox)"
# Locking only a session's first row keeps nodes from waiting for each other. A node leaves the events of an account
# that is missing from its settings to those that have it. Parameters: the node's accounts, and how many sessions.
UNLEASED_SESSIONS = f"""SELECT session_key FROM inbox AS first WHERE {_UNHELD}
    AND NOT {_LEASED.format(kind="session", name="session_key")}
    AND NOT EXISTS (SELECT 1 FROM inbox WHERE {_OPEN_BY_KEY}
        AND session_key = first.session_key AND holder = '' AND id + 0 < first.id OFFSET 0)
    AND (account_id = ANY(?) OR NOT {_LEASED.format(kind="account", name="account_id")})
    ORDER BY id LIMIT ? FOR UPDATE SKIP LOCKED"""
LEASE_HAS_OPEN_ROWS = f"EXISTS (SELECT 1 FROM inbox WHERE {_OPEN_BY_KEY} AND session_key = leases.name OFFSET 0)"

_CLAIM = f"""UPDATE inbox SET holder = ?, claims = claims + 1 WHERE {{rows}}
    RETURNING {CLAIMED_COLUMNS}, (SELECT updated_at FROM sessions WHERE session_key = inbox.session_key)"""
_CLAIM_FROM_FEW = _CLAIM.format(
    rows=f"{_UNHELD} AND ? = (SELECT holder FROM leases WHERE kind = 'session' AND name = session_key)"
)
_CLAIM_FROM_MANY = _CLAIM.format(
    rows=f"""id = ANY(ARRAY(SELECT id FROM leases, LATERAL (
        SELECT id FROM inbox WHERE {_OPEN_BY_KEY} AND session_key = name AND inbox.holder = '' OFFSET 0
    ) AS unheld WHERE kind || '' = 'session' AND leases.holder = ?)) AND state || '' = 'open'"""
)


def claim_leased(commit: Commit, node: str, *, many_wait: bool) -> Commit:
    """Take the new rows of this node's sessions.

    Each of `commit.rows` is a `ClaimedRow`, followed by its session's `updated_at`.
    With few rows waiting it is cheaper to start from them, and with many from the node's leases.
    """
    return commit.add(_CLAIM_FROM_MANY if many_wait else _CLAIM_FROM_FEW, node, node)


def release_all(commit: Commit, node: str) -> None:
    """Offer a node's open rows to the others, provided that its row in `nodes` is gone."""
    gone = "NOT EXISTS (SELECT 1 FROM nodes WHERE nodes.id = holder)"
    commit.add(f"UPDATE inbox SET holder = '' WHERE {OPEN} AND holder = ? AND {gone}", node)


def open_by_account(store: Store) -> asyncio.Future[list[Row]]:
    return store.query(f"SELECT account_id, count(*) FROM inbox WHERE {OPEN} GROUP BY account_id")


OPEN_ELSEWHERE = f"SELECT 1 FROM inbox WHERE {OPEN} AND holder <> ?"

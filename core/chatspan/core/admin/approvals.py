"""Approvals: those that wait, those that are remembered, and the audit record."""

import time
from typing import Literal

import msgspec
from msgspec.structs import astuple

from chatspan.core.agent import approvals
from chatspan.core.base import clock
from chatspan.core.store import Store

from . import MAX_LIMIT, Done, Limit, NotFound

_SELECT = """SELECT request, id, created_at, expires_at, decision, decided_by, decided_at, revoked_at
    FROM approvals WHERE {condition} ORDER BY created_at DESC LIMIT ?"""
_REMEMBERED = "decision = 'allow-always' AND revoked_at IS NULL"
# The same call may have been allowed twice, and either would keep it allowed.
_REVOKE = f"""UPDATE approvals SET revoked_at = ? WHERE {_REMEMBERED}
    AND fingerprint = (SELECT fingerprint FROM approvals WHERE id = ?) RETURNING id"""


class Approval(approvals.Question):
    id: str
    created_at: float
    expires_at: float
    decision: str | None
    decided_by: str | None
    decided_at: float | None
    revoked_at: float | None

    @property
    def state(self) -> str:
        if self.revoked_at:
            return "revoked"
        return self.decision or ("pending" if self.expires_at > clock.earliest() else "timeout")


async def pending(store: Store, limit: int = MAX_LIMIT) -> list[Approval]:
    return await _select(store, "decision IS NULL AND expires_at > ?", clock.earliest(), limit)


async def listing(store: Store, decided: bool = False, limit: Limit = 100) -> list[Approval]:
    """The pending, and then the remembered ones; with `decided`, the audit record."""
    if decided:
        return await _select(store, "created_at > 0", limit)
    return [*await pending(store, limit), *await _select(store, _REMEMBERED, limit)]


async def decide(store: Store, by: str, id: str, decision: Literal["allow-once", "allow-always", "deny"]) -> Done:
    await approvals.decide(store, id.strip().lower(), decision, by)
    return Done("Denied." if decision == "deny" else "Allowed.")


async def revoke(store: Store, id: str) -> Done:
    if not await store.write(_REVOKE, time.time(), id.strip().lower()):
        raise NotFound(f'No "allow-always" has the id {id}. `chatspan approvals list` shows those in force.')
    return Done("Revoked. That call needs an approval again.")


async def _select(store: Store, condition: str, *params: object) -> list[Approval]:
    rows = await store.query(_SELECT.format(condition=condition), *params)
    asked = (msgspec.json.decode(row[0], type=approvals.Question) for row in rows)
    return [Approval(*astuple(question), *row[1:]) for question, row in zip(asked, rows, strict=True)]

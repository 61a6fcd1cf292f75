"""What an approver is asked, and how the answer is recorded."""

import re
import time
from typing import Any

import msgspec

from chatspan.core.base import clock
from chatspan.core.base.readable import visible
from chatspan.core.outbound.buttons import APPROVE
from chatspan.core.store import Store
from chatspan.sdk import Button, Decision, Presentation, Record, ReplyPayload

STATE = "SELECT decision, expires_at, request FROM approvals WHERE id = ?"
DECIDE = """UPDATE approvals SET decision = ?, decided_by = ?, decided_at = ?
    WHERE id = ? AND decision IS NULL RETURNING id"""

_LABELS = {"allow-once": "Allow once", "allow-always": "Always allow", "deny": "Deny"}


class Question(Record):
    """An approval as it was asked."""

    title: str
    description: str
    severity: str
    allowed_decisions: tuple[Decision, ...]
    plugin_id: str | None
    tool_name: str
    params: dict[str, Any]
    note: str
    requester: str | None
    session_key: str | None


class Asked(Question):
    """A question as it is stored."""

    deliveries: tuple[int, ...] = ()
    """The outbox rows that carry it to approvers."""


def wording(id: str, question: Question) -> ReplyPayload:
    """The parameters stand whole in a code block that they cannot close, with invisible characters spelt out."""
    params = msgspec.json.format(msgspec.json.encode(question.params)).decode()
    shown = visible("\n".join(filter(None, [question.tool_name, params, question.note])))
    longest_run = max(map(len, re.findall("`+", shown)), default=0)
    fence = "`" * max(3, longest_run + 1)
    asker = f"Asked for by {question.requester}." if question.requester else ""
    lines = [f"**Approval needed ({question.severity}):** {question.title}", question.description, asker]
    buttons = tuple(Button(_LABELS[each], f"{APPROVE}{id} {each}") for each in question.allowed_decisions)
    return ReplyPayload("\n".join(filter(None, [*lines, fence, shown, fence])), presentation=Presentation(buttons))


async def decide(store: Store, id: str, decision: str, decided_by: str) -> None:
    """Record an approver's decision, from any process. A `ValueError` says why it does not count."""
    rows = await store.query(STATE, id) if id.isalnum() else []
    if not rows:
        raise ValueError("There is no such approval.")
    _, expires_at, request = rows[0]
    allowed = msgspec.json.decode(request, type=Question).allowed_decisions
    if decision not in allowed:
        raise ValueError(f"The decision is one of: {', '.join(allowed)}.")
    commit = store.commit().add(DECIDE, decision, decided_by, time.time(), id)
    store.announce(commit, "approvals")
    if expires_at < clock.earliest() or not await commit.apply():
        raise ValueError("That approval has already been decided, or has run out.")

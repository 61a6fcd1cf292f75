"""`chatspan approvals`."""

import click
import msgspec

from ..admin import approvals as operations
from ..readable import ago, visible
from ..store import Store
from .options import limit_option, with_store
from .output import json_option, print_fields, print_json, say

_BY = "command line"


@click.group()
def approvals() -> None:
    """Decide the tool calls that wait for an approver."""


@approvals.command("list")
@click.option("--all", "decided", is_flag=True, help="Show the audit record: the decided ones too.")
@limit_option(100)
@json_option
@with_store
async def list_(store: Store, decided: bool, limit: int, as_json: bool) -> None:
    """Show those that wait, and those that are always allowed."""
    found = await operations.listing(store, decided, limit)
    if as_json:
        print_json(found)
        return
    if not found:
        say("There are no approvals.")
    for each in found:
        pending = each.state == "pending"
        print_fields(
            {
                "Approval": f"{each.id}: {each.state}",
                "Question": f"{each.title} ({each.severity}) {each.description}",
                "Call": visible(f"{each.tool_name} {msgspec.json.encode(each.params).decode()} {each.note}"),
                "Asked": f"{ago(each.created_at)}, for {each.requester or each.session_key}",
                "Runs out": ago(each.expires_at) if pending else None,
                "Decided": each.decided_by and f"{ago(each.decided_at)}: {each.decided_by}",
            }
        )
        say("")


@approvals.command()
@click.argument("id")
@click.option("--always", is_flag=True, help="Also allow this very call in future, until it is revoked.")
@with_store
async def approve(store: Store, id: str, always: bool) -> None:
    """Let the call run."""
    say((await operations.decide(store, _BY, id, "allow-always" if always else "allow-once")).message)


@approvals.command()
@click.argument("id")
@with_store
async def deny(store: Store, id: str) -> None:
    """Refuse the call."""
    say((await operations.decide(store, _BY, id, "deny")).message)


@approvals.command()
@click.argument("id")
@with_store
async def revoke(store: Store, id: str) -> None:
    """Take back an "always"."""
    say((await operations.revoke(store, id)).message)

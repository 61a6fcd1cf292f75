"""`chatspan approvals`."""

from functools import partial

import click
import msgspec

from chatspan.core.admin import Done
from chatspan.core.admin.approvals import Approval, decide, listing, revoke
from chatspan.core.admin.times import ago
from chatspan.core.base.readable import visible
from chatspan.core.store import Store

from .options import action, limit_option, shows
from .output import print_fields, say

approvals = click.Group(help="Decide the tool calls that wait for an approver.")


@approvals.command("list")
@click.option("--all", "decided", is_flag=True, help="Show the audit record: the decided ones too.")
@limit_option(100)
@shows(listing)
def list_(found: list[Approval]) -> None:
    """Show those that wait, and those that are always allowed."""
    if not found:
        say("There are no approvals.")
    for each in found:
        print_fields(
            {
                "Approval": f"{each.id}: {each.state}",
                "Question": f"{each.title} ({each.severity}) {each.description}",
                "Call": visible(f"{each.tool_name} {msgspec.json.encode(each.params).decode()} {each.note}"),
                "Asked": f"{ago(each.created_at)}, for {each.requester or each.session_key}",
                "Runs out": ago(each.expires_at) if each.state == "pending" else None,
                "Decided": each.decided_by and f"{ago(each.decided_at)}: {each.decided_by}",
            }
        )
        say("")


async def _approve(store: Store, id: str, always: bool) -> Done:
    return await decide(store, "command line", id, "allow-always" if always else "allow-once")


_always = click.Option(["--always"], is_flag=True, help="Also allow this very call in future, until revoked.")
action(approvals, "approve ID", _approve, "Let the call run.", _always)
action(approvals, "deny ID", partial(decide, by="command line", decision="deny"), "Refuse the call.")
action(approvals, "revoke ID", revoke, 'Take back an "always".')

"""`chatspan status`."""

import click

from chatspan.core.admin import status as operations
from chatspan.core.admin.times import ago
from chatspan.core.store import Store

from .options import with_store
from .output import json_option, print_json, print_table, say, styled


@click.command()
@click.option("--check", is_flag=True, help="Exit with 1 if there is a problem.")
@json_option
@with_store
async def status(store: Store, check: bool, as_json: bool) -> None:
    """Show each account's health, the queues and the dead letters."""
    found = await operations.status(store)
    (print_json if as_json else _print_status)(found)
    if check and found.problems:
        click.get_current_context().exit(1)


def _print_status(found: operations.Status) -> None:
    problems = [(styled(each, "bold red"),) for each in found.problems]
    print_table(("",), problems or [(styled("The gateway is healthy.", "bold green"),)])
    for node in found.nodes:
        say(f"\n{node.name}: {node.state}, started {ago(node.started_at)}, reported {ago(node.at)}")
        rows = [(a.id, a.type, node.state_of(a), ago(a.alive_at), styled(a.problem, "red")) for a in node.accounts]
        print_table(("account", "type", "state", "last heard", "problem"), rows)
        if node.stall:
            say(f"Stalls of the event loop: {node.stall}.")
        for use in node.handlers:
            if use.failures:
                say(f'Plugin "{use.plugin_id}" failed in {use.failures:,} of {use.calls:,} calls of {use.hook}.')
    say("")
    queues = [
        (name, each.waiting, each.oldest_at and ago(each.oldest_at), styled(each.dead, "red" if each.dead else ""))
        for name, each in found.queues.items()
    ]
    print_table(("queue", "waiting", "oldest", "dead letters"), queues)
    say(f"\nPending approvals: {found.pending_approvals}. Pairing requests: {found.pairing_requests}.")

"""`chatspan status`."""

import click

from ..admin import status as operations
from ..readable import ago
from ..store import Store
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
    headline = [styled(each, "bold red") for each in found.problems] or [
        styled("The gateway is healthy.", "bold green")
    ]
    print_table(("",), [(line,) for line in headline])
    for node in found.nodes:
        say(f"\n{node.name}: {node.state}, started {ago(node.started_at)}, reported {ago(node.at)}")
        print_table(
            ("account", "type", "state", "last heard", "problem"),
            [
                (each.id, each.type, node.state_of(each), ago(each.alive_at), styled(each.problem, "red"))
                for each in node.accounts
            ],
        )
        if node.stall:
            say(f"Stalls of the event loop: {node.stall}.")
        failing = [each for each in node.handlers if each.failures]
        for each in failing:
            say(
                f'Plugin "{each.plugin_id}" failed in {each.failures:,} of {each.calls:,} calls of {each.hook}.'
            )
    say("")
    print_table(
        ("queue", "waiting", "oldest", "dead letters"),
        [
            (
                name,
                queue.waiting,
                queue.oldest_at and ago(queue.oldest_at),
                styled(queue.dead, "red" * bool(queue.dead)),
            )
            for name, queue in found.queues.items()
        ],
    )
    say(f"\nPending approvals: {found.pending_approvals}. Pairing requests: {found.pairing_requests}.")

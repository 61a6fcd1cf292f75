"""`chatspan outbox`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import get_args

import click

from chatspan.core.admin import Done, dead_letters
from chatspan.core.admin.times import ago, clock
from chatspan.core.store import Store

from .options import action, limit_option, shows
from .output import print_fields, print_table, say

outbox = click.Group(help="Look at dead letters, inbound, outbound and injected, and retry or drop them.")


@outbox.command("list")
@click.option("--kind", type=click.Choice(get_args(dead_letters.Kind)), help="Only this kind.")
@click.option("--waiting", is_flag=True, help="Show what is still on its way instead.")
@limit_option(100)
@shows(dead_letters.listing)
def list_(found: list[dead_letters.DeadLetter]) -> None:
    """Show the dead letters, newest first."""
    rows = [(each.id, each.kind, ago(each.at), each.place, each.reason) for each in found]
    waiting = click.get_current_context().params["waiting"]
    empty = "Nothing is waiting." if waiting else "There are no dead letters."
    print_table(("id", "kind", "when", "where", "reason"), rows, empty)


@outbox.command()
@click.argument("id")
@shows(dead_letters.show)
def show(found: dead_letters.DeadLetter) -> None:
    """Show one, with its text."""
    title = f"{found.id} ({found.kind}, {found.state})"
    print_fields({"Id": title, "When": clock(found.at), "Where": found.place, "Reason": found.reason})
    say(f"\n{found.text}")


async def _for_ids(
    operation: Callable[[Store, str], Awaitable[Done]], store: Store, ids: tuple[str, ...], every: bool
) -> Done:
    if bool(ids) == every:
        raise click.UsageError("Give either the ids of dead letters or --all.")
    return await operation(store, "all" if every else " ".join(ids))


_ids = [click.Argument(["ids"], nargs=-1), click.Option(["--all", "every"], is_flag=True, help="Every one.")]
action(outbox, "retry", partial(_for_ids, dead_letters.retry), "Queue dead letters again.", *_ids)
action(outbox, "drop", partial(_for_ids, dead_letters.drop), "Give dead letters up, and remove their content.", *_ids)

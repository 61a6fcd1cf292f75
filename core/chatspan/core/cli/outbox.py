"""`chatspan outbox`."""

from typing import get_args

import click

from ..admin import letters
from ..readable import ago, clock
from ..store import Store
from .options import limit_option, with_store
from .output import json_option, print_fields, print_json, print_table, say

_ids = click.argument("ids", nargs=-1)
_all = click.option("--all", "every", is_flag=True, help="Every dead letter.")


@click.group()
def outbox() -> None:
    """Look at dead letters, inbound, outbound and injected, and retry or drop them."""


@outbox.command("list")
@click.option("--kind", type=click.Choice(get_args(letters.Kind)), help="Only this kind.")
@click.option("--waiting", is_flag=True, help="Show what is still on its way instead.")
@limit_option(100)
@json_option
@with_store
async def list_(store: Store, kind: letters.Kind | None, waiting: bool, limit: int, as_json: bool) -> None:
    """Show the dead letters, newest first."""
    found = await letters.listing(store, kind, waiting, limit)
    if as_json:
        print_json(found)
        return
    print_table(
        ("id", "kind", "when", "where", "reason"),
        [(each.id, each.kind, ago(each.at), each.place, each.reason) for each in found],
        "Nothing is waiting." if waiting else "There are no dead letters.",
    )


@outbox.command()
@click.argument("id")
@json_option
@with_store
async def show(store: Store, id: str, as_json: bool) -> None:
    """Show one, with its text."""
    letter = await letters.show(store, id)
    if as_json:
        print_json(letter)
        return
    print_fields(
        {
            "Id": f"{letter.id} ({letter.kind}, {letter.state})",
            "When": clock(letter.at),
            "Where": letter.place,
            "Reason": letter.reason,
        }
    )
    say(f"\n{letter.text}")


@outbox.command()
@_ids
@_all
@with_store
async def retry(store: Store, ids: tuple[str, ...], every: bool) -> None:
    """Queue dead letters again. A running gateway takes them up at once."""
    say((await letters.retry(store, _named(ids, every))).message)


@outbox.command()
@_ids
@_all
@with_store
async def drop(store: Store, ids: tuple[str, ...], every: bool) -> None:
    """Give dead letters up, and remove their content."""
    say((await letters.drop(store, _named(ids, every))).message)


def _named(ids: tuple[str, ...], every: bool) -> str:
    if bool(ids) == every:
        raise click.UsageError("Give either the ids of dead letters or --all.")
    return " ".join(ids) or "all"

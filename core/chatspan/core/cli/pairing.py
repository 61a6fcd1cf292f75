"""`chatspan pairing`."""

import click

from ..admin import MAX_LIMIT
from ..admin import pairing as operations
from ..readable import ago
from ..store import Store
from .options import limit_option, with_store
from .output import json_option, print_json, print_table, say


@click.group()
def pairing() -> None:
    """Admit strangers who have written to the bot, and take that back."""


@pairing.command("list")
@limit_option(MAX_LIMIT)
@json_option
@with_store
async def list_(store: Store, limit: int, as_json: bool) -> None:
    """Show the requests, and who has been admitted."""
    found = await operations.listing(store, limit)
    if as_json:
        print_json(found)
        return
    print_table(
        ("code", "account", "sender", "name", "runs out"),
        [
            (each.code, each.account_id, each.sender_id, each.sender_name, ago(each.expires_at))
            for each in found.requests
        ],
        "Nobody is asking to be paired.",
    )
    if found.grants:
        say("")
        print_table(
            ("admitted", "as"), [(f"{each.account_id}:{each.id}", each.kind) for each in found.grants]
        )


@pairing.command()
@click.argument("code")
@with_store
async def approve(store: Store, code: str) -> None:
    """Admit the sender who was given this code."""
    say((await operations.approve(store, code)).message)


@pairing.command(context_settings={"ignore_unknown_options": True})  # an id may start with a minus sign
@click.argument("id")
@click.option("--account", help="The account, if the id is admitted in several.")
@with_store
async def revoke(store: Store, id: str, account: str | None) -> None:
    """Shut out a sender or a group, by its id or "account:id". Given a code, turn that request down."""
    say((await operations.revoke(store, id, account)).message)

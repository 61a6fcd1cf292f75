"""`chatspan pairing`."""

import click

from chatspan.core.admin import MAX_LIMIT
from chatspan.core.admin.pairing import Pairings, approve, listing, revoke
from chatspan.core.admin.times import ago

from .options import action, limit_option, shows
from .output import print_table, say

pairing = click.Group(help="Admit strangers who have written to the bot, and take that back.")


@pairing.command("list")
@limit_option(MAX_LIMIT)
@shows(listing)
def list_(found: Pairings) -> None:
    """Show the requests, and who has been admitted."""
    rows = [(r.code, r.account_id, r.sender_id, r.sender_name, ago(r.expires_at)) for r in found.requests]
    print_table(("code", "account", "sender", "name", "runs out"), rows, "Nobody is asking to be paired.")
    if found.grants:
        say("")
        print_table(("admitted", "as"), [(f"{g.account_id}:{g.id}", g.kind) for g in found.grants])


action(pairing, "approve CODE", approve, "Admit the sender who was given this code.")
action(
    pairing,
    "revoke ID",
    revoke,
    'Shut out a sender or a group, by its id or "account:id". Given a code, turn that request down.',
    click.Option(["--account"], help="The account, if the id is admitted in several."),
).context_settings["ignore_unknown_options"] = True  # an id may start with a minus sign

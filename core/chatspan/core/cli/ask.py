"""`chatspan ask`: one turn, on a store of its own in memory, so that a running gateway is not disturbed."""

import asyncio
import logging

import click

from chatspan.core.base.outcomes import Code
from chatspan.core.base.redaction import Secrets
from chatspan.core.cli.offline import ask_once
from chatspan.core.config.file import ConfigFile
from chatspan.core.telemetry.logs import show_logs
from chatspan.sdk import Address, Channel, Chat, InboundEvent, Inbox, Limits, Part, Sender

from .options import config_option
from .output import say

_FAILURES = {
    Code.BLOCKED,
    Code.CANCELLED,
    Code.ACCESS_LOST,
    Code.BACKLOG_FULL,
    Code.CONTENT_WITHHELD,
    Code.CLAIM_FAILED,
    Code.GUARD_FAILED,
    Code.REPLY_REFUSED,
    Code.MODEL_FAILED,
    Code.AGENT_FAILED,
    Code.UNREADABLE,
    Code.SESSION_UNREADABLE,
    Code.FAILED,
}
"""After these, the command exits with 1."""


class _Asker(Channel):
    """An account that prints what it is to send."""

    name = "ask"
    limits = Limits(text=2_000_000)

    async def receive(self, inbox: Inbox) -> None:
        inbox.finish()

    async def send(self, to: Address, part: Part) -> str:
        say(part.text)
        return part.nonce


@click.command()
@config_option
@click.option("--agent", help="The name of an [agents.*] table, if not the default.")
@click.argument("prompt")
def ask(source: ConfigFile, agent: str | None, prompt: str) -> None:
    """Run one turn of the agent as its owner, with the plugins, and print the reply.

    It starts no account and keeps no history. A tool that needs an approval is refused.
    """
    if not prompt.strip():
        raise click.BadParameter("write some text.", param_hint="PROMPT")
    show_logs()
    logging.getLogger("chatspan").setLevel(logging.WARNING)
    secrets = Secrets()
    event = InboundEvent(message_id="1", sender=Sender("local"), chat=Chat("local", "direct"), content=prompt)
    with secrets.kept_from_logs():
        outcome = asyncio.run(ask_once(source, secrets, agent, _Asker(owners=["local"]), event))
    if outcome.code in _FAILURES:
        raise click.ClickException(f"The turn ended as: {outcome}")

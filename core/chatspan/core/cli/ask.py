"""`chatspan ask`: one turn, on a store of its own in memory, so that a running gateway is not disturbed."""

import asyncio
import logging

import click

from chatspan.core.app.runtime import Runtime
from chatspan.core.app.setup import InCode, Setup
from chatspan.core.base.redaction import Secrets
from chatspan.core.config.file import ConfigFile
from chatspan.core.store import store_at
from chatspan.core.telemetry.logs import show_logs
from chatspan.sdk import Address, Channel, Chat, InboundEvent, Inbox, Limits, Part, Sender

from .options import config_option
from .output import say


class _Asker(Channel):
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
    config = source.read(secrets).for_one_turn(agent)
    setup = Setup(config, source.base_dir, InCode(channels=[_Asker(owners=["local"])]), secrets)
    with secrets.kept_from_logs():
        outcome = asyncio.run(_one_turn(source, setup, secrets, prompt))
    if outcome.startswith(("failed", "blocked", "refused", "cancelled")):
        raise click.ClickException(f"The turn ended as: {outcome}")


async def _one_turn(source: ConfigFile, setup: Setup, secrets: Secrets, prompt: str) -> str:
    runtime = Runtime(setup, store_at(":memory:", setup.base_dir, serving=True), secrets)
    runtime.one_shot, runtime.source = True, source if source.path else None
    outcomes: list[str] = []
    runtime.on_finished.append(lambda work, outcome: outcomes.append(outcome) if work.account_id else None)
    async with runtime.running():
        event = InboundEvent(message_id="1", sender=Sender("local"), chat=Chat("local", "direct"), content=prompt)
        await runtime.accounts["ask"].inbox.put(event)
        await runtime.settled()
    return outcomes[0]

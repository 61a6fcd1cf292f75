"""The `chatspan` command. A subcommand's module is imported only when it runs."""

from typing import Any

import click

COMMANDS = {
    "init": "Set up a bot, by a short dialogue or by flags.",
    "doctor": "Check the settings, store, plugins, models and accounts.",
    "run": "Run the gateway.",
    "ask": "Run one turn of the agent and print its reply.",
    "plugins": "List, install and switch plugins.",
    "skills": "List, install and remove skills.",
    "cron": "List, add, edit, remove and run scheduled jobs.",
    "status": "Show each account's health, the queues and the dead letters.",
    "why": "Show why a message was answered, or was not.",
    "pairing": "Admit strangers, and take that back.",
    "approvals": "Decide the tool calls that wait for an approver.",
    "sessions": "List, show, reset, delete, export and patch sessions.",
    "outbox": "List, show, retry and drop dead letters.",
    "backup": "Write the store to a file, also while the gateway runs.",
    "store": "Copy a SQLite store to PostgreSQL.",
    "new": "Start an adapter, a plugin or a bot.",
    "schema": "Print the JSON Schema of the settings.",
}
"""Each subcommand, with its line in `--help`."""


def _load(name: str) -> click.Command | None:
    command: click.Command
    match name:
        case "init":
            from .init import init as command
        case "doctor":
            from .doctor import doctor as command
        case "run":
            from .startup import prepare_imports

            prepare_imports()
            from .run import run as command
        case "ask":
            from .ask import ask as command
        case "plugins":
            from .plugins import plugins as command
        case "skills":
            from .skills import skills as command
        case "cron":
            from .cron import cron as command
        case "status":
            from .status import status as command
        case "why":
            from .why import why as command
        case "pairing":
            from .pairing import pairing as command
        case "approvals":
            from .approvals import approvals as command
        case "sessions":
            from .sessions import sessions as command
        case "outbox":
            from .outbox import outbox as command
        case "backup":
            from .store import backup as command
        case "store":
            from .store import store as command
        case "new":
            from .new import new as command
        case "schema":
            from .schema import schema as command
        case _:
            return None
    return command


class _Commands(click.Group):
    """Lists its subcommands without loading them, and prints a `SettingsError` as one message."""

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return _load(name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            "".join(args).encode()
        except UnicodeEncodeError:
            raise click.UsageError("An argument is not UTF-8 text. Check the terminal's encoding.") from None
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        from chatspan.core.base.readable import as_text
        from chatspan.sdk import SettingsError

        try:
            return super().invoke(ctx)
        except SettingsError as error:
            raise click.ClickException(as_text(str(error))) from None


@click.group(cls=_Commands, commands=COMMANDS)  # click reads only the names, to complete and suggest them
@click.version_option(package_name="chatspan", prog_name="chatspan")
def main() -> None:
    """Bridge an AI agent to chat platforms."""

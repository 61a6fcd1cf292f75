"""The `chatspan` command. A subcommand's module is imported only when it runs."""

import pkgutil
from typing import Any

import click

COMMANDS = {
    "init": ("init:init", "Set up a bot, by a short dialogue or by flags."),
    "doctor": ("doctor:doctor", "Check the settings, store, plugins, models and accounts."),
    "run": ("run:run", "Run the gateway."),
    "ask": ("ask:ask", "Run one turn of the agent and print its reply."),
    "plugins": ("plugins:plugins", "List, install and switch plugins."),
    "skills": ("skills:skills", "List, install and remove skills."),
    "cron": ("cron:cron", "List, add, edit, remove and run scheduled jobs."),
    "status": ("status:status", "Show each account's health, the queues and the dead letters."),
    "why": ("why:why", "Show why a message was answered, or was not."),
    "pairing": ("pairing:pairing", "Admit strangers, and take that back."),
    "approvals": ("approvals:approvals", "Decide the tool calls that wait for an approver."),
    "sessions": ("sessions:sessions", "List, show, reset, delete, export and patch sessions."),
    "outbox": ("outbox:outbox", "List, show, retry and drop dead letters."),
    "backup": ("store:backup", "Write the store to a file, also while the gateway runs."),
    "store": ("store:store", "Copy a SQLite store to PostgreSQL."),
    "new": ("new:new", "Start an adapter, a plugin or a bot."),
    "schema": ("schema:schema", "Print the JSON Schema of the settings."),
}
"""Each subcommand, with its place in this package and its line in `--help`."""


class _Commands(click.Group):
    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return pkgutil.resolve_name(f"{__name__}.{COMMANDS[name][0]}") if name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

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

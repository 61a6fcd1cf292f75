"""`chatspan doctor`."""

import click

from chatspan.core.admin.doctor import examine
from chatspan.core.base.readable import as_text
from chatspan.core.config.file import ConfigFile

from .options import config_option
from .output import json_option, print_findings, print_json, say, with_progress


@click.command()
@config_option
@json_option
def doctor(source: ConfigFile, as_json: bool) -> None:
    """Check the settings, store, plugins, models and accounts. It exits with 1 if it finds a fault.

    It makes one short call to each model. It sends no chat message and consumes no update, so it is safe
    beside a running gateway.
    """
    found = with_progress("Checking", examine(source))
    levels = [finding.level for findings in found.values() for finding in findings]
    if as_json:
        print_json(found)
    else:
        for part, findings in found.items():
            click.secho(as_text(part), bold=True)
            print_findings(findings, links=True)
        say(f"\nFaults: {levels.count('fault')}. Warnings: {levels.count('warning')}.")
    raise SystemExit(int("fault" in levels))

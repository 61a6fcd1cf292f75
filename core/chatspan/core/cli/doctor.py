"""`chatspan doctor`."""

import asyncio
import shutil
import sys
import textwrap
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

import click

from chatspan.core.admin.doctor import examine
from chatspan.core.loading.config_file import ConfigFile
from chatspan.core.telemetry.readable import as_text
from chatspan.sdk import Finding

from .options import config_option
from .output import json_option, print_json, progress, say

T = TypeVar("T")
_INDENT = " " * 11
_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


def wait_for(work: Coroutine[Any, Any, T], doing: str) -> T:
    with progress(doing):
        return asyncio.run(work)


def show(findings: Iterable[Finding], *, links: bool = False) -> None:
    for finding in findings:
        level = click.style(f"{finding.level:<8}", fg=_COLOURS[finding.level])
        click.echo(f"  {level} {_wrapped(finding.message)}")
        for more in (finding.fix and f"Fix: {finding.fix}", links and finding.link):
            if more:
                click.echo(_INDENT + _wrapped(more))


def _wrapped(text: str) -> str:
    """A link is never broken, and a pipe gets one line."""
    width = shutil.get_terminal_size().columns - len(_INDENT) if sys.stdout.isatty() else sys.maxsize
    lines = textwrap.wrap(as_text(text), max(width, 20), break_long_words=False, break_on_hyphens=False)
    return f"\n{_INDENT}".join(lines)


@click.command()
@config_option
@json_option
def doctor(source: ConfigFile, as_json: bool) -> None:
    """Check the settings, store, plugins, models and accounts. It exits with 1 if it finds a fault.

    It makes one short call to each model. It sends no chat message and consumes no update, so it is safe
    beside a running gateway.
    """
    found = wait_for(examine(source), "Checking")
    levels = [finding.level for findings in found.values() for finding in findings]
    if as_json:
        print_json(found)
    else:
        for part, findings in found.items():
            click.secho(as_text(part), bold=True)
            show(findings, links=True)
        say(f"\nFaults: {levels.count('fault')}. Warnings: {levels.count('warning')}.")
    raise SystemExit(int("fault" in levels))

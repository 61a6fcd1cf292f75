"""What commands print. Names and messages come from strangers, so nothing here reads markup or escapes."""

import asyncio
import json
import shutil
import sys
import textwrap
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec

from chatspan.core.base.readable import as_text
from chatspan.sdk import Finding

if TYPE_CHECKING:
    from rich.text import Text

T = TypeVar("T")
_INDENT = " " * 11
_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(text: str) -> None:
    click.echo(as_text(text))


def progress(doing: str) -> AbstractContextManager[object]:
    """A spinner for the length of a `with`, if there is a terminal."""
    from rich.console import Console

    return Console(stderr=True).status(doing)


def with_progress(doing: str, work: Coroutine[Any, Any, T]) -> T:
    with progress(doing):
        return asyncio.run(work)


def print_json(value: object) -> None:
    """Anything that msgspec encodes. The output is ASCII, so a terminal finds no escape in it."""
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def styled(value: object, style: str = "") -> "Text":
    """A cell in a rich style, such as "red". `None` is empty."""
    from rich.text import Text

    if isinstance(value, Text):
        return value
    return Text(as_text("" if value is None else str(value)), style)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> None:
    """`empty` is said if there are no rows. A column that needs no space to be read, as ids, is never cut."""
    from rich.console import Console
    from rich.table import Table

    cells = [[styled(value) for value in row] for row in rows]
    if not cells:
        if empty:
            say(empty)
        return
    table = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headers))
    for index, header in enumerate(headers):
        whole = all(len(row[index]) <= 24 and " " not in row[index].plain for row in cells)
        table.add_column(styled(header.upper()), overflow="fold", no_wrap=whole)
    for row in cells:
        table.add_row(*row)
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets one line for each row
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), color=True)


def print_fields(fields: Mapping[str, Any]) -> None:
    """One thing, a line for each field that is set."""
    rows = [(styled(name, "dim"), value) for name, value in fields.items() if value is not None]
    print_table(("", ""), rows)


def print_findings(findings: Iterable[Finding], *, links: bool = False) -> None:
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

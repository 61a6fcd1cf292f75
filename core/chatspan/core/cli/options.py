"""Options that several subcommands share."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import click

from ..admin import MAX_LIMIT
from ..config_file import ConfigFile
from ..readable import as_text
from ..store import Store, store_at

config_option = click.option(
    "--config",
    "-c",
    "source",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="CHATSPAN_CONFIG",
    callback=lambda ctx, param, value: ConfigFile.find(value),
    help="The settings file. By default chatspan.toml, or else the environment.",
)


def limit_option(default: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--limit",
        "-n",
        type=click.IntRange(1, MAX_LIMIT),
        default=default,
        show_default=True,
        help="How many.",
    )


@asynccontextmanager
async def open_store(source: ConfigFile) -> AsyncIterator[Store]:
    """The store that the settings name, whether or not a gateway is running on it. It is never created."""
    location = source.read().store
    if location == ":memory:":
        raise click.ClickException('store = ":memory:" cannot be reached by a command. Name a file.')
    store = store_at(location, source.base_dir, serving=False)
    if (path := getattr(store, "path", None)) and not path.exists():
        raise click.ClickException(
            f"There is no store at {path} yet. `chatspan run` creates it; for another bot, pass --config."
        )
    async with store:
        yield store


def with_store(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Make `async def command(store, ...)` a click callback that takes --config.

    The command finds its `ConfigFile` as `click.get_current_context().params["source"]`.
    """

    async def run(source: ConfigFile, options: dict[str, Any]) -> None:
        async with open_store(source) as store:
            await command(store, **options)

    @config_option
    @functools.wraps(command)
    def callback(source: ConfigFile, **options: Any) -> None:
        try:
            asyncio.run(run(source, options))
        except ValueError as error:  # how an operation says that it cannot be done
            raise click.ClickException(as_text(str(error))) from None

    return callback

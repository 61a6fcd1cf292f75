"""Options that several subcommands share, and making a subcommand of an operation."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from chatspan.core.admin import MAX_LIMIT, Done
from chatspan.core.base.readable import as_text
from chatspan.core.config.file import ConfigFile
from chatspan.core.store import Store, store_at

from .output import json_option, print_json, say

T = TypeVar("T")

config_option = click.option(
    "--config",
    "-c",
    "source",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="CHATSPAN_CONFIG",
    callback=lambda ctx, param, value: ConfigFile.find(value),
    help="The settings file. By default chatspan.toml, or else the environment.",
)


def limit_option(default: int, name: str = "limit") -> Callable[[Callable[..., None]], Callable[..., None]]:
    allowed = click.IntRange(1, MAX_LIMIT)
    return click.option("--limit", "-n", name, type=allowed, default=default, show_default=True, help="How many.")


def source_in_use() -> ConfigFile:
    source: ConfigFile = click.get_current_context().params["source"]
    return source


def with_store(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Make `async def command(store, ...)` a click callback that takes --config. It never creates a store."""

    async def run(source: ConfigFile, options: dict[str, Any]) -> None:
        location = source.store()
        if location == ":memory:":
            raise ValueError('store = ":memory:" cannot be reached by a command. Name a file.')
        store = store_at(location, source.base_dir, serving=False)
        if store.path and not store.path.exists():
            advice = "`chatspan run` creates it; for another bot, pass --config."
            raise ValueError(f"There is no store at {store.path} yet. {advice}")
        async with store:
            await command(store, **options)

    @config_option
    @functools.wraps(command)
    def callback(source: ConfigFile, **options: Any) -> None:
        try:
            asyncio.run(run(source, options))
        except ValueError as error:  # how an operation says that it cannot be done
            raise click.ClickException(as_text(str(error))) from None

    return callback


def shows(operation: Callable[..., Awaitable[T]]) -> Callable[[Callable[[T], None]], Callable[..., None]]:
    """Decorate the function that prints an operation's answer, unless --json is given."""

    def decorate(print_text: Callable[[T], None]) -> Callable[..., None]:
        @functools.wraps(print_text)
        async def command(store: Store, as_json: bool, **params: Any) -> None:
            (print_json if as_json else print_text)(await operation(store, **params))

        return json_option(with_store(command))

    return decorate


def action(
    group: click.Group, usage: str, operation: Callable[..., Awaitable[Any]], help: str, *more: click.Parameter
) -> click.Command:
    """Add the command "name ARGUMENT...", which calls the operation and prints its message, or else JSON."""

    async def command(store: Store, **params: Any) -> None:
        result = await operation(store, **params)
        if isinstance(result, Done):
            return say(result.message)
        print_json(result)

    name, *arguments = usage.split()
    params = [*(click.Argument([each]) for each in arguments), *more]
    return group.command(name, help=help, params=params)(with_store(command))

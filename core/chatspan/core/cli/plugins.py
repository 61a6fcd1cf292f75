"""`chatspan plugins`. The commands that load a whole gateway's code import it themselves, so the rest start quickly."""

import asyncio

import click

from chatspan.core.config.file import ConfigFile
from chatspan.core.install import catalog
from chatspan.sdk import SettingsError

from .options import config_option
from .output import json_option, print_fields, print_json, print_table, say

RELOAD = "A running gateway takes this up on SIGHUP or /restart."


@click.group()
def plugins() -> None:
    """List, install and switch plugins."""


@plugins.command("list")
@config_option
@json_option
def list_(source: ConfigFile, as_json: bool) -> None:
    """List the configured and the installed plugins, without loading any."""
    entries = catalog.list_plugins(source)
    if as_json:
        return print_json(entries)
    rows = [(each.name, each.state, each.origin, each.version) for each in entries]
    print_table(("name", "state", "from", "version"), rows)


@plugins.command()
@config_option
@json_option
@click.argument("name")
def inspect(source: ConfigFile, as_json: bool, name: str) -> None:
    """Load a plugin, and show its hooks, priorities, effective budgets and permissions."""
    facts = catalog.describe(catalog.load_alone(source, name), name)
    if as_json:
        return print_json(facts)
    handlers = facts.pop("hooks")
    permissions = facts.pop("permissions")
    lists = {key: ", ".join(names) or None for key, names in facts.items() if key != "name"}
    print_fields({"name": name} | {key: str(value).lower() for key, value in permissions.items()} | lists)
    if handlers:
        say("")
        print_table(list(handlers[0]), [list(handler.values()) for handler in handlers])


@plugins.command()
@config_option
@click.argument("origin", metavar="SOURCE")
def install(source: ConfigFile, origin: str) -> None:
    """Install from a path, a wheel, a git URL or a package name, if the policy and `before_install` allow it."""
    _install(source, origin, None)


@plugins.command()
@config_option
@click.argument("name")
@click.argument("origin", metavar="[SOURCE]", required=False)
def update(source: ConfigFile, name: str, origin: str | None) -> None:
    """Replace a plugin's code, by default from where it was installed. Its settings stay."""
    _install(source, origin, name)


@plugins.command()
@config_option
@click.argument("name")
def remove(source: ConfigFile, name: str) -> None:
    """Take a plugin out of the settings, and delete its code if `install` put it there."""
    from chatspan.core.cli.offline import Offline
    from chatspan.core.install.plugins import remove

    deleted = asyncio.run(remove(source, name, Offline))
    say(f"Removed {name}{'' if deleted else ' from the settings; its code was left in place'}. {RELOAD}")


@plugins.command()
@config_option
@click.argument("name")
def enable(source: ConfigFile, name: str) -> None:
    """Switch a plugin on, if it loads beside the others."""
    from .trial import obstacle

    if name in (each.name for each in catalog.list_plugins(source)) and (problem := obstacle(source, name)):
        raise SettingsError(problem)
    catalog.set_enabled(source, name, True)
    say(f"Enabled {name}. {RELOAD}")


@plugins.command()
@config_option
@click.argument("name")
def disable(source: ConfigFile, name: str) -> None:
    """Switch a plugin off. The gateway then removes its session extensions and waiting injections."""
    catalog.set_enabled(source, name, False)
    say(f"Disabled {name}. {RELOAD}")


def _install(source: ConfigFile, origin: str | None, updating: str | None) -> None:
    from chatspan.core.cli.offline import Offline
    from chatspan.core.install.plugins import install

    from .trial import try_out

    for trial in asyncio.run(install(source, origin, say, Offline, try_out, updating)):
        done = f"{'Updated' if updating else 'Installed'} {trial.name}"
        if trial.lacks:
            say(f"{done}, but it is disabled. {trial.lacks}\nThen run: chatspan plugins enable {trial.name}")
        elif updating and not source.read().plugins[trial.name].path:
            say(f"{done}. A package's new code runs once the gateway is stopped and started.")
        else:
            say(f"{done}. {RELOAD}")

"""`chatspan skills`."""

import asyncio

import click

from chatspan.core.config.file import ConfigFile
from chatspan.sdk.skills import load_skills

from .options import config_option
from .output import json_option, print_json, print_table, say
from .plugins import RELOAD


@click.group()
def skills() -> None:
    """List, install and remove skills."""


@skills.command("list")
@config_option
@json_option
def list_(source: ConfigFile, as_json: bool) -> None:
    """List the skills as the agent is told of them."""
    found = load_skills(source.base_dir / source.read().skills.expanduser()).values()
    if as_json:
        return print_json([vars(each) | {"folder": str(each.folder)} for each in found])
    print_table(("name", "description"), [(each.name, each.description) for each in found], "No skills.")


@skills.command()
@config_option
@click.argument("origin", metavar="SOURCE")
def install(source: ConfigFile, origin: str) -> None:
    """Install or update from a folder, an archive or a git URL, if the policy and `before_install` allow it."""
    from chatspan.core.cli.offline import Offline
    from chatspan.core.install.skills import install

    name, mode = asyncio.run(install(source, origin, say, Offline))
    say(f"{'Updated' if mode == 'update' else 'Installed'} {name}. {RELOAD}")


@skills.command()
@config_option
@click.argument("name")
def remove(source: ConfigFile, name: str) -> None:
    """Delete a skill's folder."""
    from chatspan.core.install.skills import remove

    remove(source, name)
    say(f"Removed {name}. {RELOAD}")

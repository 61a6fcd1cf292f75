"""Options that several subcommands share."""

from pathlib import Path

import click

from ..config_file import ConfigFile

config_option = click.option(
    "--config",
    "-c",
    "source",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="CHATSPAN_CONFIG",
    callback=lambda ctx, param, value: ConfigFile.find(value),
    help="The settings file. By default chatspan.toml, or else the environment.",
)

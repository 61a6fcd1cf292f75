"""`chatspan backup` and `chatspan store copy`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatspan.core.admin import backup as backups
from chatspan.core.config.file import ConfigFile
from chatspan.core.store import Store, store_at
from chatspan.core.store.sqlite import SqliteStore

from .options import config_option
from .output import say, with_progress

if TYPE_CHECKING:
    from chatspan.core.store.postgres import PostgresStore


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@config_option
def backup(source: ConfigFile, file: Path) -> None:
    """Write the store to FILE, also while the gateway runs.

    The backup is a SQLite store. To restore it, name it as `store`, or `chatspan store copy` it to PostgreSQL.
    """
    location = source.store()
    live = store_at(location, source.base_dir, serving=False)
    if not (live.shared or (live.path and live.path.is_file())):
        raise click.ClickException(f"There is no store at {live.path or location} yet. For another bot, pass --config.")

    async def run() -> None:
        if live.path:
            await backups.back_up(live.path, file)
        else:
            async with live:
                await backups.back_up(_as_postgres(live), file)

    with_progress("Backing up", run())
    say(f"Backed up to {file} ({file.stat().st_size / 1e6:.1f} MB).")


@click.group()
def store() -> None:
    """Move the store."""


@store.command()
@config_option
@click.argument("locations", nargs=-1, required=True, metavar="[FILE] URL")
def copy(source: ConfigFile, locations: tuple[str, ...]) -> None:
    """Copy a SQLite store, by default that of the settings, into the empty PostgreSQL database at URL.

    Stop the gateway first. FILE is left as it is. A password may be given in PGPASSWORD.
    """
    *files, url = locations
    location = files[0] if files else source.store()
    folder = Path.cwd() if files else source.base_dir
    old = store_at(location, folder, serving=False)
    new = store_at(url, folder, serving=False)
    if len(files) > 1 or not isinstance(old, SqliteStore) or not new.shared:
        raise click.UsageError("It copies a SQLite file to a postgresql:// URL: chatspan store copy FILE URL")
    if not (old.path and old.path.is_file()):
        raise click.ClickException(f"There is no store at {old.path or location}.")

    async def run() -> int:
        assert old.path
        async with backups.in_present_format(old.path) as opened, new:
            return await backups.copy(opened, _as_postgres(new))

    rows = with_progress("Copying", run())
    say(f"Copied {rows:,} rows. Set `store` to that URL, and do not run the old store again.")


def _as_postgres(shared: Store) -> "PostgresStore":
    from chatspan.core.store.postgres import PostgresStore  # its driver is an extra

    assert isinstance(shared, PostgresStore)
    return shared

"""`chatspan new`: a project that installs, type-checks and passes its tests as written."""

import re
import shlex
from importlib.metadata import entry_points
from pathlib import Path

import click

_TEMPLATES = Path(__file__).with_name("templates")
_GROUPS = {"adapter": "chatspan.channels", "plugin": "chatspan.plugins"}


@click.command()
@click.argument("kind", type=click.Choice(["adapter", "plugin", "bot"]))
@click.argument("name")
def new(kind: str, name: str) -> None:
    """Start an adapter, a plugin or a bot in the new folder NAME."""
    import jinja2

    folder = Path(name)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", folder.name):
        raise click.BadParameter('use a letter, then letters, digits, - and _, as in "my-chat".', param_hint="NAME")
    key = folder.name.lower().replace("-", "_")
    if kind in _GROUPS and entry_points(group=_GROUPS[kind], name=key):
        raise click.ClickException(f'The {kind} "{key}" is already installed. Choose another name.')
    # The prefix keeps any name clear of Python's keywords and of other packages.
    names = {"kind": kind, "key": key, "package": f"chatspan_{key}", "Name": key.title().replace("_", "")}
    renderer = jinja2.Environment(keep_trailing_newline=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    try:
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise click.ClickException(f"{folder} exists and is not an empty folder. Choose another name.")
        for source in _TEMPLATES / "common", _TEMPLATES / kind:
            for template in source.rglob("*.jinja"):
                path = template.relative_to(source).as_posix().removesuffix(".jinja")
                target = folder / path.replace("PACKAGE", names["package"]).replace("DOT", ".")
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_text(renderer.from_string(template.read_text("utf-8")).render(names), "utf-8")
    except OSError as error:
        raise click.ClickException(f"Cannot write {error.filename}: {error.strerror}.") from None
    click.echo(f"Wrote {folder}. Next, where chatspan is installed:\n")
    click.echo(f"  cd {shlex.quote(str(folder))}\n  pip install -e '.[dev]'\n  pytest && mypy")

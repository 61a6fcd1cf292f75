"""The `[plugins.*]` tables of the settings file. Reading and editing them runs no plugin and needs no variable."""

import difflib
import os
import re
import shutil
import tempfile
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from chatspan.core.config.file import ConfigFile
from chatspan.sdk import SettingsError, nearest
from chatspan.sdk._text_files import read_text


def plugin_tables(source: ConfigFile) -> dict[str, dict[str, Any]]:
    settings = _parsed(read_text(source.path)) if source.path else {}
    tables = None if settings is None else settings.get("plugins", {})
    if not (isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
        source.read()  # which says what is wrong
        return {}
    return tables


def table_of(source: ConfigFile, name: str) -> dict[str, Any]:
    tables = plugin_tables(source)
    if name not in tables:
        raise SettingsError(f'The settings have no plugin "{name}". {nearest(name, tables)}')
    return tables[name]


def require_file(source: ConfigFile) -> None:
    if source.path is None:
        raise SettingsError("Plugins are named in chatspan.toml, and there is none here. Run `chatspan init`.")


def set_keys(source: ConfigFile, name: str, keys: Mapping[str, Any]) -> None:
    """`None` removes a key. A new table goes to the end of the file, and a new key under its table's header."""

    def change(plugins: Any) -> None:
        table = plugins.setdefault(name, {})
        for key, value in keys.items():
            if value is not None:
                table[key] = value
            elif key in table:
                del table[key]

    def by_hand(before: str, after: str) -> str:
        # tomlkit would put it under the comment that introduces the next table.
        lines = tomlkit.dumps({key: value for key, value in keys.items() if value is not None})
        if header := re.search(rf"^[ \t]*\[plugins\.{re.escape(name)}\].*\n", before, re.MULTILINE):
            return before[: header.end()] + lines + before[header.end() :]
        return f"{before.rstrip()}\n\n[plugins.{tomlkit.key(name).as_string()}]\n{lines}".lstrip("\n")

    _edit(source, change, by_hand)


def drop_table(source: ConfigFile, name: str) -> None:
    def with_comments(before: str, after: str) -> str:
        # To tomlkit, the comment that introduces the next table is part of this one.
        steps = difflib.ndiff(before.splitlines(keepends=True), after.splitlines(keepends=True))
        return "".join(step[2:] for step in steps if step[0] == " " or re.match(r"- \s*#|\+", step))

    _edit(source, lambda plugins: plugins.pop(name), with_comments)


def _edit(source: ConfigFile, change: Callable[[Any], object], tidier: Callable[[str, str], str]) -> None:
    """`tidier` proposes a better text than tomlkit's. Neither is written unless it means just what was asked."""
    require_file(source)
    assert source.path
    file = source.path.resolve()
    before = read_text(source.path)
    document = tomlkit.parse(before)
    wanted = tomllib.loads(before)
    change(document.setdefault("plugins", tomlkit.table(is_super_table=True)))
    change(wanted.setdefault("plugins", {}))
    for after in (tidier(before, document.as_string()), document.as_string()):
        if (meaning := _parsed(after)) is not None and {"plugins": {}} | meaning == wanted:
            break
    else:
        raise SettingsError(f"{file.name} was not changed. Write each plugin as a table, under [plugins.NAME].")
    _rewrite(file, after)


def _rewrite(file: Path, text: str) -> None:
    """Whole or not at all, with the file's own mode, owner, line ends and byte order mark."""
    raw = file.read_bytes()
    encoding = "utf-8-sig" if raw.startswith(b"\xef\xbb\xbf") else "utf-8"
    try:
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as beside:
            draft = shutil.copy(file, beside)  # for its mode
            with open(draft, "w", encoding=encoding, newline="\r\n" if b"\r\n" in raw else "\n") as out:
                out.write(text)
                out.flush()
                os.fsync(out.fileno())
            if os.name == "posix" and os.geteuid() == 0:  # under sudo, it stays the gateway's user's
                os.chown(draft, file.stat().st_uid, file.stat().st_gid)
            os.replace(draft, file)
    except OSError as error:
        raise SettingsError(f"{file} cannot be written: {error.strerror}.") from None


def _parsed(text: str) -> dict[str, Any] | None:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        return None

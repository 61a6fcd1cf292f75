"""Finding the operator's code: in a file, a module or an installed entry point."""

import importlib
import os
import sys
import traceback
import types
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from chatspan.sdk import SettingsError, nearest

_PREFIX = "chatspan_file_"


@contextmanager
def _loading(key: str, source: object) -> Iterator[None]:
    """Around an import: any failure becomes a `SettingsError` that names the setting, the file and the line."""
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"{key}: {error}") from None
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(source)]
        line = f", line {frames[-1].lineno}" if frames else ""
        problem = f"{key}: {source}{line} cannot be loaded: {type(error).__name__}: {error}"
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and isinstance(source, Path) and source.with_name(f"{missing}.py").exists():
            problem += f". For the file beside it, write: from . import {missing}"
        raise SettingsError(problem) from None


@contextmanager
def building(key: str) -> Iterator[None]:
    """Around the building of a plugin, a provider or a tool source: any failure becomes a `SettingsError`."""
    try:
        yield
    except SettingsError:
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = f"{frame.filename}, line {frame.lineno}"
        raise SettingsError(f"{key}: it cannot be built: {type(error).__name__}: {error} ({location})") from None


def beside(base_dir: Path, given: Path | str) -> Path:
    """A path from the settings: relative to their file, or from `~`."""
    return base_dir / os.path.expanduser(given)


def import_file(given: Path | str, base_dir: Path, key: str) -> types.ModuleType:
    """Run the file afresh, as a module of its own. A folder is a package. `key` is the setting that names it."""
    path = beside(base_dir, given)
    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file():
        raise SettingsError(f"{key}: there is no file {file}. A path is relative to the settings file.")
    module = types.ModuleType(f"{_PREFIX}{path.stem.replace('.', '_')}_{uuid.uuid4().hex[:8]}")
    module.__file__ = str(file)
    module.__path__ = [str(file.parent)]  # This makes `from . import neighbour` work.
    module.__package__ = module.__name__
    sys.modules[module.__name__] = module  # Annotations are resolved through it.
    with _loading(key, file):
        # Compiled here, since cached bytecode can miss an edit made within the same second.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def imported_files() -> set[str]:
    """The names of the modules that `import_file` has made."""
    return {name for name in list(sys.modules) if name.startswith(_PREFIX) and "." not in name}


def file_of(instance: object) -> str:
    """The name of the outermost module that its class comes from."""
    return type(instance).__module__.partition(".")[0]


def modules_of(files: set[str]) -> dict[str, types.ModuleType]:
    """Those modules, and the neighbours that they imported."""
    return {name: module for name, module in list(sys.modules.items()) if name.partition(".")[0] in files}


def forget_files(files: set[str]) -> None:
    """Unload those modules and their neighbours, so that reloads do not pile them up."""
    for name in modules_of(files):
        del sys.modules[name]


def import_object(reference: str, base_dir: Path, key: str) -> Any:
    """What "file.py:name" or "module:name" refers to."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise SettingsError(f'{key}: write it as "file.py:name" or "module:name".')
    if source.endswith(".py"):
        module = import_file(source, base_dir, key)
    else:
        with _loading(key, source):
            module = importlib.import_module(source)
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise SettingsError(f'{key}: {source} has no "{name}". {nearest(name, public)}')
    return getattr(module, name)


def import_entry_point(group: str, name: str, key: str) -> Any:
    from importlib.metadata import entry_points

    installed = entry_points(group=group)
    if name not in installed.names:
        raise SettingsError(
            f'{key}: no installed package has a {group} entry point "{name}". {nearest(name, installed.names)} '
            "Install its package, or give its file as `path`."
        )
    with _loading(key, installed[name].value):
        return installed[name].load()

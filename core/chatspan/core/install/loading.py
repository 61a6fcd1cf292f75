"""How the installer has plugins loaded. That takes the layers above it, so the command line supplies these."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from chatspan.core.base.redaction import Secrets
from chatspan.core.config import Config
from chatspan.core.config.file import ConfigFile
from chatspan.core.plugins.scope import Scopes
from chatspan.core.store import Store

from .records import PluginRecords


class LoadedPlugins(Protocol):
    """Plugins whose hooks can be run over an open store, with no gateway."""

    scopes: Scopes
    plugin_records: PluginRecords

    async def close(self) -> None: ...


class Trial(msgspec.Struct):
    """The result of loading a new plugin beside the others."""

    name: str
    lacks: str | None = None
    """What must be put right before it can be enabled."""


LoadPlugins = Callable[[Config, Path, Store, Secrets], LoadedPlugins]
"""Given the settings and their folder. Raises `SettingsError` for whatever would stop a gateway's start."""

TryOut = Callable[[ConfigFile, str | Path, Sequence[Path]], Awaitable[Trial]]
"""Loads a plugin, by its name or its path, with these unpacked wheels before what is installed."""

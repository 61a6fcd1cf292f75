"""This node's plugins. Installing one runs foreign code, so that is left to the command line."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from chatspan.core.base.current import Current
from chatspan.core.config.file import ConfigFile
from chatspan.core.install import catalog
from chatspan.core.plugins.registry import Registry
from chatspan.sdk import SettingsError

from . import Done


class PluginControl:
    """Lists and switches the plugins of a running gateway. Without a settings file, `source`, none can be switched."""

    def __init__(
        self, plugins: Current[Registry], source: ConfigFile | None, reload: Callable[[], Awaitable[None]]
    ) -> None:
        self._plugins = plugins
        self._source = source
        self._reload = reload

    async def listing(self) -> list[dict[str, Any]]:
        """With what `chatspan plugins inspect` shows, and the calls so far, for each that is loaded."""
        registry = self._plugins.value
        if self._source:
            entries = catalog.list_plugins(self._source, registry)
        else:
            entries = [catalog.PluginEntry(name, "enabled", "code", None) for name in registry.plugins]
        listed = []
        for entry in entries:
            is_loaded = entry.name in registry.plugins
            facts = msgspec.structs.asdict(entry) | {"loaded": is_loaded, "can_switch": bool(self._source)}
            if is_loaded:
                facts |= catalog.describe(registry, entry.name, live=True)
            listed.append(facts)
        return listed

    async def switch(self, enabled: bool, name: str) -> Done:
        if self._source is None:
            raise ValueError("This gateway has no settings file to keep that in.")
        catalog.set_enabled(self._source, name, enabled, self._plugins.value)
        try:
            await self._reload()
        except SettingsError as error:
            if enabled and name not in self._plugins.value.plugins:  # left on, it could stop the next start
                catalog.set_enabled(self._source, name, False, self._plugins.value)
                raise ValueError(f"{name} stays disabled. {error}") from None
            raise ValueError(f"The settings file was changed, but it is not in force yet. {error}") from None
        return Done(f"{'Enabled' if enabled else 'Disabled'} {name}.")

    async def reload(self) -> Done:
        await self._reload()
        return Done("Reloaded the settings and the plugins.")

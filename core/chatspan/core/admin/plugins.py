"""This node's plugins. Installing one runs foreign code, so that is left to the command line."""

from typing import TYPE_CHECKING, Any

import msgspec

from chatspan.core.install import catalog
from chatspan.sdk import SettingsError

from . import Done

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime


async def listing(runtime: "Runtime") -> list[dict[str, Any]]:
    """With what `chatspan plugins inspect` shows, and the calls so far, for each that is loaded."""
    source, registry = runtime.source, runtime.setup.registry
    in_code = [catalog.PluginEntry(name, "enabled", "code", None) for name in registry.plugins]
    return [
        msgspec.structs.asdict(entry)
        | {"loaded": entry.name in registry.plugins, "can_switch": bool(source)}
        | (catalog.describe(registry, entry.name, live=True) if entry.name in registry.plugins else {})
        for entry in (catalog.list_plugins(source, registry) if source else in_code)
    ]


async def switch(runtime: "Runtime", enabled: bool, name: str) -> Done:
    if runtime.source is None:
        raise ValueError("This gateway has no settings file to keep that in.")
    catalog.set_enabled(runtime.source, name, enabled, runtime.setup.registry)
    try:
        await runtime.reloader.reload()
    except SettingsError as error:
        if enabled and name not in runtime.setup.registry.plugins:  # left on, it could stop the next start
            catalog.set_enabled(runtime.source, name, False, runtime.setup.registry)
            raise ValueError(f"{name} stays disabled. {error}") from None
        raise ValueError(f"The settings file was changed, but it is not in force yet. {error}") from None
    return Done(f"{'Enabled' if enabled else 'Disabled'} {name}.")


async def reload(runtime: "Runtime") -> Done:
    await runtime.reloader.reload()
    return Done("Reloaded the settings and the plugins.")

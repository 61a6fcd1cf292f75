"""Listing, describing, enabling and disabling plugins, for the command line and the operator's page."""

from importlib.metadata import entry_points
from typing import Any, Literal

from chatspan.core.config.file import ConfigFile
from chatspan.core.config.importing import beside
from chatspan.core.plugins.registry import Registry
from chatspan.sdk import Record, SettingsError, nearest

from .tables import plugin_tables, set_keys

State = Literal["enabled", "disabled", "available", "missing"]
"""`available` is installed but has no table, and `missing` has a table but no code."""


class PluginEntry(Record):
    name: str
    state: State
    origin: str
    version: str | None


def list_plugins(source: ConfigFile, running: Registry | None = None) -> list[PluginEntry]:
    """It imports none of them. A `running` gateway's registry adds those that were passed in code."""
    tables = plugin_tables(source)
    points = entry_points(group="chatspan.plugins")
    loaded = running.plugins if running else {}
    entries = []
    for name in dict.fromkeys([*tables, *loaded, *sorted(points.names)]):
        table = tables.get(name, {})
        origin = ""
        version = None
        state: State = "enabled"
        if table.get("path"):
            origin = str(table["path"])
            if "${" not in origin and not beside(source.base_dir, origin).exists():
                state = "missing"
        elif name in points.names and (package := points[name].dist):
            origin = "bundled" if package.name == "chatspan" else package.name
            version = package.version
        elif name in loaded:
            origin = "code"
        else:
            state = "missing"
        if name not in tables and name not in loaded:
            state = "available"
        elif not table.get("enabled", True):
            state = "disabled"
        entries.append(PluginEntry(name, state, origin, version))
    return entries


def load_alone(source: ConfigFile, name: str) -> Registry:
    """Import a plugin, enabled or not, with its settings."""
    _entry_of(source, name)
    return Registry.of_one(name, source.read(), source.base_dir)


def set_enabled(source: ConfigFile, name: str, enabled: bool, running: Registry | None = None) -> None:
    """Edit the settings file; it takes effect at the next reload. What would stop the start is not enabled."""
    origin = _entry_of(source, name, running).origin
    may_be_in_code = running is not None and origin in ("code", "")  # a disabled one shows no origin
    if enabled and not may_be_in_code:
        load_alone(source, name)
    set_keys(source, name, {"enabled": enabled})


def describe(registry: Registry, name: str, *, live: bool = False) -> dict[str, Any]:
    """What a plugin does, under the budgets and permissions in force. Only a `live` registry has counted calls."""
    loaded = registry.plugins[name]
    declared = loaded.plugin.declared
    allowed = loaded.settings.hooks
    handlers = [
        {
            "hook": "trusted_tool_policy" if handler in registry.policies else handler.name,
            "function": getattr(handler.function, "__name__", ""),
            "priority": handler.priority,
            "budget_ms": round(handler.seconds * 1000),
            "on_error": "block" if handler.refuses_on_failure else "skip",
            "background": handler.background,
            "streaming": handler.streaming,
            **({"calls": handler.calls, "failures": handler.failures} if live else {}),
        }
        for chain in (registry.policies, *registry.handlers.values())
        for handler in chain
        if handler.plugin_id == name
    ]
    injecting = [each.hook.name for each in declared.handlers if each.hook.injects]
    return {
        "name": name,
        "permissions": {
            "allow_conversation_access": loaded.trusted or allowed.allow_conversation_access,
            "allow_prompt_injection": allowed.allow_prompt_injection,
        },
        "hooks": handlers,
        "hooks_turned_off": [] if allowed.allow_prompt_injection else injecting,
        "tools": [each.name for each in declared.tools],
        "commands": [each.name for each in declared.commands],
        "actions": [each.name for each in declared.actions],
        "enrichers": [each.function.__name__ for each in declared.enrichers],
        "services": [each.__name__ for each in declared.services],
        "session_extensions": list(declared.session_extensions),
    }


def _entry_of(source: ConfigFile, name: str, running: Registry | None = None) -> PluginEntry:
    known = {each.name: each for each in list_plugins(source, running)}
    if name not in known:
        raise SettingsError(f'There is no plugin "{name}". {nearest(name, known)}')
    return known[name]

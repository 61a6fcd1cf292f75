"""Finding the tool sources and the providers that installed packages offer through entry points."""

from functools import cache
from typing import Any

from chatspan.sdk import SettingsError, nearest
from chatspan.sdk.models import Provider
from chatspan.sdk.tools import ToolSource

from .importing import import_entry_point

AGENT_TOOLS = "chatspan.tools"
"""A name in an agent's `tools` turns one on. Its settings are the agent's table of that name."""
TOOL_SOURCES = "chatspan.tool_sources"
"""A top-level table of the same name turns one on, for every agent."""
PROVIDERS = "chatspan.providers"
"""`api` in a `[providers.*]` table chooses one."""


def installed_names(group: str) -> set[str]:
    """This reads the metadata of every installed package, so keep it off the path of a usual start."""
    from importlib.metadata import entry_points

    return entry_points(group=group).names


def find_tool_source(group: str, name: str, key: str) -> type[ToolSource]:
    found: type[ToolSource] = _find(group, name, key, ToolSource, "tool")
    return found


def find_provider(api: str, key: str) -> type[Provider]:
    found: type[Provider] = _find(PROVIDERS, api, key, Provider, "provider")
    return found


@cache  # An error is not cached, so a reload finds a package that was installed meanwhile.
def _find(group: str, name: str, key: str, base: type, noun: str) -> Any:
    names = installed_names(group)
    if name not in names:
        raise SettingsError(f'{key}: "{name}" is no built-in or installed {noun}. {nearest(name, names)}')
    found = import_entry_point(group, name, key)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise SettingsError(f'{key}: the {group} entry point "{name}" must name a subclass of {base.__name__}.')
    return found

"""Turning the tables of a settings file into a `Config`.

A tool source may claim a table of its own. Such tables are checked by a subclass of `Config` that has a field for
each, so that their errors, their secrets, the JSON Schema and the reference page work as for any other setting.
"""

import inspect
from collections.abc import Iterable, Mapping
from functools import cache
from types import GenericAlias
from typing import Any, TypeVar

from pydantic import BaseModel, Field, create_model

from chatspan.sdk import SettingsError, validate_settings
from chatspan.sdk.models import ProviderSettings
from chatspan.sdk.tools import ToolSource

from .extensions import AGENT_TOOLS, TOOL_SOURCES, find_provider, find_tool_source, installed_names
from .models import AgentSettings, Config

M = TypeVar("M", bound=BaseModel)
Claims = tuple[tuple[str, type[ToolSource] | None], ...]
"""Tables by name, each with the source that claims it. With `None`, only the name is known."""


def parse_config(tables: Mapping[str, Any]) -> Config:
    """Raises a `SettingsError` with one line for each wrong key. Only the sources that are named are imported."""
    agents = tables.get("agents")
    agent_tables = agents.values() if isinstance(agents, Mapping) else ()
    agent_keys = {key for table in agent_tables if isinstance(table, Mapping) for key in table}
    model = _extended_config(
        _claims(TOOL_SOURCES, tables.keys() - Config.model_fields.keys(), ""),
        _claims(AGENT_TOOLS, agent_keys - AgentSettings.model_fields.keys(), "agents.*."),
    )
    problems = []
    if isinstance(given := tables.get("providers"), Mapping):
        # Each provider's table has the model that its `api` chooses, so it is checked apart from the rest.
        providers = {}
        for name, table in given.items():
            try:
                providers[name] = parse_provider(name, table) if isinstance(table, Mapping) else table
            except SettingsError as error:
                problems.append(str(error))
                providers[name] = ProviderSettings()  # A stand-in, so that the other keys are still checked.
        tables = {**tables, "providers": providers}
    try:
        config = validate_settings(model, tables)
    except SettingsError as error:
        problems.append(str(error))
    if problems:
        raise SettingsError("\n".join(problems))
    return config


def parse_provider(name: str, table: Mapping[str, Any]) -> ProviderSettings:
    key = f"providers.{name}"
    api = table.get("api", ProviderSettings.model_fields["api"].default)
    model = find_provider(api, f"{key}.api").settings_model() if isinstance(api, str) else ProviderSettings
    return validate_settings(model, table, key)


def config_model(tool_sources: Iterable[str], agent_tools: Iterable[str]) -> type[Config]:
    """`Config` with the tables of these installed sources and tools."""
    return _extended_config(
        _claims(TOOL_SOURCES, set(tool_sources), ""), _claims(AGENT_TOOLS, set(agent_tools), "agents.*.")
    )


def _claims(group: str, keys: set[str], prefix: str) -> Claims:
    """The sources in an entry point group that claim these keys, which `Config` itself does not know."""
    if not keys:
        return ()
    installed = installed_names(group)
    claims: dict[str, type[ToolSource] | None] = {}
    if keys - installed:
        # A key is wrong, so the settings will be refused. These names are there to be suggested in its place.
        claims = dict.fromkeys(sorted(installed))
    for name in sorted(keys & installed):
        claims[name] = find_tool_source(group, name, prefix + name)
    return tuple(claims.items())


@cache  # Building a model takes many milliseconds.
def _extended_config(top_level: Claims, in_agents: Claims) -> type[Config]:
    fields = _fields(Config, top_level)
    if agent_fields := _fields(AgentSettings, in_agents):
        agent_model = _subclass(AgentSettings, agent_fields)
        description = Config.model_fields["agents"].description
        fields["agents"] = (GenericAlias(dict, (str, agent_model)), Field(default={}, description=description))
    return _subclass(Config, fields) if fields else Config


def _fields(model: type[BaseModel], claims: Claims) -> dict[str, Any]:
    """A field for each claimed table. It is `None` where the settings have no such table."""
    fields: dict[str, Any] = {}
    for name, source in claims:
        if name in model.model_fields:
            continue
        if source is None:
            fields[name] = (Any, None)
        elif settings_type := source.settings_type():
            summary = (inspect.getdoc(source) or "").partition("\n")[0]
            fields[name] = (settings_type | None, Field(default=None, description=summary))
    return fields


def _subclass(model: type[M], fields: dict[str, Any]) -> type[M]:
    return create_model(model.__name__, __base__=model, __doc__=model.__doc__, **fields)

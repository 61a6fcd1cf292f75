"""Building the tool sources that the settings and the plugins ask for."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from chatspan.core.agent.tools.toolbox import LoadedSource
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import AgentSettings, Config
from chatspan.core.config.extensions import AGENT_TOOLS, TOOL_SOURCES, find_tool_source
from chatspan.core.config.importing import building
from chatspan.core.plugins.registry import LoadedPlugin
from chatspan.sdk import Settings, SettingsError, validate_settings
from chatspan.sdk.tools import AgentInfo, FunctionTool, SourceContext, Tool, ToolSource


def load_tool_sources(
    config: Config, base_dir: Path, plugins: Iterable[LoadedPlugin], secrets: Secrets
) -> list[LoadedSource]:
    """Each agent's own tools, then the sources that serve every agent, then the plugins' tools."""
    settings_by_agent = {"default": AgentSettings()} | config.agents
    agents = {agent_id: _agent_info(agent_id, settings) for agent_id, settings in settings_by_agent.items()}
    skills_dir = base_dir / config.skills.expanduser()
    context = partial(
        SourceContext,
        base_dir=base_dir,
        workspace_dir=base_dir / config.workspace.expanduser(),
        skills_dir=skills_dir,
        private_paths=(base_dir, base_dir / Path(config.store).expanduser()),
        scrub=secrets.scrub,
    )
    sources = []
    for agent_id, settings in settings_by_agent.items():
        for name in dict.fromkeys(settings.tools):
            source_class = find_tool_source(AGENT_TOOLS, name, f"agents.{agent_id}.tools")
            key = f"agents.{agent_id}.{name}"
            table = _table(source_class, settings, name, key)
            own = context(name=name, key=key, settings=table, agents={agent_id: agents[agent_id]})
            sources.append(_build(source_class, own))
    for name in _shared_sources(config, skills_dir):
        source_class = find_tool_source(TOOL_SOURCES, name, name)
        shared = context(name=name, key=name, settings=_table(source_class, config, name, name), agents=agents)
        sources.append(_build(source_class, shared))
    for loaded in plugins:
        plugin = loaded.plugin
        given = context(name=plugin.id, key=f"plugins.{plugin.id}", settings=loaded.config, agents=agents)
        if plugin.declared.tools:
            sources.append(LoadedSource(_PluginFunctions(given, loaded), given, plugin.id))
        for source_class in plugin.declared.tool_sources:
            sources.append(_build(source_class, given, plugin.id))
    return sources


def _build(source_class: type[ToolSource], context: SourceContext, plugin_id: str | None = None) -> LoadedSource:
    with building(context.key):
        return LoadedSource(source_class(context), context, plugin_id)


def _shared_sources(config: Config, skills_dir: Path) -> Iterator[str]:
    # Skills need no table: a folder that holds one turns them on.
    if any(agent.skills for agent in config.agents.values()) or any(skills_dir.glob("*/SKILL.md")):
        yield "skills"
    for name, table in config:
        if name not in Config.model_fields and table is not None:
            yield name


def _table(source_class: type[ToolSource], holder: Settings, name: str, key: str) -> Any:
    """The table that the source has claimed, or its defaults."""
    settings_type = source_class.settings_type()
    if settings_type is None:
        return None
    table = getattr(holder, name, None)
    if table is None and isinstance(settings_type, type) and issubclass(settings_type, Settings):
        return validate_settings(settings_type, {}, key)
    return table


def _agent_info(agent_id: str, settings: AgentSettings) -> AgentInfo:
    return AgentInfo(
        id=agent_id,
        tools=settings.tools,
        skills=settings.skills,
        share_workspace=settings.share_workspace,
        max_tool_result_chars=settings.max_tool_result_chars,
    )


class _PluginFunctions(ToolSource):
    """The functions that a plugin has declared with `@plugin.tool`."""

    def __init__(self, context: SourceContext, loaded: LoadedPlugin) -> None:
        super().__init__(context)
        try:
            self._tools: list[Tool] = [
                FunctionTool(
                    declared.function,
                    name=declared.name,
                    description=declared.description,
                    owner_only=declared.owner_only,
                    roles=declared.roles,
                    agents=declared.agents,
                    timeout_seconds=declared.timeout_ms / 1000 if declared.timeout_ms else None,
                )
                for declared in loaded.plugin.declared.tools
            ]
        except SettingsError as error:
            raise SettingsError(f'plugin "{loaded.plugin.id}": {error}') from None

    def tools(self, agent_id: str) -> list[Tool]:
        return self._tools

"""All that is built from the settings. It never changes: a reload builds another, and running work keeps its own."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from chatspan.core.agent.tools.toolbox import Toolbox
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import AgentSettings, Config
from chatspan.core.config.importing import import_object, imported_files
from chatspan.core.inbound.builtin_commands import command_tables
from chatspan.core.plugins.enrichers import Enrichers
from chatspan.core.plugins.registry import LoadedPlugin, Registry
from chatspan.sdk import Agent, Channel, InboundEvent, MenuEntry, Plugin, SettingsError, Turn, nearest

from .adapters import load_channels, takes
from .providers import load_provider
from .tool_sources import load_tool_sources

MAX_MENU = 100


@dataclass(frozen=True)
class InCode:
    """What was passed to `Gateway` rather than named in the settings."""

    agent: Agent | None = None
    channels: Sequence[Channel] = ()
    plugins: Sequence[Plugin[Any]] = ()


@dataclass(frozen=True)
class LoadedAgent:
    settings: AgentSettings
    function: Agent | None
    """Unset for the built-in agent."""
    toolbox: Toolbox


async def echo(turn: Turn) -> str:
    """The agent of a gateway that has none."""
    return turn.prompt


class Setup:
    """Building one does no I/O but reading code, and raises `SettingsError` for whatever is wrong."""

    def __init__(self, config: Config, base_dir: Path, in_code: InCode, secrets: Secrets) -> None:
        self.config, self.base_dir, self._secrets = config, base_dir, secrets
        self.in_code, imported_before = in_code, imported_files()
        self.workspace_dir = base_dir / config.workspace.expanduser()
        self.media_dirs = [base_dir / folder.expanduser() for folder in config.security.media_dirs]
        secrets.learn(config)
        self.channels = load_channels(config, base_dir, in_code.channels)
        self.registry = Registry(config, base_dir, in_code.plugins)
        secrets.learn([channel.settings for channel in self.channels.values()])
        secrets.learn([loaded.config for loaded in self.registry.plugins.values()])
        self._check_accounts_named()

        self.enrichers = Enrichers(self.registry, self.channels.values())
        self.commands, self.actions = command_tables(self.registry)
        self.links = {member: name for name, members in config.sessions.links.items() for member in members}
        self.providers = {name: load_provider(name, settings) for name, settings in config.providers.items()}
        self.tool_sources = load_tool_sources(config, base_dir, self.registry.plugins.values(), secrets)
        self.agents: dict[str, LoadedAgent] = {}
        for name, settings in ({"default": AgentSettings()} | config.agents).items():
            function = _function(name, settings, base_dir, in_code.agent)
            toolbox = Toolbox(name, self.tool_sources)
            settings = settings.model_copy(update={"system_prompt": toolbox.system_prompt(settings.system_prompt)})
            self.agents[name] = LoadedAgent(settings, function, toolbox)
        self.files = imported_files() - imported_before
        """The modules made from the operator's files."""

    def with_plugin(self, loaded: LoadedPlugin) -> "Setup":
        """A copy in which one more plugin has its settings and its state, but no hooks."""
        wider = copy.copy(self)
        wider.registry = copy.copy(self.registry)
        wider.registry.plugins = self.registry.plugins | {loaded.plugin.id: loaded}
        return wider

    async def open(self) -> None:
        for source in self.tool_sources:
            await source.open()

    async def close(self) -> None:
        for provider in self.providers.values():
            await provider.close()
        for source in reversed(self.tool_sources):
            await source.close()

    def agent_for(self, account_id: str, event: InboundEvent) -> str:
        for route in self.config.routes:
            if (
                route.account in (None, account_id)
                and route.chat in (None, event.chat.id, *event.chat.parent_ids)
                and route.thread in (None, event.thread_id)
                and route.sender in (None, event.sender.id)
            ):
                return route.agent
        return "default"

    def may_inject(self, plugin_id: str) -> bool:
        """The empty id is the gateway's own, and an agent's."""
        loaded = self.registry.plugins.get(plugin_id)
        return loaded.settings.hooks.allow_prompt_injection if loaded else not plugin_id

    def menu(self) -> list[MenuEntry]:
        return [MenuEntry(each.name, each.description) for each in self.commands.values() if each.listed][:MAX_MENU]

    @cached_property
    def public_config(self) -> Mapping[str, Any]:
        """For `ctx.config`."""
        plugins = {name: {**dict(each), "config": {}} for name, each in self.config.plugins.items()}
        channels = {name: channel.settings for name, channel in self.channels.items()}
        masked: Mapping[str, Any] = self._secrets.masked(dict(self.config, plugins=plugins, channels=channels))
        return masked

    def _check_accounts_named(self) -> None:
        config = self.config
        people = {f"sessions.links.{name}": members for name, members in config.sessions.links.items()}
        named = [(f"routes.{index}.account", route.account) for index, route in enumerate(config.routes)]
        for table, entries in (("cron.jobs", config.cron.jobs), ("heartbeat", config.heartbeat)):
            named += [(f"{table}.{id}.to.account", each.to.account) for id, each in entries.items() if each.to]
        for key, members in (people | {"security.approvers": config.security.approvers}).items():
            for member in members:
                if ":" not in member:
                    raise SettingsError(f'{key}: write "{member}" with its account, as "account:{member}".')
                named.append((key, member.partition(":")[0]))
        for key, account_id in named:
            if account_id and account_id not in self.channels:
                raise SettingsError(f'{key}: there is no account "{account_id}". {nearest(account_id, self.channels)}')


def _function(name: str, settings: AgentSettings, base_dir: Path, in_code: Agent | None) -> Agent | None:
    if in_code and name == "default":
        function = in_code
    elif settings.entry:
        function = import_object(settings.entry, base_dir, f"agents.{name}.entry")
    elif settings.model:
        return None
    elif settings.model_fields_set & {"provider", "system_prompt", "tools"} or name != "default":
        raise SettingsError(f"agents.{name}: needs a `model`, or an `entry` that names your own agent.")
    else:
        return echo
    is_plain = inspect.isfunction(function) and function.__name__ != "<lambda>"
    if (
        not callable(function)
        or (is_plain and not (inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)))
        or not takes(function, "turn")
    ):
        raise SettingsError(f"agents.{name}: an agent is written `async def agent(turn)`.")
    return function

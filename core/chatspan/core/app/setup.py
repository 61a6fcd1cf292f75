"""All that is built from the settings. It never changes: a reload builds another, and running work keeps its own."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chatspan.core.admin.chat_commands import RESERVED_COMMANDS
from chatspan.core.agent.agents import Agents, LoadedAgent
from chatspan.core.agent.tools.toolbox import Toolbox
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import AgentSettings, Config
from chatspan.core.config.file import ConfigFile
from chatspan.core.config.importing import import_object, imported_files
from chatspan.core.plugins.registry import Registry
from chatspan.sdk import Agent, Channel, Plugin, SettingsError, Turn, nearest
from chatspan.sdk._channel_checks import takes

from .adapters import load_channels
from .providers import load_provider
from .tool_sources import load_tool_sources


@dataclass(frozen=True)
class InCode:
    """What was passed to `Gateway` rather than named in the settings."""

    agent: Agent | None = None
    channels: Sequence[Channel] = ()
    plugins: Sequence[Plugin[Any]] = ()


async def echo(turn: Turn) -> str:
    """The agent of a gateway that has none."""
    return turn.prompt


class Setup:
    """Building one does no I/O but reading code, and raises `SettingsError` for whatever is wrong."""

    def __init__(
        self, config: Config, base_dir: Path, in_code: InCode, secrets: Secrets, source: ConfigFile | None = None
    ) -> None:
        imported_before = imported_files()
        self.config = config
        self.base_dir = base_dir
        self.source = source if source and source.path else None
        """The settings file, if there is one."""
        secrets.learn(config)
        self.channels = load_channels(config, base_dir, in_code.channels)
        secrets.learn([channel.settings for channel in self.channels.values()])
        self.registry = Registry(
            config,
            base_dir,
            in_code.plugins,
            channels=self.channels,
            secrets=secrets,
            reserved_commands=RESERVED_COMMANDS,
        )
        _check_accounts_named(config, self.channels)

        providers = {name: load_provider(name, settings) for name, settings in config.providers.items()}
        self.tool_sources = load_tool_sources(config, base_dir, self.registry.plugins.values(), secrets)
        agents = {}
        for name, settings in ({"default": AgentSettings()} | config.agents).items():
            function = _function(name, settings, base_dir, in_code.agent)
            toolbox = Toolbox(name, self.tool_sources)
            settings = settings.model_copy(update={"system_prompt": toolbox.system_prompt(settings.system_prompt)})
            agents[name] = LoadedAgent(settings, function, toolbox)
        self.agents = Agents(agents, providers, config.voice)
        self.files = imported_files() - imported_before
        """The modules made from the operator's files."""

    async def open(self) -> None:
        for source in self.tool_sources:
            await source.open()

    async def close(self) -> None:
        for provider in self.agents.providers.values():
            await provider.close()
        for source in reversed(self.tool_sources):
            await source.close()


def _check_accounts_named(config: Config, channels: Mapping[str, Channel]) -> None:
    """The settings' models cannot check this, since accounts can also be passed in code."""
    named = [(f"routes.{index}.account", route.account) for index, route in enumerate(config.routes)]
    for table, entries in (("cron.jobs", config.cron.jobs), ("heartbeat", config.heartbeat)):
        named += [(f"{table}.{id}.to.account", each.to.account) for id, each in entries.items() if each.to]
    people = {f"sessions.links.{name}": members for name, members in config.sessions.links.items()}
    people["security.approvers"] = config.security.approvers
    for key, members in people.items():
        for member in members:
            if ":" not in member:
                raise SettingsError(f'{key}: write "{member}" with its account, as "account:{member}".')
            named.append((key, member.partition(":")[0]))
    for key, account_id in named:
        if account_id and account_id not in channels:
            raise SettingsError(f'{key}: there is no account "{account_id}". {nearest(account_id, channels)}')


def _function(name: str, settings: AgentSettings, base_dir: Path, in_code: Agent | None) -> Agent | None:
    """The user's own agent, or `None` for the built-in one."""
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

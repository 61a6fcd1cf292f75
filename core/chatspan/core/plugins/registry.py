"""The loaded plugins, with the operator's settings applied. It is built whole, or not at all."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from chatspan.core.base.redaction import Secrets
from chatspan.core.config import Config, PluginSettings
from chatspan.core.config.importing import building, import_entry_point, import_file
from chatspan.sdk import Channel, Hook, Plugin, SettingsError, hooks, validate_settings
from chatspan.sdk._declarations import AnyHandler, HandlerDeclaration

from .enrichers import Enrichers
from .handler import Handler

_DEFAULT_BUDGET_MS = 15_000
_COMMAND_BUDGET_MS = 60_000


@dataclass(frozen=True)
class PluginCommand:
    """A plugin's chat command, or the action behind one of its buttons."""

    name: str
    description: str
    handler: Handler
    owner_only: bool


@dataclass(frozen=True)
class LoadedPlugin:
    """A plugin, with what the operator has set for it."""

    plugin: Plugin[Any]
    settings: PluginSettings
    config: Any
    """Its own settings, as its model if it has declared one."""
    trusted: bool
    """It is bundled, or was passed to the gateway in code."""
    bundled: bool = False

    def handler(self, name: str, function: AnyHandler, timeout_ms: int | None = None) -> Handler:
        """Any function of the plugin under its budget. The operator's budgets beat the author's `timeout_ms`."""
        operator = self.settings.hooks
        budget = operator.timeouts.get(name) or operator.timeout_ms or timeout_ms or _DEFAULT_BUDGET_MS
        return Handler(self.plugin.id, name, function, budget / 1000)

    def hook_handler(self, declared: HandlerDeclaration) -> Handler:
        hook = declared.hook
        if hook.conversation and not (self.trusted or self.settings.hooks.allow_conversation_access):
            raise SettingsError(
                f"plugins.{self.plugin.id}: its {hook.name} handler would read the conversation. To allow that, set "
                f"hooks.allow_conversation_access = true in [plugins.{self.plugin.id}]."
            )
        handler = self.handler(hook.name, declared.function, declared.timeout_ms or hook.budget_ms)
        handler.priority = declared.priority
        handler.streaming = declared.streaming
        handler.refuses_on_failure = declared.on_error == "block" if declared.on_error else hook.guard
        handler.background = declared.background or hook.background
        return handler


class Registry:
    """The plugins in force, with the settings that they were loaded under.

    It never changes. A reload builds another, and work that has begun keeps the one that it began with.
    Building one raises `SettingsError` for whatever is wrong. `secrets` learns those in the plugins' settings,
    and `reserved_commands` are the names that no plugin's command may take.
    """

    def __init__(
        self,
        config: Config,
        base_dir: Path,
        in_code: Sequence[Plugin[Any]] = (),
        *,
        channels: Mapping[str, Channel] = {},
        secrets: Secrets | None = None,
        reserved_commands: Collection[str] = (),
    ) -> None:
        self.config = config
        self.base_dir = base_dir
        self.in_code = in_code
        """The plugins that were passed to the gateway rather than named in the settings."""
        self.workspace_dir = base_dir / config.workspace.expanduser()
        self.media_dirs = [base_dir / folder.expanduser() for folder in config.security.media_dirs]
        self._channels = channels
        self._secrets = secrets or Secrets()

        self.plugins: dict[str, LoadedPlugin] = {}
        for loaded in _load(config, base_dir, in_code):
            if loaded.plugin.id in self.plugins:
                raise SettingsError(f'Two plugins have the id "{loaded.plugin.id}". Rename one.')
            self.plugins[loaded.plugin.id] = loaded
            self._secrets.learn(loaded.config)

        self.handlers = self._hook_chains()
        """Each hook's handlers, in the order in which they run. Only hooks that have a handler are in it."""
        self.policies = [
            loaded.hook_handler(HandlerDeclaration(hooks.before_tool_call, function))
            for loaded in sorted(self.plugins.values(), key=lambda loaded: not loaded.bundled)
            for function in loaded.plugin.declared.policies.values()
        ]
        """The tool policies, those of bundled plugins first."""
        self.shapes_prompts = any(hook.injects for hook in self.handlers)
        watching = [handler for hook, chain in self.handlers.items() if hook.holds_stream for handler in chain]
        self.guards_previews = bool(watching)
        self.stream_holders = [handler for handler in watching if not handler.streaming]
        """The handlers that keep replies from being streamed."""

        self.enrichers = Enrichers(channels.values())
        self.commands: dict[str, PluginCommand] = {}
        self.actions: dict[str, PluginCommand] = {}
        """By "plugin:name"."""
        for loaded in self.plugins.values():
            for enricher in loaded.plugin.declared.enrichers:
                self.enrichers.add(loaded.handler("enrich", enricher.function, enricher.timeout_ms), enricher.ttl_ms)
            self._add_commands(loaded, reserved_commands)

    @classmethod
    def of_one(cls, name: str, config: Config, base_dir: Path, in_code: Sequence[Plugin[Any]] = ()) -> "Registry":
        """One plugin alone, whether or not it is enabled."""
        table = {name: config.plugins.get(name, PluginSettings()).model_copy(update={"enabled": True})}
        own = [plugin for plugin in in_code if plugin.id == name]
        return cls(config.model_copy(update={"plugins": table}), base_dir, own)

    def with_plugin(self, loaded: LoadedPlugin) -> "Registry":
        """A copy in which one more plugin has its settings and its state, but no hooks."""
        wider = copy.copy(self)
        wider.plugins = self.plugins | {loaded.plugin.id: loaded}
        return wider

    def may_inject(self, plugin_id: str) -> bool:
        """Whether the plugin may add to prompts. The empty id is the gateway's own and an agent's, which may."""
        loaded = self.plugins.get(plugin_id)
        return loaded.settings.hooks.allow_prompt_injection if loaded else not plugin_id

    @cached_property
    def public_config(self) -> Mapping[str, Any]:
        """The settings as `ctx.config` shows them: with secrets masked, and without any plugin's own table."""
        plugins = {name: {**dict(each), "config": {}} for name, each in self.config.plugins.items()}
        channels = {name: channel.settings for name, channel in self._channels.items()}
        masked: Mapping[str, Any] = self._secrets.masked(dict(self.config, plugins=plugins, channels=channels))
        return masked

    def _hook_chains(self) -> dict[Hook[Any, Any], list[Handler]]:
        chains: dict[Hook[Any, Any], list[Handler]] = {}
        for loaded in self.plugins.values():
            for declared in loaded.plugin.declared.handlers:
                if loaded.settings.hooks.allow_prompt_injection or not declared.hook.injects:
                    chains.setdefault(declared.hook, []).append(loaded.hook_handler(declared))
        for chain in chains.values():
            chain.sort(key=lambda handler: -handler.priority)  # Equal priorities stay in load order.
        return chains

    def _add_commands(self, loaded: LoadedPlugin, reserved: Collection[str]) -> None:
        plugin = loaded.plugin
        for kind, table, prefix, declarations in (
            ("command", self.commands, "", plugin.declared.commands),
            ("action", self.actions, f"{plugin.id}:", plugin.declared.actions),
        ):
            for declared in declarations:
                name = prefix + declared.name
                if name in table or name in reserved:
                    raise SettingsError(f'plugins.{plugin.id}: the {kind} "{declared.name}" exists already. Rename it.')
                handler = loaded.handler(kind, declared.function, _COMMAND_BUDGET_MS)
                handler.refuses_on_failure = True
                table[name] = PluginCommand(name, declared.description, handler, declared.owner_only)


def _load(config: Config, base_dir: Path, in_code: Sequence[Plugin[Any]]) -> Iterator[LoadedPlugin]:
    for plugin in in_code:
        if not isinstance(plugin, Plugin):
            raise SettingsError(f"plugins: {plugin!r} is not a chatspan.sdk.Plugin.")
        settings = config.plugins.get(plugin.id) or PluginSettings()
        if settings.enabled:
            yield LoadedPlugin(plugin, settings, _own_settings(plugin, settings), trusted=True)
    for name, settings in config.plugins.items():
        if settings.enabled and all(plugin.id != name for plugin in in_code):
            plugin = find_plugin(name, settings, base_dir)
            bundled = settings.path is None and _is_bundled(name)
            yield LoadedPlugin(plugin, settings, _own_settings(plugin, settings), trusted=bundled, bundled=bundled)


def find_plugin(name: str, settings: PluginSettings, base_dir: Path) -> Plugin[Any]:
    """Import the plugin that a table names, from its file or by its entry point."""
    key = f"plugins.{name}"
    if settings.path:
        found = import_file(settings.path, base_dir, f"{key}.path")
    else:
        found = import_entry_point("chatspan.plugins", name, key)
        if callable(found):
            with building(key):
                found = found(settings.config, base_dir)
            if not isinstance(found, Plugin):
                raise SettingsError(f"{key}: its entry point is a function, which must return a Plugin.")
    plugin = found if isinstance(found, Plugin) else getattr(found, "plugin", None)
    if not isinstance(plugin, Plugin):
        raise SettingsError(f'{key}: its module has no plugin. Add: plugin = Plugin("{name}")')
    if plugin.id != name:
        raise SettingsError(f'{key}: the plugin calls itself "{plugin.id}". Name the table [plugins.{plugin.id}].')
    return plugin


def _is_bundled(name: str) -> bool:
    from importlib.metadata import entry_points  # It is slow to import.

    distribution = entry_points(group="chatspan.plugins")[name].dist
    return distribution is not None and distribution.name == "chatspan"


def _own_settings(plugin: Plugin[Any], settings: PluginSettings) -> Any:
    if plugin.config is None:
        return settings.config
    return validate_settings(plugin.config, settings.config, f"plugins.{plugin.id}.config")

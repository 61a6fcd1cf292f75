"""The loaded plugins, with the operator's settings applied. It is built whole, or not at all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chatspan.core.config import Config, PluginSettings
from chatspan.core.config.importing import building, import_entry_point, import_file
from chatspan.sdk import Hook, Plugin, SettingsError, hooks, validate_settings
from chatspan.sdk._declarations import AnyHandler, HandlerDeclaration


@dataclass(slots=True, eq=False)
class Handler:
    """A plugin's function, with the budget and the failure rule that are in force."""

    plugin_id: str
    name: str
    function: AnyHandler
    seconds: float
    priority: int = 0
    refuses_on_failure: bool = False
    background: bool = False
    streaming: bool = False
    calls: int = 0
    failures: int = 0


@dataclass(frozen=True)
class LoadedPlugin:
    plugin: Plugin[Any]
    settings: PluginSettings
    config: Any
    trusted: bool
    """It is bundled, or was passed to the gateway in code."""
    bundled: bool = False

    def handler(self, name: str, function: AnyHandler, timeout_ms: int | None = None) -> Handler:
        """Any function of the plugin under its budget. `timeout_ms` is the author's, or the default."""
        operator = self.settings.hooks
        budget = operator.timeouts.get(name) or operator.timeout_ms or timeout_ms or 15_000
        return Handler(self.plugin.id, name, function, budget / 1000)

    def hook_handler(self, declared: HandlerDeclaration) -> Handler:
        hook = declared.hook
        if hook.conversation and not (self.trusted or self.settings.hooks.allow_conversation_access):
            raise SettingsError(
                f"plugins.{self.plugin.id}: its {hook.name} handler would read the conversation. To allow that, set "
                f"hooks.allow_conversation_access = true in [plugins.{self.plugin.id}]."
            )
        handler = self.handler(hook.name, declared.function, declared.timeout_ms or hook.budget_ms)
        handler.priority, handler.streaming = declared.priority, declared.streaming
        handler.refuses_on_failure = declared.on_error == "block" if declared.on_error else hook.guard
        handler.background = declared.background or hook.background
        return handler


class Registry:
    def __init__(self, config: Config, base_dir: Path, in_code: Sequence[Plugin[Any]] = ()) -> None:
        self.plugins: dict[str, LoadedPlugin] = {}
        for loaded in _load(config, base_dir, in_code):
            if self.plugins.setdefault(loaded.plugin.id, loaded) is not loaded:
                raise SettingsError(f'Two plugins have the id "{loaded.plugin.id}". Rename one.')

        self.handlers: dict[Hook[Any, Any], list[Handler]] = {}
        """Only hooks that have a handler are in it."""
        for loaded in self.plugins.values():
            for declared in loaded.plugin.declared.handlers:
                if loaded.settings.hooks.allow_prompt_injection or not declared.hook.injects:
                    self.handlers.setdefault(declared.hook, []).append(loaded.hook_handler(declared))
        for chain in self.handlers.values():
            chain.sort(key=lambda handler: -handler.priority)

        self.policies = [
            loaded.hook_handler(HandlerDeclaration(hooks.before_tool_call, function))
            for loaded in sorted(self.plugins.values(), key=lambda loaded: not loaded.bundled)
            for function in loaded.plugin.declared.policies.values()
        ]
        self.shapes_prompts = any(hook.injects for hook in self.handlers)
        watching = [handler for hook, chain in self.handlers.items() if hook.holds_stream for handler in chain]
        self.guards_previews = bool(watching)
        self.stream_holders = [handler for handler in watching if not handler.streaming]
        """The handlers that keep replies from being streamed."""

    @classmethod
    def of_one(cls, name: str, config: Config, base_dir: Path, in_code: Sequence[Plugin[Any]] = ()) -> "Registry":
        """One plugin alone, whether or not it is enabled."""
        table = {name: config.plugins.get(name, PluginSettings()).model_copy(update={"enabled": True})}
        own = [plugin for plugin in in_code if plugin.id == name]
        return cls(config.model_copy(update={"plugins": table}), base_dir, own)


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
            yield LoadedPlugin(plugin, settings, _own_settings(plugin, settings), bundled, bundled)


def find_plugin(name: str, settings: PluginSettings, base_dir: Path) -> Plugin[Any]:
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
    from importlib.metadata import entry_points

    distribution = entry_points(group="chatspan.plugins")[name].dist
    return distribution is not None and distribution.name == "chatspan"


def _own_settings(plugin: Plugin[Any], settings: PluginSettings) -> Any:
    if plugin.config is None:
        return settings.config
    return validate_settings(plugin.config, settings.config, f"plugins.{plugin.id}.config")

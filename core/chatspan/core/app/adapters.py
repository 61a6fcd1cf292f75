"""Finding and checking the adapters that the settings name."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chatspan import sdk
from chatspan.core.base.checks import MALFORMED, checked
from chatspan.core.config import Config
from chatspan.core.config.importing import beside, import_entry_point, import_file, import_object
from chatspan.sdk import Channel, Limits, SettingsError

_ABILITIES = (
    sdk.Connects, sdk.Edits, sdk.Drafts, sdk.Typing, sdk.Reactions, sdk.Pins,
    sdk.Buttons, sdk.Uploads, sdk.Downloads, sdk.Threads, sdk.Menus, sdk.Checks,
    sdk.ThreadTitles, sdk.DirectChats, sdk.Members,
)  # fmt: skip


def load_channels(config: Config, base_dir: Path, in_code: Sequence[Channel]) -> dict[str, Channel]:
    channels: dict[str, Channel] = {}
    for channel in (*in_code, *(build_channel(name, table, base_dir) for name, table in config.channels.items())):
        if not isinstance(channel, Channel):
            raise SettingsError(f"channels: {channel!r} is not an instance of a chatspan.sdk.Channel.")
        _check_adapter(type(channel), "channels")
        if not hasattr(channel, "account_id"):
            raise SettingsError(f"channels: {type(channel).__name__}.__init__ must call super().__init__(**settings).")
        _check_abilities(channel)
        if ":" in channel.account_id or channel.account_id.startswith("@"):
            raise SettingsError(f"channels.{channel.account_id}: an account's id holds no colon, and starts with no @.")
        if channels.setdefault(channel.account_id, channel) is not channel:
            raise SettingsError(f'Two accounts have the id "{channel.account_id}". Give one another `account_id`.')
    return channels


def build_channel(account_id: str, table: Mapping[str, Any], base_dir: Path) -> Channel:
    """The adapter of a `[channels.*]` table."""
    key, settings = f"channels.{account_id}", dict(table)
    kind, path = str(settings.pop("type", account_id)), settings.pop("path", None)
    if "account_id" in settings:
        raise SettingsError(f"{key}.account_id: the table's name is the id. Remove this key, and rename the table.")
    if path is None:
        adapter = import_entry_point("chatspan.channels", kind, key)
    else:
        adapter = _adapter_in(str(path), kind, base_dir, f"{key}.path")
    _check_adapter(adapter, key)
    for name, field in adapter.settings_model().model_fields.items():
        if field.annotation in (Path, Path | None) and isinstance(settings.get(name), str):
            settings[name] = beside(base_dir, settings[name])
    if not takes(adapter, account_id=account_id, **settings):
        raise SettingsError(
            f"{key}: {adapter.__name__}.__init__ must take (self, **settings), and call "
            "super().__init__(**settings). Its own keys belong in a subclass of ChannelSettings."
        )
    channel: Channel = adapter(account_id=account_id, **settings)
    return channel


def _adapter_in(path: str, kind: str, base_dir: Path, key: str) -> Any:
    if ".py:" in path:
        return import_object(path, base_dir, key)
    module = import_file(path, base_dir, key)
    found = [each for each in vars(module).values() if isinstance(each, type) and issubclass(each, Channel)]
    found = [each for each in found if each.__module__.startswith(module.__name__)]
    found = [each for each in found if getattr(each, "name", None) == kind] or found
    if len(found) != 1:
        raise SettingsError(f'{key}: {path} must define one subclass of Channel, or be written "{path}:ClassName".')
    return found[0]


def _check_adapter(adapter: Any, key: str) -> None:
    if not (isinstance(adapter, type) and issubclass(adapter, Channel)):
        raise SettingsError(f"{key}: {adapter!r} is not a subclass of chatspan.sdk.Channel.")
    if not isinstance(getattr(adapter, "name", None), str):
        raise SettingsError(f'{key}: {adapter.__name__} needs a name. Add: name = "{adapter.__name__.lower()}"')
    for method, signature in (("receive", "self, inbox"), ("send", "self, to, part")):
        function = getattr(adapter, method)
        sound = inspect.iscoroutinefunction(function) and takes(function, *signature.split())
        if method in adapter.__abstractmethods__ or not sound:
            raise SettingsError(f"{key}: {adapter.__name__} is incomplete. Add: async def {method}({signature})")
    for one, other in ("edit", "delete"), ("open", "close"):
        if hasattr(adapter, one) != hasattr(adapter, other):
            raise SettingsError(f"{key}: {adapter.__name__} needs both `{one}` and `{other}`, or neither.")
    if isinstance(model := getattr(adapter, "settings", None), type):
        raise SettingsError(f"{key}: write {adapter.__name__}'s settings with a colon, as: settings: {model.__name__}")
    if not isinstance(adapter.limits, Limits | property):
        raise SettingsError(f"{key}: write {adapter.__name__}'s limits as: limits = Limits(text=4000)")


def _check_abilities(channel: Channel) -> None:
    """A mistake in one would otherwise show only when it is first used, or never."""
    key = f"channels.{channel.account_id}: {type(channel).__name__}"
    for ability in _ABILITIES:
        for name, wanted in inspect.getmembers(ability, inspect.iscoroutinefunction):
            method, parameters = getattr(channel, name, None), list(inspect.signature(wanted).parameters)
            if callable(method) and not (inspect.iscoroutinefunction(method) and takes(method, *parameters[1:])):
                raise SettingsError(
                    f"{key}.{name} is called as part of `{ability.__name__}`. Rename it, or write: "
                    f"async def {name}({', '.join(parameters)})"
                )
    try:
        checked(channel.limits)
    except MALFORMED as error:
        raise SettingsError(f"{key}: {str(error).replace('`$.', '`limits.')}") from None


def takes(function: Any, /, *arguments: object, **keywords: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True

"""Finding and building the adapters that the settings name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chatspan.core.config import Config
from chatspan.core.config.importing import beside, import_entry_point, import_file, import_object
from chatspan.sdk import Channel, SettingsError
from chatspan.sdk._channel_checks import check_abilities, check_adapter, takes


def load_channels(config: Config, base_dir: Path, in_code: Sequence[Channel]) -> dict[str, Channel]:
    channels: dict[str, Channel] = {}
    for channel in (*in_code, *(build_channel(name, table, base_dir) for name, table in config.channels.items())):
        if not isinstance(channel, Channel):
            raise SettingsError(f"channels: {channel!r} is not an instance of a chatspan.sdk.Channel.")
        check_adapter(type(channel), "channels")
        if not hasattr(channel, "account_id"):
            raise SettingsError(f"channels: {type(channel).__name__}.__init__ must call super().__init__(**settings).")
        check_abilities(channel)
        if ":" in channel.account_id or channel.account_id.startswith("@"):
            raise SettingsError(f"channels.{channel.account_id}: an account's id holds no colon, and starts with no @.")
        if channels.setdefault(channel.account_id, channel) is not channel:
            raise SettingsError(f'Two accounts have the id "{channel.account_id}". Give one another `account_id`.')
    return channels


def build_channel(account_id: str, table: Mapping[str, Any], base_dir: Path) -> Channel:
    """The adapter of a `[channels.*]` table."""
    key = f"channels.{account_id}"
    settings = dict(table)
    kind = str(settings.pop("type", account_id))
    path = settings.pop("path", None)
    if "account_id" in settings:
        raise SettingsError(f"{key}.account_id: the table's name is the id. Remove this key, and rename the table.")
    if path is None:
        adapter = import_entry_point("chatspan.channels", kind, key)
    else:
        adapter = _adapter_in(str(path), kind, base_dir, f"{key}.path")
    check_adapter(adapter, key)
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

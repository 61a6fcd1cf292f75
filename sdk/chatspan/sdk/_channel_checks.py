"""Checking that an adapter keeps the contract of `Channel`, so that a mistake stops the start and names its fix."""

import inspect
from typing import Any

import msgspec

from . import _abilities
from ._channel import Channel
from ._errors import SettingsError
from ._part import Limits

_ABILITIES = tuple(
    each
    for each in vars(_abilities).values()
    if inspect.isclass(each) and each.__module__ == _abilities.__name__ and not issubclass(each, msgspec.Struct)
)
"""Every protocol that `_abilities` defines."""


def check_adapter(adapter: Any, key: str) -> None:
    """Check the class, before it is built. `key` is the setting that names it."""
    if not (isinstance(adapter, type) and issubclass(adapter, Channel)):
        raise SettingsError(f"{key}: {adapter!r} is not a subclass of chatspan.sdk.Channel.")
    if not isinstance(getattr(adapter, "name", None), str):
        raise SettingsError(f'{key}: {adapter.__name__} needs a name. Add: name = "{adapter.__name__.lower()}"')
    for method, signature in (("receive", "self, inbox"), ("send", "self, to, part")):
        function = getattr(adapter, method)
        is_correct = inspect.iscoroutinefunction(function) and takes(function, *signature.split())
        if method in adapter.__abstractmethods__ or not is_correct:
            raise SettingsError(f"{key}: {adapter.__name__} is incomplete. Add: async def {method}({signature})")
    for one, other in ("edit", "delete"), ("open", "close"):
        if hasattr(adapter, one) != hasattr(adapter, other):
            raise SettingsError(f"{key}: {adapter.__name__} needs both `{one}` and `{other}`, or neither.")
    if isinstance(model := getattr(adapter, "settings", None), type):
        raise SettingsError(f"{key}: write {adapter.__name__}'s settings with a colon, as: settings: {model.__name__}")
    if not isinstance(adapter.limits, Limits | property):
        raise SettingsError(f"{key}: write {adapter.__name__}'s limits as: limits = Limits(text=4000)")


def check_abilities(channel: Channel) -> None:
    """A mistake in one would otherwise show only when it is first used, or never."""
    key = f"channels.{channel.account_id}: {type(channel).__name__}"
    for ability in _ABILITIES:
        for name, wanted in inspect.getmembers(ability, inspect.iscoroutinefunction):
            method = getattr(channel, name, None)
            parameters = list(inspect.signature(wanted).parameters)
            if callable(method) and not (inspect.iscoroutinefunction(method) and takes(method, *parameters[1:])):
                raise SettingsError(
                    f"{key}.{name} is called as part of `{ability.__name__}`. Rename it, or write: "
                    f"async def {name}({', '.join(parameters)})"
                )
    try:
        msgspec.json.decode(msgspec.json.encode(channel.limits), type=type(channel.limits))
    except (msgspec.MsgspecError, TypeError, ValueError) as error:
        raise SettingsError(f"{key}: {str(error).replace('`$.', '`limits.')}") from None


def takes(function: Any, /, *arguments: object, **keywords: object) -> bool:
    """Whether the function can be called with these arguments."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True

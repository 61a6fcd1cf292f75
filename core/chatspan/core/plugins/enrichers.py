"""Enrichers add typed fields to the sender and the chat. This holds their caches and keys; `enriching` runs them."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeGuard, TypeVar, get_args, get_type_hints

from cachetools import TTLCache

from chatspan.core.base.caches import expiring
from chatspan.sdk import Channel, Chat, ExtensionFields, InboundEvent, Sender, SenderFields, SettingsError

from .handler import Handler

CACHE_ENTRIES = 10_000

_Extended = TypeVar("_Extended", Sender, Chat)


class Enricher(NamedTuple):
    handler: Handler
    cache: TTLCache[tuple[str | None, str, str], ExtensionFields | None] | None
    """Its results by account, chat and sender, if it has asked for a cache."""


class _Owner(NamedTuple):
    kind: Literal["adapter", "plugin"]
    name: str

    def __str__(self) -> str:
        return f'the {self.kind} "{self.name}"'


class Enrichers:
    """The plugins' enrichers, and the owner of each extension key. A key has one owner: an adapter or a plugin."""

    def __init__(self, channels: Iterable[Channel]) -> None:
        self.all: list[Enricher] = []
        self._owners: dict[tuple[bool, str], _Owner] = {}
        """By whether it extends the sender rather than the chat, and by key."""
        for channel in channels:
            for fields in (*channel.fields, *_defined_beside(type(channel))):
                self._own(fields, _Owner("adapter", channel.name))

    def add(self, handler: Handler, ttl_ms: int | None) -> None:
        for fields in _returned_by(handler.function):
            self.claim_key(fields, handler.plugin_id)
        handler.refuses_on_failure = True  # This refuses nothing here. It only tells a failure from `None`.
        cache = expiring(CACHE_ENTRIES, ttl_ms / 1000) if ttl_ms else None
        self.all.append(Enricher(handler, cache))

    def claim_key(self, fields: type[ExtensionFields], plugin_id: str) -> None:
        """Make the plugin the owner of these fields' key. Raises `SettingsError` if it has another."""
        self._own(fields, _Owner("plugin", plugin_id))

    def without_plugins_fields(self, event: InboundEvent) -> InboundEvent:
        """An event may not bring a key that a plugin owns, or it would stand whenever the enricher says nothing."""
        sender = self._without_plugins_keys(event.sender)
        chat = self._without_plugins_keys(event.chat)
        if sender is event.sender and chat is event.chat:
            return event
        return event.replace(sender=sender, chat=chat)

    def forget(self, plugin_id: str | None, sender_id: str | None, chat_id: str | None) -> None:
        """Drop a plugin's cached results. `None` stands for every sender, or for every chat."""
        for handler, cache in self.all:
            if cache and handler.plugin_id == plugin_id:
                for key in list(cache):
                    _, cached_chat_id, cached_sender_id = key
                    if chat_id in (None, cached_chat_id) and sender_id in (None, cached_sender_id):
                        cache.pop(key, None)

    def forget_all(self) -> None:
        for _, cache in self.all:
            if cache:
                cache.clear()

    def _without_plugins_keys(self, holder: _Extended) -> _Extended:
        if not (holder.extensions or holder.for_model):
            return holder
        of_sender = isinstance(holder, Sender)
        kept = {}
        for key, fields in holder.extensions.items():
            owner = self._owners.get((of_sender, key))
            if owner is None or owner.kind != "plugin":
                kept[key] = fields
        for_model = tuple(field for field in holder.for_model if field.partition(".")[0] in kept)
        if len(kept) == len(holder.extensions) and for_model == holder.for_model:
            return holder
        return holder.replace(extensions=kept, for_model=for_model)

    def _own(self, fields: type[ExtensionFields], owner: _Owner) -> None:
        first = self._owners.setdefault((issubclass(fields, SenderFields), fields.extension_key), owner)
        if first != owner:
            raise SettingsError(
                f'The extension key "{fields.extension_key}" has two owners: {first} and {owner}. '
                f"Give {fields.__name__} another key."
            )


def _is_fields(value: Any) -> TypeGuard[type[ExtensionFields]]:
    return isinstance(value, type) and issubclass(value, ExtensionFields) and hasattr(value, "extension_key")


def _defined_beside(adapter: type) -> Iterator[type[ExtensionFields]]:
    """The classes in the adapter's module whose key is the adapter's name."""
    for value in vars(sys.modules.get(adapter.__module__, adapter)).values():
        if _is_fields(value) and value.extension_key == getattr(adapter, "name", None):
            yield value


def _returned_by(function: Any) -> list[type[ExtensionFields]]:
    """The classes of fields in the function's return annotation."""
    try:
        returned = get_type_hints(function).get("return")
    except NameError:
        return []  # Its keys are then claimed when it first returns them.
    return [each for each in (returned, *get_args(returned)) if _is_fields(each)]

"""Enrichers: plugins add typed fields to the sender and the chat, side by side, before any hook."""

import asyncio
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeGuard, get_args, get_type_hints

from cachetools import TTLCache

from chatspan.core.base.caches import expiring
from chatspan.sdk import Channel, ChatFields, Context, ExtensionFields, InboundEvent, SenderFields, SettingsError

from .registry import Handler, Registry

if TYPE_CHECKING:
    from .scope import Scope

CACHE_ENTRIES = 10_000

_Cache = TTLCache[tuple[str | None, str, str], "ExtensionFields | None"]


class _Owner(NamedTuple):
    kind: Literal["adapter", "plugin"]
    name: str

    def __str__(self) -> str:
        return f'the {self.kind} "{self.name}"'


class Enrichers:
    def __init__(self, registry: Registry, channels: Iterable[Channel]) -> None:
        self._owners: dict[tuple[bool, str], _Owner] = {}
        self.all: list[tuple[Handler, _Cache | None]] = []
        for channel in channels:
            for fields in (*channel.fields, *_defined_beside(type(channel))):
                self._own(fields, _Owner("adapter", channel.name))
        for loaded in registry.plugins.values():
            for declared in loaded.plugin.declared.enrichers:
                for fields in _returned_by(declared.function):
                    self._own(fields, _Owner("plugin", loaded.plugin.id))
                handler = loaded.handler("enrich", declared.function, declared.timeout_ms)
                handler.refuses_on_failure = True  # only so that a failure can be told from `None`
                self.all.append((handler, expiring(CACHE_ENTRIES, declared.ttl_ms / 1000) if declared.ttl_ms else None))

    async def enrich(self, scope: "Scope", event: InboundEvent, ctx: Context) -> InboundEvent:
        lookups = [self._look_up(scope, handler, cache, event, ctx) for handler, cache in self.all]
        found = await asyncio.gather(*lookups) if len(lookups) > 1 else [await lookups[0]]
        for fields in found:
            if isinstance(fields, SenderFields):
                event = event.replace(sender=event.sender.extend(fields))
            elif isinstance(fields, ChatFields):
                event = event.replace(chat=event.chat.extend(fields))
        return event

    def is_a_plugins(self, key: str, *, of_sender: bool) -> bool:
        owner = self._owners.get((of_sender, key))
        return owner is not None and owner.kind == "plugin"

    def without_plugins_fields(self, event: InboundEvent) -> InboundEvent:
        """An event may not bring a key that a plugin owns, or it would stand whenever the enricher says nothing."""
        for name, holder in (("sender", event.sender), ("chat", event.chat)):
            kept = {k: v for k, v in holder.extensions.items() if not self.is_a_plugins(k, of_sender=name == "sender")}
            marked = tuple(field for field in holder.for_model if field.partition(".")[0] in kept)
            if len(kept) != len(holder.extensions) or marked != holder.for_model:
                event = event.replace(**{name: holder.replace(extensions=kept, for_model=marked)})
        return event

    def forget(self, plugin_id: str | None, sender_id: str | None, chat_id: str | None) -> None:
        for handler, cache in self.all:
            if cache and handler.plugin_id == plugin_id:
                for key in [key for key in cache if chat_id in (None, key[1]) and sender_id in (None, key[2])]:
                    cache.pop(key, None)

    def forget_all(self) -> None:
        for _, cache in self.all:
            if cache:
                cache.clear()

    async def _look_up(
        self, scope: "Scope", handler: Handler, cache: _Cache | None, event: InboundEvent, ctx: Context
    ) -> object:
        key = (ctx.account_id, event.chat.id, event.sender.id)
        if cache is not None and (cached := cache.get(key, cache)) is not cache:
            return cached

        def owned(fields: object) -> object:
            if not isinstance(fields, SenderFields | ChatFields):
                raise TypeError(f"an enricher returns SenderFields, ChatFields or None, not {type(fields).__name__}")
            self._own(type(fields), _Owner("plugin", handler.plugin_id))
            return fields

        # A cache makes it run on one attempt and not on another, so it counts its sends apart.
        fields = await scope.call(handler, event, scope.part("enrich", ctx), owned)
        if cache is not None and (fields is None or isinstance(fields, ExtensionFields)):
            cache[key] = fields
        return fields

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
    try:
        returned = get_type_hints(function).get("return")
    except NameError:
        return []  # its keys are then claimed when it first returns them
    return [each for each in (returned, *get_args(returned)) if _is_fields(each)]

"""Running the enrichers on an event. They run side by side, before any hook."""

import asyncio

from chatspan.sdk import ChatFields, Context, ExtensionFields, InboundEvent, SenderFields

from .enrichers import Enricher
from .scope import Scope

_NOT_CACHED = object()


async def enrich(scope: Scope, event: InboundEvent, ctx: Context) -> InboundEvent:
    """The event with the fields that the enrichers have for its sender and its chat. One that fails adds none."""
    lookups = [_look_up(scope, enricher, event, ctx) for enricher in scope.registry.enrichers.all]
    # `gather` starts a task for each, which a single enricher does not need.
    found = [await lookups[0]] if len(lookups) == 1 else await asyncio.gather(*lookups)
    for fields in found:
        if isinstance(fields, SenderFields):
            event = event.replace(sender=event.sender.extend(fields))
        elif isinstance(fields, ChatFields):
            event = event.replace(chat=event.chat.extend(fields))
    return event


async def _look_up(scope: Scope, enricher: Enricher, event: InboundEvent, ctx: Context) -> object:
    handler, cache = enricher
    key = (ctx.account_id, event.chat.id, event.sender.id)
    if cache is not None and (cached := cache.get(key, _NOT_CACHED)) is not _NOT_CACHED:
        return cached

    def check(fields: object) -> object:
        if not isinstance(fields, SenderFields | ChatFields):
            raise TypeError(f"an enricher returns SenderFields, ChatFields or None, not {type(fields).__name__}")
        scope.registry.enrichers.claim_key(type(fields), handler.plugin_id)
        return fields

    # With a cache, it may run on one attempt and not on another, so its sends are counted apart.
    fields = await scope.call(handler, event, scope.part("enrich", ctx), check)
    if cache is not None and (fields is None or isinstance(fields, ExtensionFields)):  # A failure is not cached.
        cache[key] = fields
    return fields

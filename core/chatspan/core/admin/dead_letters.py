"""Dead letters: events that were not handled, replies that were not sent, injections that kept being blocked."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Literal

import msgspec

from chatspan.core.store import Commit, Store, inbox, injections, outbox
from chatspan.core.store.queues import QueueTable
from chatspan.core.store.scrubbing import scrub

from . import Done, Limit, NotFound, queue_rows, row_id
from .plain_json import decoded, field
from .queue_rows import UnfinishedRow

Kind = Literal["inbound", "outbound", "injection"]

QUEUES: dict[Kind, QueueTable] = {"inbound": inbox.QUEUE, "outbound": outbox.QUEUE, "injection": injections.QUEUE}


class DeadLetter(msgspec.Struct, omit_defaults=True):
    """Or, if its `state` is "open", something that is still on its way."""

    id: str
    kind: Kind
    state: str
    at: float
    place: str
    reason: str | None
    text: str | None = None
    content: Any = None
    """All that is stored. Like `text`, it is only in the answer of `show`."""


async def listing(
    store: Store, kind: Kind | None = None, waiting: bool = False, limit: Limit = 100
) -> list[DeadLetter]:
    """Dead letters, newest first; with `waiting`, what is still on its way instead."""
    found: list[DeadLetter] = []
    for each, queue in QUEUES.items():
        if kind in (None, each):
            rows = await queue_rows.newest(queue, store, "open" if waiting else "dead", limit)
            found += [_dead_letter(each, row) for row in rows]
    return sorted(found, key=lambda each: -each.at)[:limit]


async def show(store: Store, id: str) -> DeadLetter:
    for kind, queue in QUEUES.items():
        if row := await queue_rows.find(queue, store, row_id(id)):
            found = _dead_letter(kind, row)
            found.content = decoded(row.content)
            found.text = _text_of(found.content)
            return found
    raise NotFound(f"There is no dead letter {id}. `chatspan outbox list` shows them.")


async def retry(store: Store, id: str) -> Done:
    """`id` may name several, with spaces between them, or be "all"."""
    return Done(f"Queued {await _change(store, id, queue_rows.retry)} again.")


async def drop(store: Store, id: str) -> Done:
    """Remove the content. A tombstone stays, so that a repeat of the event is still known."""
    dropped = await _change(store, id, queue_rows.drop)
    await scrub(store)
    return Done(f"Dropped {dropped}.")


def _dead_letter(kind: Kind, row: UnfinishedRow) -> DeadLetter:
    return DeadLetter(str(row.id), kind, row.state, row.stored_at or 0, row.place, row.reason)


async def _change(store: Store, named: str, change: Callable[[QueueTable, Commit, int], None]) -> str:
    """Returns how many were changed, in words."""
    count = 0
    async for kind, ids in _chosen(store, named):
        queue = QUEUES[kind]
        commit = store.commit()
        for id in ids:
            change(queue, commit, id)
        store.announce(commit, queue.name)
        await commit.apply()
        count += len(ids)
    return f"{count:,} dead letter{'' if count == 1 else 's'}"


async def _chosen(store: Store, ids: str) -> AsyncIterator[tuple[Kind, list[int]]]:
    """Nothing is given unless every id is a dead letter's."""
    if ids == "all":
        for kind, queue in QUEUES.items():
            async for page in queue_rows.dead_ids(queue, store):
                yield kind, page
        return
    chosen: dict[Kind, list[int]] = {}
    for id in dict.fromkeys(ids.split() or [ids]):
        found = await show(store, id)
        if found.state != "dead":
            raise ValueError(f"{id} is no dead letter: it is still on its way. See `chatspan why {id}`.")
        chosen.setdefault(found.kind, []).append(int(found.id))
    for group in chosen.items():
        yield group


def _text_of(content: Any) -> str:
    """Of an injection, a reply that a guard held back, an event or a reply, or a task."""
    if isinstance(content, str):
        return content
    if isinstance(payloads := field(content, "unguarded", "payloads"), list):
        return "\n\n".join(str(field(payload, "text") or "") for payload in payloads)
    return str(field(content, "content") or field(content, "text") or "")

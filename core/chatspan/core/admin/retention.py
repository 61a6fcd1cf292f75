"""Removing what is no longer needed, a little at a time. Every step may be repeated, by any node."""

import asyncio
import logging
import random
from typing import Any

from chatspan.core.base import clock
from chatspan.core.base.checks import MALFORMED
from chatspan.core.base.current import Current
from chatspan.core.config import Config
from chatspan.core.store import Batch, Store, inbox, outbox, sessions
from chatspan.core.store.paging import spans

log = logging.getLogger("chatspan")

_DAY = 86400
_AFTER_ALL_IDS = (1 << 63) - 1

_NOT_REMEMBERED = "(decision IS NULL OR decision <> 'allow-always' OR revoked_at < ?)"
_TURNS = f"""SELECT id, session_id, {sessions.record_of("history.session_key")} FROM history
    WHERE id BETWEEN ? AND ? AND stored_at < ?"""
_DELETE_TURN = Batch("DELETE FROM history WHERE id IN ({rows})")


async def keep_sweeping(store: Store, config: Current[Config]) -> None:
    await asyncio.sleep(60)
    while True:
        try:
            await sweep(store, config.value)
        except Exception:
            log.exception("Removing old rows has failed, and is tried again in an hour")
        await asyncio.sleep(3600 * random.uniform(0.9, 1))  # so that nodes do not keep step


async def sweep(store: Store, config: Config) -> None:
    async def remove(table: str, key: str, below: Any, condition: str, *params: Any) -> None:
        async for span in spans(store, table, key, below):
            await store.write(f"DELETE FROM {table} WHERE {key} BETWEEN ? AND ? AND {condition}", *span, *params)

    now = clock.earliest()
    limits = config.limits
    # An event that comes again after its tombstone has gone is by then too old to be answered.
    finished = now - max(limits.retention_days * _DAY, limits.max_age_hours * 3600)
    dead = min(finished, now - limits.dead_letter_days * _DAY)

    oldest_unfinished = await _remove_events_and_replies(store, finished, dead)
    used_up = "stored_at < ? AND (state = 'done' OR expires_at < ?)"
    await remove("injections", "id", oldest_unfinished, used_up, finished, now)
    await remove("injections", "id", None, "stored_at < ? AND state = 'dead'", dead)
    # A subagent's row is as old as the task that ran it, and goes with that task's tombstone.
    await remove("subagents", "run_id", oldest_unfinished, f"NOT {inbox.exists('subagents.run_id')}")
    await remove("files", "outbox_id", None, "NOT " + outbox.exists("files.outbox_id", "outbox.state <> 'done'"))
    await remove("journal", "run_id", None, "NOT " + inbox.exists("journal.run_id", "inbox.state <> 'done'"))
    await remove("overheard", "session_key", None, "stored_at < ?", finished)
    await remove("buttons", "token", None, "created_at < ?", dead)
    await remove("approvals", "created_at", dead, f"expires_at < ? AND {_NOT_REMEMBERED}", now, dead)
    await remove("token_use", "sender_key", None, "day < ?", int(now // _DAY))
    await remove("pairing", "code", None, "expires_at < ?", now)
    await remove("refusals", "slot", None, "at < ?", finished)
    await _delete_unused_sessions(store, finished)
    if limits.ended_history_days is not None:
        await _remove_ended_turns(store, now - limits.ended_history_days * _DAY)
    await store.purge_deleted()


async def _remove_events_and_replies(store: Store, finished: float, dead: float) -> int:
    """Gives the id of the oldest row that may yet be run again."""
    async for first, last in inbox.spans_before(store, dead):
        await inbox.delete_finished(store, first, last, "dead", dead)
    async for first, last in outbox.spans_before(store, dead):
        await outbox.delete_finished(store, first, last, "dead", dead)
    async for first, last in inbox.spans_before(store, finished):
        await inbox.delete_finished(store, first, last, "done", finished)
    # A send's key stops a rerun from repeating it, so it stays while any earlier row may yet be run again.
    ids = [await inbox.oldest_unfinished_id(store), await outbox.oldest_unfinished_id(store)]
    oldest_unfinished = min(id or _AFTER_ALL_IDS for id in ids)
    async for first, last in outbox.spans_before(store, finished):
        await outbox.delete_finished(store, first, last, "done", finished, keep_keys_from=oldest_unfinished)
    return oldest_unfinished


async def _delete_unused_sessions(store: Store, before: float) -> None:
    """Those of finished subagents and one-time jobs. It goes by a task, so that plugins are told."""
    async for first, last in sessions.key_spans(store):
        commit = store.commit()
        for key, updated_at in await sessions.idle_tasks_between(store, first, last, before):
            inbox.add_task(store, commit, key, inbox.Task("delete"), f"deserted{updated_at}")
        await commit.apply()


async def _remove_ended_turns(store: Store, before: float) -> None:
    async for span in spans(store, "history", "id"):
        commit = store.commit()
        for id, session_id, record in await store.query(_TURNS, *span, before):
            if _has_ended(session_id, record):
                commit.add(_DELETE_TURN, id)
        await commit.apply()


def _has_ended(session_id: str, record: bytes | None) -> bool:
    try:
        return record is None or sessions.decode(record).session_id != session_id
    except MALFORMED:
        return False  # it may be the current conversation

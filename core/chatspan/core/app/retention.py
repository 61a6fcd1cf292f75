"""Removing what is no longer needed, a little at a time. Every step may be repeated, by any node."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import msgspec

from chatspan.core.agent.history.recent import SessionRecord
from chatspan.core.base import clock
from chatspan.core.base.checks import MALFORMED
from chatspan.core.config import Config
from chatspan.core.inbound.item import Task, add_task
from chatspan.core.store import Batch, Row, Store

if TYPE_CHECKING:
    from .runtime import Runtime

log = logging.getLogger("chatspan")

BATCH_ROWS = 500
_PAUSE_SECONDS = 0.02
_DAY = 86400
_AFTER_ALL_IDS = (1 << 63) - 1

_OLDEST_UNFINISHED = "SELECT min(id) FROM {} WHERE state <> 'done'"
_OWNER_ENDED = "NOT EXISTS (SELECT 1 FROM {0} WHERE {0}.id = {1} AND {0}.state <> 'done')"
_AGED = "state = ? AND coalesce(retried_at, 0) < ?"
_NOT_REMEMBERED = "(decision IS NULL OR decision <> 'allow-always' OR revoked_at < ?)"
_TURNS = """SELECT history.id, session_id, record FROM history LEFT JOIN sessions USING (session_key)
    WHERE history.id BETWEEN ? AND ? AND stored_at < ?"""
_DESERTED = """SELECT session_key, updated_at FROM sessions WHERE session_key BETWEEN ? AND ? AND updated_at < ?
    AND (session_key LIKE '@subagent:%'
        OR session_key LIKE '@cron:%' AND NOT EXISTS (SELECT 1 FROM jobs WHERE id = substr(session_key, 7)))"""
_DROP_TURN = Batch("DELETE FROM history WHERE id IN ({rows})")


async def keep_sweeping(runtime: "Runtime") -> None:
    await asyncio.sleep(60)
    while True:
        try:
            await sweep(runtime.store, runtime.setup.config)
        except Exception:
            log.exception("Removing old rows has failed, and is tried again in an hour")
        await asyncio.sleep(3600 * random.uniform(0.9, 1))  # so that nodes do not keep step


async def sweep(store: Store, config: Config) -> None:
    async def remove(table: str, key: str, below: Any, condition: str, *params: Any) -> None:
        async for span in _spans(store, table, key, below):
            await store.write(f"DELETE FROM {table} WHERE {key} BETWEEN ? AND ? AND {condition}", *span, *params)

    now = clock.earliest()
    limits = config.limits
    # An event that comes again after its tombstone has gone is by then too old to be answered.
    finished = now - max(limits.retention_days * _DAY, limits.max_age_hours * 3600)
    dead = min(finished, now - limits.dead_letter_days * _DAY)

    for table in ("inbox", "outbox"):
        await remove(table, "stored_at", dead, _AGED, "dead", dead)
    await remove("inbox", "stored_at", finished, _AGED, "done", finished)
    # A key stops a rerun from repeating its effect, so it stays while any earlier row may yet be run again.
    oldest = [(await store.query(_OLDEST_UNFINISHED.format(table)))[0][0] for table in ("inbox", "outbox")]
    needed = min(id or _AFTER_ALL_IDS for id in oldest)
    await remove("outbox", "stored_at", finished, f"{_AGED} AND (send_key IS NULL OR id < ?)", "done", finished, needed)
    await remove("injections", "id", needed, "stored_at < ? AND (state = 'done' OR expires_at < ?)", finished, now)
    await remove("injections", "id", None, "stored_at < ? AND state = 'dead'", dead)
    # A subagent's row is as old as the task that ran it, and goes with that task's tombstone.
    await remove("subagents", "run_id", needed, "NOT EXISTS (SELECT 1 FROM inbox WHERE inbox.id = subagents.run_id)")

    await remove("files", "outbox_id", None, _OWNER_ENDED.format("outbox", "files.outbox_id"))
    await remove("journal", "run_id", None, _OWNER_ENDED.format("inbox", "journal.run_id"))
    await remove("overheard", "session_key", None, "stored_at < ?", finished)
    await remove("buttons", "token", None, "created_at < ?", dead)
    await remove("approvals", "created_at", dead, f"expires_at < ? AND {_NOT_REMEMBERED}", now, dead)
    await remove("token_use", "sender_key", None, "day < ?", int(now // _DAY))
    await remove("pairing", "code", None, "expires_at < ?", now)
    await remove("refusals", "slot", None, "at < ?", finished)
    await _delete_deserted_sessions(store, finished)
    if limits.ended_history_days is not None:
        await _remove_ended_turns(store, now - limits.ended_history_days * _DAY)
    await store.purge_deleted()


async def _delete_deserted_sessions(store: Store, before: float) -> None:
    """Those of finished subagents and one-time jobs. It goes by a task, so that plugins are told."""
    async for span in _spans(store, "sessions", "session_key", None):
        commit = store.commit()
        for key, updated_at in await store.query(_DESERTED, *span, before):
            add_task(store, commit, key, Task("delete"), f"deserted{updated_at}")
        await commit.apply()


async def _remove_ended_turns(store: Store, before: float) -> None:
    async for span in _spans(store, "history", "id", None):
        commit = store.commit()
        for id, session_id, record in await store.query(_TURNS, *span, before):
            if _has_ended(session_id, record):
                commit.add(_DROP_TURN, id)
        await commit.apply()


def _has_ended(session_id: str, record: bytes | None) -> bool:
    try:
        return record is None or msgspec.json.decode(record, type=SessionRecord).session_id != session_id
    except MALFORMED:
        return False  # it may be the current conversation


async def _spans(store: Store, table: str, key: str, below: Any) -> AsyncIterator[Row]:
    """The first and last key of each batch, along an index: no statement reads more, however much is kept."""
    bounds = {} if below is None else {f"{key} < ?": below}
    while True:
        where = f"WHERE {' AND '.join(bounds)}" if bounds else ""
        keys = await store.query(
            f"SELECT {key} FROM {table} {where} ORDER BY {key} LIMIT {BATCH_ROWS}", *bounds.values()
        )
        if keys:
            yield keys[0][0], keys[-1][0]
        if len(keys) < BATCH_ROWS:
            return
        bounds[f"{key} > ?"] = keys[-1][0]
        await asyncio.sleep(_PAUSE_SECONDS)

"""Erasing a session for good: all that is stored of it outside its history, and the sessions that it gave rise to."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import msgspec

from chatspan.core.schedule.jobs import jobs_of
from chatspan.core.store import Commit, Row, Store
from chatspan.sdk import Address

from .inbox import session_key
from .item import InboxItem, Task, add_task
from .links import keys_behind

if TYPE_CHECKING:
    from .session import Session

DROPPED = "dropped: its session was deleted"
_PAGE = 200

_BY_SESSION_KEY = ("sessions", "history", "overheard", "extensions", "injections", "buttons")
_EVENTS = "SELECT id, state FROM inbox WHERE state <> 'done' AND session_key = ?"
_DROP_EVENT = f"UPDATE inbox SET state = 'done', body = NULL, outcome = '{DROPPED}' WHERE id = ?"
_DROP_REPLY = f"UPDATE outbox SET state = 'done', body = NULL, error = '{DROPPED}' WHERE id = ?"
_DROP_JOURNALS = """DELETE FROM journal WHERE EXISTS (
    SELECT 1 FROM inbox WHERE inbox.id = journal.run_id AND inbox.session_key = ? AND inbox.state = 'done')"""
_STRAY_FILES = """SELECT DISTINCT outbox_id FROM files
    WHERE NOT EXISTS (SELECT 1 FROM outbox WHERE outbox.id = files.outbox_id AND outbox.state <> 'done')"""
_DROP_FILES = "DELETE FROM files WHERE outbox_id = ?"
_DROP_UNCLAIMED_BUTTONS = "DELETE FROM buttons WHERE session_key IS NULL AND account_id = ? AND chat_id = ?"
_CHILDREN = "SELECT DISTINCT session_key FROM subagents WHERE parent = ? OR root = ?"


class Erasure:
    """Adds its writes to the commit that ends the task. The tombstones that stay hold only ids and outcomes."""

    def __init__(self, session: "Session", work: InboxItem, task: Task, commit: Commit) -> None:
        self._session = session
        self._work = work
        self._commit = commit
        self._runtime = session.runtime
        self._store = session.runtime.store
        self._deletion: str = task.data.get("deletion") or f"delete{work.id}"
        """The event id of every task that is part of this deletion, by which the command waits for them all."""
        self._keys = {session.key}

    async def erase(self) -> None:
        self._keys |= await keys_behind(self._store, self._session.key)
        await self._erase_events()
        await self._erase_replies()
        await self._erase_approvals()
        await self._erase_jobs()
        for key in self._keys:
            for table in _BY_SESSION_KEY:
                self._commit.add(f"DELETE FROM {table} WHERE session_key = ?", key)
            for chat in self._chats_of(key):
                self._commit.add(_DROP_UNCLAIMED_BUTTONS, *chat)
            for (child,) in await self._store.query(_CHILDREN, key, key):
                self._erase_too(child)
            if key != self._session.key:
                self._commit.then(self._runtime.sessions.forget, key)

    async def _erase_events(self) -> None:
        """A message that came after the deletion was asked for begins the next conversation, so it stays."""
        behind = {work.id: work for work in (*self._session.arrivals, *self._session.waiting)}
        for work in behind.values():
            if isinstance(work.body, Task) and work.body.kind in ("note", "correction"):
                work.stopped = True  # what it tells of was said before
                self._commit.add(_DROP_EVENT, work.id)
        for key in self._keys:
            for id, state in await self._store.query(_EVENTS, key):
                # In a gateway, the open rows before this task have had their turns. With none running, they have not.
                is_left_over = self._runtime.one_shot and id != self._work.id and id not in behind
                if state == "dead" or is_left_over:
                    self._commit.add(_DROP_EVENT, id)
            self._commit.add(_DROP_JOURNALS, key)

    async def _erase_replies(self) -> None:
        ids = []
        columns = "id, account_id, chat_id, state, body"
        async for id, account_id, chat_id, state, body in _rows(self._store, "outbox", columns, "state <> 'done'", 0):
            parcel = _decoded(body)
            made_in = _field(parcel, "ctx", "session_key")
            is_for_chat = self._is_own_chat(Address(account_id, chat_id, _field(parcel, "to", "thread_id")))
            # Another session's turn may be waiting for the answer to a notice, such as an approval's question.
            is_awaited = state == "open" and made_in and _field(parcel, "origin") == "notice"
            if made_in in self._keys or (is_for_chat and not is_awaited):
                ids.append(id)
        for id in ids:
            self._commit.add(_DROP_REPLY, id)
            self._commit.add("DELETE FROM receipts WHERE outbox_id = ?", id)
        # A repeated send stores its files again, though its row is skipped. Nothing says whose those are.
        for id in (*ids, *(id for (id,) in await self._store.query(_STRAY_FILES))):
            self._commit.add(_DROP_FILES, id)
        if ids:
            self._commit.then(self._runtime.outbox.abandon, ids)
            self._store.announce(self._commit, "erased")

    async def _erase_approvals(self) -> None:
        async for id, request in _rows(self._store, "approvals", "id, request", "TRUE", ""):
            if _field(_decoded(request), "session_key") in self._keys:
                self._commit.add("DELETE FROM approvals WHERE id = ?", id)

    async def _erase_jobs(self) -> None:
        """A job that was made in the session holds its words, and would bring them back at its next run."""
        jobs = jobs_of(self._runtime)
        for entry in await jobs.entries(None):
            if entry.requester and entry.requester.session_key in self._keys:
                if entry.kind == "cron":
                    self._erase_too(entry.session_key)
                # Without its words, since `cron_changed` is told by way of the store.
                jobs.drop(self._commit, entry.changed(name="", prompt=None, message=None))
        async for run_id, report in _rows(self._store, "job_reports", "run_id, report", "TRUE", 0):
            entry = _field(_decoded(report), "entry")
            if _field(entry, "requester", "session_key") in self._keys:
                self._erase_too(f"@cron:{_field(entry, 'job', 'id')}")
                self._commit.add("DELETE FROM job_reports WHERE run_id = ?", run_id)

    def _erase_too(self, key: str) -> None:
        """In that session's own turn, which may be running now, on any node."""
        if key not in self._keys:
            task = Task("delete", data={"dead_letters": True, "deletion": self._deletion})
            add_task(self._store, self._commit, key, task, self._deletion)

    def _is_own_chat(self, to: Address) -> bool:
        account = self._runtime.accounts.get(to.account_id)
        chat_id = account.access.first_id.get(to.chat_id, to.chat_id) if account else to.chat_id
        # A linked session takes in the threads of its chats.
        thread_id = None if self._session.key.startswith("@") else to.thread_id
        return session_key(to.account_id, chat_id, thread_id) in self._keys

    def _chats_of(self, key: str) -> set[tuple[str, str]]:
        """The account and chat that a key names, under the chat's first id and its present one."""
        if key.startswith("@") or ":" not in key:
            return set()
        account_id, chat_id = key.split(":")[:2]
        chat_id = unquote(chat_id)
        account = self._runtime.accounts.get(account_id)
        moved_to = account.access.moved_to.get(chat_id) if account else None
        return {(account_id, chat_id), (account_id, moved_to or chat_id)}


async def _rows(store: Store, table: str, columns: str, condition: str, after: object) -> AsyncIterator[Row]:
    """A page at a time, along the first column, so that chats get their turn at the store in between."""
    key = columns.partition(",")[0]
    sql = f"SELECT {columns} FROM {table} WHERE {condition} AND {key} > ? ORDER BY {key} LIMIT {_PAGE}"
    while rows := await store.query(sql, after):
        after = rows[-1][0]
        for row in rows:
            yield row


def _decoded(stored: bytes | None) -> object:
    """A row that cannot be read must not keep the others from being erased."""
    try:
        return msgspec.json.decode(stored or b"null")
    except (msgspec.DecodeError, TypeError):
        return None


def _field(value: object, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value

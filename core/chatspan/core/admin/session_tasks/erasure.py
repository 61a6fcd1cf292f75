"""Erasing a session for good: all that is stored of it outside its history, and the sessions that it gave rise to."""

from collections.abc import Sequence
from urllib.parse import unquote

from chatspan.core.accounts.account import Accounts
from chatspan.core.accounts.session_keys import session_key
from chatspan.core.admin.plain_json import decoded, text_at
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.inbound.item import InboxItem
from chatspan.core.inbound.session import Session
from chatspan.core.inbound.sessions import Sessions
from chatspan.core.inbound.task_kinds import Eraser
from chatspan.core.outbound.dropping import ERASED_TOPIC
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.store import Commit, Store
from chatspan.core.store import inbox as inbox_table
from chatspan.core.store import outbox as outbox_table
from chatspan.core.store import sessions as sessions_table
from chatspan.core.store.inbox import Task, add_task

from .links import keys_behind

_DROPPED = Outcome(Code.DROPPED, detail="its session was deleted")
_PAGE = 200
"""Tables are read a page at a time, so that chats get their turn at the store in between."""

_BY_SESSION_KEY = ("history", "overheard", "extensions", "injections", "buttons")
_IS_FINISHED_IN_SESSION = inbox_table.exists("journal.run_id", "inbox.session_key = ? AND inbox.state = 'done'")
_DELETE_JOURNALS = f"DELETE FROM journal WHERE {_IS_FINISHED_IN_SESSION}"
_DELETE_UNOWNED_BUTTONS = "DELETE FROM buttons WHERE session_key IS NULL AND account_id = ? AND chat_id = ?"
_APPROVALS = f"SELECT id, request FROM approvals WHERE id > ? ORDER BY id LIMIT {_PAGE}"


class Erasure:
    """The tombstones that stay hold only ids and outcomes."""

    def __init__(
        self, store: Store, accounts: Accounts, sessions: Sessions, outbox: Outbox, erasers: Sequence[Eraser]
    ) -> None:
        self._store = store
        self._accounts = accounts
        self._sessions = sessions
        self._outbox = outbox
        self._erasers = erasers

    async def erase(self, session: Session, item: InboxItem, task: Task, commit: Commit) -> None:
        """Add the writes to the commit that ends the task."""
        keys = {session.key} | await keys_behind(self._store, session.key)
        await self._erase_events(session, item, keys, commit)
        await self._erase_replies(keys, commit, is_linked=session.key.startswith("@"))
        await self._erase_approvals(keys, commit)

        further: set[str] = set()
        for eraser in self._erasers:
            further.update(await eraser(keys, commit))
        # Each is erased in its own turn, which may be running now, on any node. All the tasks of one deletion have the
        # same event id, by which the command waits for them.
        deletion = task.data.get("deletion") or f"delete{item.id}"
        part = Task("delete", data={"dead_letters": True, "deletion": deletion})
        for key in sorted(further - keys):
            add_task(self._store, commit, key, part, deletion)

        for key in keys:
            sessions_table.delete(commit, key)
            for table in _BY_SESSION_KEY:
                commit.add(f"DELETE FROM {table} WHERE session_key = ?", key)
            for account_id, chat_id in self._chats_of(key):
                commit.add(_DELETE_UNOWNED_BUTTONS, account_id, chat_id)
            if key != session.key:
                commit.then(self._sessions.forget, key)

    async def _erase_events(self, session: Session, item: InboxItem, keys: set[str], commit: Commit) -> None:
        """A message that came after the deletion was asked for begins the next conversation, so it stays."""
        behind = {other.id: other for other in (*session.arrivals, *session.waiting)}
        for other in behind.values():
            if isinstance(other.body, Task) and other.body.kind in ("note", "correction"):
                other.stopped = True  # what it tells of was said before the deletion
                inbox_table.discard(commit, other.id, _DROPPED)
        for key in keys:
            for id, state in await inbox_table.unfinished_in(self._store, key):
                # In a gateway, the open rows before this task have had their turns. With none running, they have not.
                is_left_over = not item.claimed and id != item.id and id not in behind
                if state == "dead" or is_left_over:
                    inbox_table.discard(commit, id, _DROPPED)
            commit.add(_DELETE_JOURNALS, key)

    async def _erase_replies(self, keys: set[str], commit: Commit, *, is_linked: bool) -> None:
        """Those that were made in these sessions, and those that others have made for their chats."""
        ids = []
        last = 0
        while rows := await outbox_table.unfinished_after(self._store, last, _PAGE):
            last = rows[-1][0]
            for id, account_id, chat_id, state, body in rows:
                reply = decoded(body)
                made_in = text_at(reply, "ctx", "session_key")
                # A linked session takes in the threads of its chats.
                thread_id = None if is_linked else text_at(reply, "to", "thread_id")
                is_for_chat = self._key_of(account_id, chat_id, thread_id) in keys
                # Another session's turn may be waiting for the answer to a notice, such as an approval's question.
                is_awaited = state == "open" and made_in and text_at(reply, "origin") == "notice"
                if made_in in keys or (is_for_chat and not is_awaited):
                    ids.append(id)
        for id in ids:
            outbox_table.erase(commit, id)
        for id in await outbox_table.ids_of_stray_files(self._store):
            outbox_table.delete_files(commit, id)
        if ids:
            commit.then(self._outbox.abandon, ids)
            self._store.announce(commit, ERASED_TOPIC)

    async def _erase_approvals(self, keys: set[str], commit: Commit) -> None:
        last = ""
        while rows := await self._store.query(_APPROVALS, last):
            last = rows[-1][0]
            for id, request in rows:
                if text_at(decoded(request), "session_key") in keys:
                    commit.add("DELETE FROM approvals WHERE id = ?", id)

    def _key_of(self, account_id: str, chat_id: str, thread_id: str | None) -> str:
        """A dead letter may name an account that is missing from the settings."""
        if account := self._accounts.get(account_id):
            chat_id = account.access.first_id.get(chat_id, chat_id)
        return session_key(account_id, chat_id, thread_id)

    def _chats_of(self, key: str) -> set[tuple[str, str]]:
        """The account and chat that a key names, under the chat's first id and its present one."""
        if key.startswith("@") or ":" not in key:
            return set()
        account_id, quoted_chat_id = key.split(":")[:2]
        chat_id = unquote(quoted_chat_id)
        account = self._accounts.get(account_id)
        moved_to = account.access.moved_to.get(chat_id) if account else None
        return {(account_id, chat_id), (account_id, moved_to or chat_id)}

"""Reading and writing the rows of the `jobs` table. Nothing here checks a job, or anyone's rights."""

from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from chatspan.core.store import Commit, Store
from chatspan.core.store import inbox as inbox_table
from chatspan.core.store.inbox import Task, add_task
from chatspan.sdk import Chat, Context, CronChanged, DeliveryStatus, Sender

from .entry import SELECT, Entry, Unreadable
from .times import now_ms

TOPIC = "jobs"
"""Announced when a due time has changed, or a background command was stopped."""

IS_IDLE = "NOT " + inbox_table.exists("jobs.run_id", "inbox.state = 'open'")
"""A condition on a row: its last run has ended."""
DELETE = "DELETE FROM jobs WHERE id = ?"
# `scheduled_at` is what the writer's clock said when it worked `due` out. It shows up a clock that was ahead.
_PUT = """INSERT INTO jobs (id, holder, spec, due, maker, scheduled_at) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id)
    DO UPDATE SET holder = excluded.holder, spec = excluded.spec, due = excluded.due, maker = excluded.maker,
        scheduled_at = excluded.scheduled_at"""
_SOONEST_FIRST = "ORDER BY due IS NULL, due, id"

Action = Literal["added", "updated", "removed", "started", "finished", "scheduled"]


class JobTable:
    """Each change is added to the caller's commit, together with the task that fires `cron_changed` for it.

    `has_listeners` says whether any plugin handles that hook. A command cannot know, so it always queues the task.
    """

    def __init__(self, store: Store, has_listeners: Callable[[], bool]) -> None:
        self._store = store
        self._has_listeners = has_listeners

    async def entries(self, holder: str | None) -> Sequence[Entry]:
        """The rows of one holder, or with `None` all rows, heartbeats and background commands included."""
        if holder is None:
            rows = await self._store.query(f"{SELECT} {_SOONEST_FIRST}")
        else:
            rows = await self._store.query(f"{SELECT} WHERE holder = ? {_SOONEST_FIRST}", holder)
        return [Entry.read(row) for row in rows]

    async def find(self, id: str, revision: int | None = None) -> Entry | None:
        """With a `revision`, a later job that has taken the id does not count."""
        if not id.isprintable():
            return None  # no job has such an id, and the database may refuse to compare it
        rows = await self._store.query(f"{SELECT} WHERE id = ?", id)
        entry = Entry.read(rows[0]) if rows else None
        if entry is None or revision is None:
            return entry
        if entry.revision != revision or isinstance(entry, Unreadable):
            return None
        return entry

    def put(self, commit: Commit, entry: Entry, action: Action) -> None:
        """Add the row, or replace the one with its id."""
        requester = entry.requester
        to = entry.job.to
        maker = None  # set only where there are roles to lose, so that the maker's messages can find the row
        if requester and requester.sender and requester.sender.roles and requester.chat and to:
            maker = member_key(to.account_id, requester.chat, requester.sender)
        commit.add(_PUT, entry.job.id, entry.holder, entry.spec, entry.due, maker, now_ms())
        self._store.announce(commit, TOPIC)
        self.emit(commit, entry, action, "scheduled")

    def edit(self, commit: Commit, entry: Entry, *, moved: bool) -> None:
        """Store a changed job. Its due time is written only if it has `moved`, as the timer may be advancing it."""
        commit.add("UPDATE jobs SET spec = ? WHERE id = ?", entry.spec, entry.job.id)
        self.emit(commit, entry, "updated")
        if moved:
            commit.add("UPDATE jobs SET due = ?, scheduled_at = ? WHERE id = ?", entry.due, now_ms(), entry.job.id)
            self._store.announce(commit, TOPIC)
            self.emit(commit, entry, "scheduled")

    def drop(self, commit: Commit, entry: Entry) -> None:
        """Remove it, with the history of its runs."""
        commit.add(DELETE, entry.job.id)
        if entry.job.prompt or isinstance(entry, Unreadable):
            add_task(self._store, commit, entry.session_key, Task("delete"))
        self.emit(commit, entry, "removed")

    def emit(
        self,
        commit: Commit,
        entry: Entry,
        *actions: Action,
        status: DeliveryStatus | None = None,
        once: str | None = None,
    ) -> None:
        """Have `cron_changed` fire after this commit. One session holds all such tasks, which keeps their order.

        Of several calls with the same `once`, from whichever nodes, only the first counts.
        """
        emitted = [action for action in actions if action != "scheduled" or entry.due]
        if emitted and self._has_listeners() and entry.kind == "cron":
            events = [CronChanged(action, entry.job, status) for action in emitted]
            task = Task("cron_changed", Context(job_id=entry.job.id), data={"events": events})
            add_task(self._store, commit, "@cron:", task, once)


def member_key(account_id: str, chat: Chat, sender: Sender) -> str:
    """A person within the outermost place around a chat, such as its server, where roles are given."""
    return msgspec.json.encode((account_id, (chat.id, *chat.parent_ids)[-1], sender.id)).decode()

"""A row of the inbox. All that happens in a session is one: a chat's event, or a task from the gateway."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING, Any

import msgspec

from chatspan.core.base import clock
from chatspan.core.base.checks import MALFORMED
from chatspan.core.base.trace import Trace
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Batch, Commit, Row, Store
from chatspan.sdk import Address, Context, InboundEvent, Record

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account
    from chatspan.core.app.runtime import Runtime

    from .commands import Command

log = logging.getLogger("chatspan")

MAX_ATTEMPTS = 5
CLAIMED_COLUMNS = "id, account_id, session_key, claims, attempt, stored_at, retried_at, body"

ADD = Batch(
    """INSERT INTO inbox (id, account_id, chat_id, event_id, message_id, session_key, holder, claims, body, stored_at)
    VALUES {rows} ON CONFLICT DO NOTHING""",
    "(?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
    present=Batch("SELECT id FROM inbox WHERE id IN ({rows})"),
)
_DONE = Batch(
    """WITH new (id, outcome, trace) AS (VALUES {rows})
    UPDATE inbox SET state = 'done', body = NULL, outcome = new.outcome, trace = new.trace
    FROM new WHERE inbox.id = new.id""",
    "(CAST(? AS BIGINT), CAST(? AS TEXT), CAST(? AS BLOB))",
)
_DEAD = "UPDATE inbox SET state = 'dead', outcome = ?, trace = ? WHERE id = ?"
_ATTEMPT = "UPDATE inbox SET attempt = ? WHERE id = ?"

_encode = msgspec.json.Encoder().encode


class Task(Record):
    """Work for a session that no chat sent. `Runtime.task_kinds` says who does each kind."""

    kind: str
    ctx: Context = Context()
    """The facts that its context starts from."""
    text: str = ""
    data: dict[str, Any] = {}


def add_task(store: Store, commit: Commit, session_key: str, task: Task, once: str | None = None) -> int:
    """Queue a task, from any process, for whichever gateway has the session. A repeated `once` adds nothing."""
    id = store.ids.next()
    body = _encode(task.replace(ctx=task.ctx.replace(host=None, plugin_id=None)))
    commit.add(ADD, id, "", session_key, once or str(id), None, session_key, "", 0, body, clock.stamp())
    store.announce(commit, "inbox")
    return id


def context_of(account: "Account", event: InboundEvent, scope: Scope, **run: Any) -> Context:
    return Context(
        channel=account.channel.name,
        account_id=account.id,
        chat=event.chat,
        thread_id=event.thread_id,
        message_id=event.message_id,
        sender=event.sender,
        is_owner=event.sender.id in account.access.owners,
        reply_to=event.reply_to,
        address=Address(account.id, event.chat.id, event.thread_id),
        trace_id=scope.trace.trace_id,
        span_id=scope.trace.root_span_id,
        host=scope,
        **run,
    )


class InboxItem:
    """An unfinished row, in memory."""

    ctx: Context
    retried = False
    """An operator has queued it again, so its age does not count."""
    unreadable: str | None = None
    """Why its stored body could not be decoded. `body` is then a placeholder."""
    ended = False
    """Its session has let go of it."""

    def __init__(
        self, runtime: "Runtime", id: int, account_id: str, session_key: str, body: InboundEvent | Task, at: float
    ) -> None:
        self.id, self.account_id, self.session_key, self.body = id, account_id, session_key, body
        self.scope = Scope(runtime, Trace(id), str(id))
        self.arrived = time.monotonic()
        self.written_at = (body.sent_at if isinstance(body, InboundEvent) else None) or at
        """By the platform's clock, or else when it was stored."""
        self.attempt, self._counted, self.recovered, self.stopped = 1, True, False, False
        self.control: asyncio.Future[str] | None = None
        """The answer to a command that was acted on at once."""
        self.command: tuple[Command, str] | None = None
        """A command that waits in line with the turns, and its arguments."""
        self.merged: tuple[InboxItem, ...] = ()
        """Other rows that are handled as part of this one."""

    @classmethod
    def claimed(cls, runtime: "Runtime", row: Row) -> "InboxItem":
        """From `CLAIMED_COLUMNS` of a row that another process stored or left unfinished."""
        id, account_id, session_key, claims, attempt, stored_at, retried_at, body = row
        unreadable = None
        try:
            decoded: InboundEvent | Task = msgspec.json.decode(body, type=InboundEvent if account_id else Task)
        except MALFORMED as error:
            decoded = Task("unreadable")
            unreadable = runtime.secrets.storable(error)[:300]
        work = cls(runtime, id, account_id, session_key, decoded, stored_at or time.time())
        work.retried = retried_at is not None
        work.unreadable = unreadable
        if claims > 1:
            work.attempt, work.recovered, work._counted = attempt + 1, True, False
            work.scope.trace.add("inbox", "recovered", f"attempt {work.attempt}")
        return work

    def context(self, session_id: str | None = None) -> Context:
        """Its context, from the event as it stands now."""
        runtime, body = self.scope.runtime, self.body
        run = {
            "session_key": self.session_key,
            "session_id": session_id,
            "run_id": str(self.id),
            "attempt": self.attempt,
        }
        if isinstance(body, Task):
            return self.scope.context(body.ctx, **run)
        agent_id = self.scope.setup.agent_for(self.account_id, body)
        return context_of(runtime.accounts[self.account_id], body, self.scope, agent_id=agent_id, trigger="user", **run)

    async def is_too_old(self) -> bool:
        deadline = self.written_at + self.scope.runtime.setup.config.limits.max_age_hours * 3600
        return time.time() > deadline and not self.retried and await clock.has_passed(deadline)

    def lost_access(self) -> str | None:
        """Its outcome, if its sender or chat was shut out while it waited."""
        account = self.scope.runtime.accounts.get(self.account_id)
        reason = account.access.refusal(self.body) if account and isinstance(self.body, InboundEvent) else None
        return reason and f"refused: no longer admitted ({reason})"

    async def count_attempt(self) -> None:
        """Store that this attempt has begun. A row that only waited through a crash is not blamed for it."""
        if not self._counted:
            self._counted = True
            await self.scope.runtime.store.write(_ATTEMPT, self.attempt, self.id)

    def spare_last_attempt(self) -> None:
        """Take the count back, while a crash would be another's doing."""
        if self.attempt == MAX_ATTEMPTS and self._counted:
            self._counted = False
            self.scope.runtime.store.write(_ATTEMPT, self.attempt - 1, self.id)

    def finish(self, commit: Commit, outcome: str, *, dead: bool = False) -> Commit:
        """End the row with this commit. A dead letter keeps its content; any other leaves a tombstone."""
        for other in self.merged:
            other.scope.trace.add("inbox", "merged", str(self.id))
            other.finish(commit, outcome, dead=dead)
        steps = _encode(self.scope.trace.steps)
        if dead:
            log.error("Event %s in %s is a dead letter: %s", self.id, self.session_key, outcome)
            commit.add(_DEAD, outcome, steps, self.id)
        else:
            commit.add(_DONE, self.id, outcome, steps)
        return commit.then(self.scope.runtime.sessions.finished, self, outcome)

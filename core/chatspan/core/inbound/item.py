"""A row of the inbox, in memory. All that happens in a session is one: a chat's event, or a task from the gateway."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator

from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit, Store
from chatspan.core.store import inbox as inbox_table
from chatspan.core.store.inbox import Task
from chatspan.sdk import Address, Context, InboundEvent

log = logging.getLogger("chatspan")

MAX_ATTEMPTS = 5
"""A row during whose handling the process has died this many times becomes a dead letter."""


def context_of(account: Account, event: InboundEvent, scope: Scope, **run: object) -> Context:
    """The context of an event. `run` has further fields of `Context`, for an event that has a session."""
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
        **run,  # type: ignore[arg-type]
    )


class InboxItem:
    """An unfinished row that this process holds. The defaults here are those of a new event's first attempt."""

    ctx: Context
    """Set at intake."""
    attempt = 1
    recovered = False
    """An earlier process held it, and died or stopped."""
    claimed = True
    """A gateway holds it. Only a command that does a task itself, while no gateway runs, takes a row unclaimed."""
    retried = False
    """An operator has queued it again, so its age does not count."""
    unreadable: str | None = None
    """Why its stored body could not be decoded. `body` is then a placeholder."""
    stopped = False
    """A stop came before its turn. It still gets that turn, which ends it without asking the agent."""
    ended = False
    """Its session has let go of it."""
    is_command = False
    """It is a command that waits in line with the turns, such as `/new`."""
    control: asyncio.Future[str] | None = None
    """The answer to a `/stop` or `/approve`, which was acted on as it arrived."""
    merged: tuple["InboxItem", ...] = ()
    """Other rows that end together with this one, such as the further pieces of an album."""
    _attempt_is_stored = True

    def __init__(
        self,
        id: int,
        account_id: str,
        session_key: str,
        body: InboundEvent | Task,
        stored_at: float,
        scope: Scope,
        accounts: Accounts,
        on_end: Callable[["InboxItem", Outcome], None],
    ) -> None:
        self.id = id
        self.account_id = account_id
        """Empty for a task."""
        self.session_key = session_key
        self.body = body
        self.scope = scope
        self.arrived = time.monotonic()
        sent_at = body.sent_at if isinstance(body, InboundEvent) else None
        self.written_at = sent_at or stored_at
        """By the platform's clock, or else when it was stored."""
        self._accounts = accounts
        self._on_end = on_end

    def events(self) -> Iterator[InboundEvent]:
        """Its own event, and those of the pieces that were merged into it."""
        if isinstance(self.body, InboundEvent):
            yield self.body
        for other in self.merged:
            yield from other.events()

    def context(self, session_id: str | None = None) -> Context:
        """Its context, from the event as it stands now."""
        body = self.body
        if isinstance(body, Task):
            return self.scope.context(
                body.ctx, session_key=self.session_key, session_id=session_id, run_id=str(self.id), attempt=self.attempt
            )
        return context_of(
            self._accounts[self.account_id],
            body,
            self.scope,
            agent_id=self.scope.registry.config.agent_for(self.account_id, body),
            trigger="user",
            session_key=self.session_key,
            session_id=session_id,
            run_id=str(self.id),
            attempt=self.attempt,
        )

    def lost_access(self) -> Outcome | None:
        """Its outcome, if its sender or chat was shut out while it waited."""
        account = self._accounts.get(self.account_id)
        if account is None or isinstance(self.body, Task):
            return None
        refusal = account.access.refusal(self.body)
        return Outcome(Code.ACCESS_LOST, detail=str(refusal)) if refusal else None

    def mark_recovered(self, earlier_attempts: int) -> None:
        self.recovered = True
        self.attempt = earlier_attempts + 1
        self._attempt_is_stored = False
        self.scope.trace.add("inbox", "recovered", f"attempt {self.attempt}")

    async def count_attempt(self, store: Store) -> None:
        """Store that this attempt has begun. Until then a crash is not held against the row, since it only waited."""
        if not self._attempt_is_stored:
            self._attempt_is_stored = True
            await inbox_table.set_attempt(store, self.id, self.attempt)

    def uncount_last_attempt(self, store: Store) -> None:
        """Do not count the last attempt while it waits for approval: a crash then is not this message's fault."""
        if self.attempt == MAX_ATTEMPTS and self._attempt_is_stored:
            self._attempt_is_stored = False
            inbox_table.set_attempt(store, self.id, self.attempt - 1)

    def finish(self, commit: Commit, outcome: Outcome, *, dead: bool = False) -> Commit:
        """End the row with this commit. A dead letter keeps its content; any other leaves a tombstone."""
        for other in self.merged:
            other.scope.trace.add("inbox", "merged", str(self.id))
            other.finish(commit, outcome, dead=dead)
        if dead:
            log.error("Event %s in %s is a dead letter: %s", self.id, self.session_key, outcome)
        inbox_table.finish(commit, self.id, outcome, self.scope.trace.steps, dead=dead)
        return commit.then(self._on_end, self, outcome)

    def abandon(self, outcome: Outcome) -> None:
        """Let go of the row without a commit. It stays open in the store, for the next start."""
        self._on_end(self, outcome)
        for other in self.merged:
            other.abandon(outcome)

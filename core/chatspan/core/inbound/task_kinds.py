"""Who does each kind of task. Higher layers register their own kinds here."""

import logging
from collections.abc import Awaitable, Callable

from chatspan.core.base.outcomes import Outcome
from chatspan.core.store import Commit
from chatspan.core.store.inbox import Task
from chatspan.core.store.journal import Journal

from .item import InboxItem
from .session import Session

log = logging.getLogger("chatspan")

TaskHandler = Callable[[Session, InboxItem, Task, Journal], Awaitable[None]]
"""Does a task in its session's turn, and finishes its row."""
DeadLetterHandler = Callable[[InboxItem, Task, Commit, Outcome], Awaitable[None]]
"""Tells whoever awaits a task's end, with the commit that makes a dead letter of it."""


class TaskKinds:
    def __init__(self) -> None:
        self._handlers: dict[str, TaskHandler] = {}
        self._dead_letter_handlers: dict[str, DeadLetterHandler] = {}

    def __contains__(self, kind: str) -> bool:
        return kind in self._handlers

    def register(self, kind: str, handler: TaskHandler, on_dead_letter: DeadLetterHandler | None = None) -> None:
        self._handlers[kind] = handler
        if on_dead_letter:
            self._dead_letter_handlers[kind] = on_dead_letter

    async def handle(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        await self._handlers[task.kind](session, item, task, journal)

    async def report_dead_letter(self, item: InboxItem, task: Task, commit: Commit, outcome: Outcome) -> None:
        if handler := self._dead_letter_handlers.get(task.kind):
            try:
                await handler(item, task, commit, outcome)
            except Exception:
                log.exception("The end of task %s could not be reported", item.id)

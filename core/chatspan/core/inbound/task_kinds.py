"""Who does each kind of task. Higher layers register their own kinds here."""

import logging
from collections.abc import Awaitable, Callable, Iterable

from chatspan.core.base.outcomes import Code, Outcome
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
IntakeHandler = Callable[[Session, Task], Awaitable[None]]
"""Runs as the task is taken in. The session's later rows wait until it returns."""
Eraser = Callable[[set[str], Commit], Awaitable[Iterable[str]]]
"""For a deletion: erases what a layer has stored for the sessions with these keys, and returns more to erase."""


async def finish_task(item: InboxItem, task: Task, commit: Commit) -> None:
    await item.finish(commit, Outcome(Code.TASK, detail=task.kind)).apply()


class TaskKinds:
    def __init__(self) -> None:
        self._handlers: dict[str, TaskHandler] = {}
        self._dead_letter_handlers: dict[str, DeadLetterHandler] = {}
        self._intake_handlers: dict[str, IntakeHandler] = {}

    def __contains__(self, kind: str) -> bool:
        return kind in self._handlers

    def register(
        self,
        kind: str,
        handler: TaskHandler,
        on_dead_letter: DeadLetterHandler | None = None,
        at_intake: IntakeHandler | None = None,
    ) -> None:
        self._handlers[kind] = handler
        if on_dead_letter:
            self._dead_letter_handlers[kind] = on_dead_letter
        if at_intake:
            self._intake_handlers[kind] = at_intake

    async def take_in(self, session: Session, task: Task) -> None:
        if handler := self._intake_handlers.get(task.kind):
            await handler(session, task)

    async def handle(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        await self._handlers[task.kind](session, item, task, journal)

    async def report_dead_letter(self, item: InboxItem, task: Task, commit: Commit, outcome: Outcome) -> None:
        if handler := self._dead_letter_handlers.get(task.kind):
            try:
                await handler(item, task, commit, outcome)
            except Exception:
                log.exception("The end of task %s could not be reported", item.id)

"""The tasks by which an operator, a job or the outbox changes a session. Each runs in that session's turn."""

from chatspan.core.agent.history import corrections
from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.store import Commit, Store
from chatspan.core.store.inbox import Task
from chatspan.core.store.journal import Journal

from .erasure import Erasure
from .item import InboxItem
from .moving import MOVE_IN, MOVE_OUT, Moves
from .session import Session
from .task_kinds import TaskKinds


class SessionTasks:
    def __init__(self, store: Store, lifecycle: Lifecycle, moves: Moves, erasure: Erasure) -> None:
        self._store = store
        self._lifecycle = lifecycle
        self._moves = moves
        self._erasure = erasure

    def register(self, kinds: TaskKinds) -> None:
        kinds.register("reset", self._reset)
        kinds.register("delete", self._delete)
        kinds.register("scrub", self._scrub)
        kinds.register("stop", self._stop)
        kinds.register("note", self._note)
        kinds.register("correction", self._correct)
        kinds.register(MOVE_OUT, self._move_out)
        kinds.register(MOVE_IN, self._move_in)

    async def _reset(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        commit = self._store.commit()
        await self._lifecycle.end(session, item.ctx, commit, "reset")
        await _finish(item, task, commit)

    async def _delete(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """An operator's deletion erases everything. That of a finished job or subagent keeps its dead letters."""
        commit = self._store.commit()
        erases = task.data.get("dead_letters")
        if erases:  # it comes first, so that what plugins send as the session ends is still delivered
            await self._erasure.erase(session, item, task, commit)
        await self._lifecycle.end(session, item.ctx, commit, "deleted")
        await _finish(item, task, commit)
        if erases and self._store.serving:  # the command that would do this may have been interrupted
            await self._store.purge_deleted()

    async def _scrub(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """Clear the store's files after a deletion for which the command did not wait."""
        from chatspan.core.store.scrubbing import scrub

        await scrub(self._store)
        await _finish(item, task, self._store.commit())

    async def _stop(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """`Controls` acted on it as it arrived."""
        await _finish(item, task, self._store.commit())

    async def _note(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """Put into the history what another session, such as a job's, has said in this chat."""
        commit = self._store.commit()
        if not item.stopped:
            await self._lifecycle.add_note(session, item, commit, task.text)
        await _finish(item, task, commit)

    async def _correct(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """The task's text is what has arrived in the chat, and its `before` is what the history was told."""
        commit = self._store.commit()
        if not item.stopped:
            await corrections.correct(session, item, commit, task.data["before"], task.text)
        await _finish(item, task, commit)

    async def _move_out(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        commit = self._store.commit()
        await self._moves.move_out(session, item.id, task, commit)
        await _finish(item, task, commit)

    async def _move_in(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        commit = self._store.commit()
        await self._moves.move_in(session, task.data["moves"], commit)
        await _finish(item, task, commit)


async def _finish(item: InboxItem, task: Task, commit: Commit) -> None:
    await item.finish(commit, Outcome(Code.TASK, detail=task.kind)).apply()

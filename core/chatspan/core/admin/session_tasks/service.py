"""The handlers of this package's tasks, and their registration with the kernel."""

from collections.abc import Sequence

from chatspan.core.accounts.account import Accounts
from chatspan.core.accounts.session_keys import SessionKeys
from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.base.progress import Shutdown
from chatspan.core.base.redaction import Secrets
from chatspan.core.inbound.intake import LinkedEventListener
from chatspan.core.inbound.item import InboxItem
from chatspan.core.inbound.session import Session
from chatspan.core.inbound.sessions import Sessions
from chatspan.core.inbound.task_kinds import Eraser, TaskKinds, finish_task
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.store import Store
from chatspan.core.store.inbox import Task
from chatspan.core.store.journal import Journal

from .erasure import Erasure
from .links import Links
from .moving import MOVE_IN, MOVE_OUT, Moves


class SessionTasks:
    """Building it registers it. Whoever puts settings in force must also call `links.follow_settings`."""

    def __init__(
        self,
        *,
        store: Store,
        secrets: Secrets,
        shutdown: Shutdown,
        accounts: Accounts,
        session_keys: SessionKeys,
        outbox: Outbox,
        lifecycle: Lifecycle,
        sessions: Sessions,
        erasers: Sequence[Eraser],
        task_kinds: TaskKinds,
        on_linked_event: list[LinkedEventListener],
    ) -> None:
        self._store = store
        self._lifecycle = lifecycle
        self._moves = Moves(store, lifecycle, shutdown)
        self._erasure = Erasure(store, accounts, sessions, outbox, erasers)
        self.links = Links(store, accounts, session_keys, secrets, self._moves)
        on_linked_event.append(self.links.catch_up)
        task_kinds.register("reset", self._reset)
        task_kinds.register("delete", self._delete)
        task_kinds.register("scrub", self._scrub)
        task_kinds.register(MOVE_OUT, self._move_out)
        task_kinds.register(MOVE_IN, self._move_in, at_intake=self._await_moves)

    async def _reset(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        commit = self._store.commit()
        await self._lifecycle.end(session, item.ctx, commit, "reset")
        await finish_task(item, task, commit)

    async def _delete(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """An operator's deletion erases everything. That of a finished job or subagent keeps its dead letters."""
        commit = self._store.commit()
        erases = task.data.get("dead_letters")
        if erases:  # it comes first, so that what plugins send as the session ends is still delivered
            await self._erasure.erase(session, item, task, commit)
        await self._lifecycle.end(session, item.ctx, commit, "deleted")
        await finish_task(item, task, commit)
        if erases and self._store.serving:  # the command that would do this may have been interrupted
            await self._store.purge_deleted()

    async def _scrub(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """Clear the store's files after a deletion for which the command did not wait."""
        from chatspan.core.store.scrubbing import scrub

        await scrub(self._store)
        await finish_task(item, task, self._store.commit())

    async def _move_out(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        commit = self._store.commit()
        await self._moves.move_out(session, item.id, task, commit)
        await finish_task(item, task, commit)

    async def _move_in(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        commit = self._store.commit()
        await self._moves.move_in(session, task.data["moves"], commit)
        await finish_task(item, task, commit)

    async def _await_moves(self, session: Session, task: Task) -> None:
        await self._moves.await_arrival(session, task.data["moves"])

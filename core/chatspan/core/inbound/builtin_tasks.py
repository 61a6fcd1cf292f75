"""The kernel's own tasks: those that keep a history in line with what its chat has been sent, and a stop."""

from chatspan.core.agent.history import corrections
from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.store import Store
from chatspan.core.store.inbox import Task
from chatspan.core.store.journal import Journal

from .item import InboxItem
from .session import Session
from .task_kinds import TaskKinds, finish_task


def register_builtin_tasks(kinds: TaskKinds, store: Store, lifecycle: Lifecycle) -> None:
    """An erasure marks the notes and corrections in line behind it as stopped, so that they bring no words back."""

    async def note(session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """Put into the history what another session, such as a job's, has said in this chat."""
        commit = store.commit()
        if not item.stopped:
            await lifecycle.add_note(session, item, commit, task.text)
        await finish_task(item, task, commit)

    async def correct(session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """The task's text is what has arrived in the chat, and its `before` is what the history was told."""
        commit = store.commit()
        if not item.stopped:
            await corrections.correct(session, item, commit, task.data["before"], task.text)
        await finish_task(item, task, commit)

    async def stop(session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """It acted as it arrived, so only its row is left to finish."""
        await finish_task(item, task, store.commit())

    kinds.register("stop", stop)
    kinds.register("note", note)
    kinds.register("correction", correct)

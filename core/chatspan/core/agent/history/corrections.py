"""Keeping a history in line with what the chat really got.

A reply enters the history in the commit that puts it in the outbox, before it is sent. If it then arrives only in part,
never, or late, a task of its session puts that right.
"""

from typing import TYPE_CHECKING

from chatspan.core.store import Commit
from chatspan.sdk import Message

from .recent import History
from .writing import fit_for_history

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.inbound.item import InboxItem, Task
    from chatspan.core.inbound.session import Session
    from chatspan.core.outbound.item import OutboxItem
    from chatspan.core.store.journal import Journal


def ask_for_correction(runtime: "Runtime", commit: Commit, parcel: "OutboxItem", before: str, delivered: str) -> None:
    from chatspan.core.inbound.item import Task, add_task
    from chatspan.core.schedule.runs import session_at

    keys = {parcel.history_key}
    if parcel.ctx.trigger not in (None, "user"):  # it was noted in the history of the chat that it went to
        keys.add(session_at(runtime, parcel.to))
    for key in filter(None, keys):
        add_task(runtime.store, commit, key, Task("correction", parcel.ctx, delivered, {"before": before}))


async def correct(session: "Session", work: "InboxItem", task: "Task", journal: "Journal") -> None:
    """The task's text is what has arrived, and its `before` is what the history was told."""
    history, commit = session.history, session.runtime.store.commit()
    record = await history.load()

    async def as_kept(text: str) -> str:
        kept = await fit_for_history(work.scope, work.ctx, [Message("assistant", text)]) if text else ()
        return kept[0].content if kept else ""

    before, delivered = task.data["before"], await as_kept(task.text)
    if before:
        # `before_message_write` may have changed it on its way in.
        if not _replace(history, commit, before, delivered):
            _replace(history, commit, await as_kept(before), delivered)
    elif delivered and record.started_at:  # a session that has been reset since does not get it
        history.add(commit, [Message("assistant", delivered)])
    if commit.writes:
        history.save(commit)
    await work.finish(commit, task.kind).apply()


def _replace(history: History, commit: Commit, old: str, new: str) -> bool:
    """In the latest reply that is `old`, or has it among its payloads, which blank lines set apart."""
    for turn in reversed(history.turns if old else ()):
        for index, message in enumerate(turn.messages):
            padded = f"\n\n{message.content}\n\n"
            if message.role == "assistant" and not message.tool_calls and f"\n\n{old}\n\n" in padded:
                content = padded.replace(f"\n\n{old}\n\n", f"\n\n{new}\n\n" if new else "\n\n", 1)[2:-2]
                changed = (message.replace(content=content),) if content else ()
                history.rewrite(commit, turn, (*turn.messages[:index], *changed, *turn.messages[index + 1 :]))
                return True
    return False

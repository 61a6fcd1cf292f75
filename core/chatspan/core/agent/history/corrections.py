"""Keeping a history in line with what the chat really got.

A reply enters the history in the commit that puts it in the outbox, before it is sent. If it then arrives only in part,
never, or late, the outbox queues a task in its session, which puts that right.
"""

from chatspan.core.agent.ports import Item, SessionState
from chatspan.core.store import Commit
from chatspan.sdk import Message

from .recent import History
from .writing import fit_for_history


async def correct(session: SessionState, item: Item, commit: Commit, before: str, delivered: str) -> None:
    """`before` is what the history was told, and `delivered` is what has arrived."""
    history = session.history
    record = await history.load()

    async def as_kept(text: str) -> str:
        kept = await fit_for_history(item.scope, item.ctx, [Message("assistant", text)]) if text else ()
        return kept[0].content if kept else ""

    delivered = await as_kept(delivered)
    if before:
        # `before_message_write` may have changed it on its way in.
        changed = _replace(history, commit, before, delivered)
        changed = changed or _replace(history, commit, await as_kept(before), delivered)
    else:
        changed = bool(delivered and record.started_at)  # a session that has been reset since does not get it
        if changed:
            history.add(commit, [Message("assistant", delivered)])
    if changed:
        history.save(commit)


def _replace(history: History, commit: Commit, old: str, new: str) -> bool:
    """In the latest reply that is `old`, or has it among its payloads, which blank lines set apart."""
    if not old:
        return False
    for turn in reversed(history.turns):
        for index, message in enumerate(turn.messages):
            padded = f"\n\n{message.content}\n\n"
            if message.role == "assistant" and not message.tool_calls and f"\n\n{old}\n\n" in padded:
                content = padded.replace(f"\n\n{old}\n\n", f"\n\n{new}\n\n" if new else "\n\n", 1)[2:-2]
                changed = (message.replace(content=content),) if content else ()
                history.rewrite(commit, turn, (*turn.messages[:index], *changed, *turn.messages[index + 1 :]))
                return True
    return False

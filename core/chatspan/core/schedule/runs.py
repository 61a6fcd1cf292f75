"""What all runs without a message share: how they begin and end, and where their words are kept."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from chatspan.core.agent.run import Run
from chatspan.core.inbound.inbox import session_key
from chatspan.core.inbound.item import InboxItem, Task, add_task
from chatspan.core.outbound.dispatch import Sent
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit
from chatspan.core.store.journal import Journal
from chatspan.sdk import Address, Context, Origin, Requester, Trigger, hooks

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.inbound.session import Session

MAY_BE_SILENT = "If there is nothing worth saying, answer NO_REPLY and nothing else."
_MARKERS = ("NO_REPLY", "HEARTBEAT_OK")
_AROUND_MARKERS = "*_`\"'.!"
"""Models put a marker in bold, in quotes or before a full stop."""


def facts(
    runtime: "Runtime", trigger: Trigger, to: Address | None, agent_id: str | None, requester: Requester | None
) -> Context:
    account = runtime.accounts.get(to.account_id) if to else None
    return Context(
        channel=account.channel.name if account else None,
        account_id=to.account_id if to else None,
        address=to,
        agent_id=agent_id or "default",
        trigger=trigger,
        requester=requester,
    )


def begin(session: "Session", work: InboxItem, journal: Journal, origin: Origin, prompt: str) -> Run:
    assert isinstance(work.body, Task)
    work.body = work.body.replace(text=prompt)
    return Run(session, work, journal, origin)


def drop_silence(run: Run) -> None:
    """An answer that is only a marker is silence. Any other is sent, without a marker at its end."""
    reply = run.reply
    if reply is None:
        return
    text = _without_last_markers(reply.text)
    if text == reply.text:
        return
    if run.last_words and not _without_last_markers(run.last_words):
        text = ""  # all before the marker was written beside tool calls, such as "Let me check."
    if reply.media or (text and not run.scope.setup.config.cron.silence_on_trailing_marker):
        run.reply = reply.replace(text=text)
    else:
        run.reply = None
        run.outcome = "silent"


def _without_last_markers(text: str) -> str:
    words = text.split()
    end = len(text)
    while words and words[-1].strip(_AROUND_MARKERS) in _MARKERS:
        end = text.rindex(words.pop(), 0, end)
    return text if end == len(text) else text[:end].rstrip()


def problem_of(run: Run) -> str | None:
    """Why it has failed, was stopped or was blocked."""
    return run.outcome if run.blocked else run.error or run.stopped


async def conclude(run: Run, also: Callable[[Commit, Sent | None], object] | None = None) -> None:
    ctx = run.ctx
    runtime = run.scope.runtime

    def before_commit(commit: Commit, sent: Sent | None) -> None:
        if (account := runtime.accounts.get(ctx.account_id or "")) and (maker := ctx.on_behalf_of):
            runtime.sender_limits.spend(commit, account, maker.id, run.model.tokens_spent)
        if sent:
            note(ctx, commit, sent)
        if also:
            also(commit, sent)

    await run.conclude(runtime.store.commit(), before_commit)


def note(ctx: Context, commit: Commit, sent: Sent, once: str | None = None) -> None:
    """Put what was sent, as the hooks left it, into the history of the chat that it went to."""
    runtime = Scope.of(ctx).runtime
    to = sent.message.to
    if sent.delivery_ids and (text := sent.text()) and (key := session_at(runtime, to)) != ctx.session_key:
        source = facts(runtime, ctx.trigger or "cron", to, ctx.agent_id, None).replace(job_id=ctx.job_id)
        add_task(runtime.store, commit, key, Task("note", source, text), once)


def session_at(runtime: "Runtime", to: Address) -> str:
    """The session that an answer from this address would join."""
    account = runtime.accounts.get(to.account_id)
    if account is None:
        return session_key(to.account_id, to.chat_id, to.thread_id)
    for member, person in runtime.setup.links.items():
        account_id, _, sender_id = member.partition(":")
        if account_id == account.id and account.access.direct_chats.get(sender_id, sender_id) == to.chat_id:
            return f"@{person}"
    return session_key(account.id, account.access.first_id.get(to.chat_id, to.chat_id), to.thread_id)


async def fire_hook(session: "Session", work: InboxItem, task: Task, journal: Journal) -> None:
    """Fire the hook that the task is named for. Stored with the change that it tells of, no crash loses it."""
    hook: Any = hooks.find(task.kind)
    for event in task.data["events"]:
        await work.scope.observe(hook, msgspec.convert(event, hook.event), work.scope.context(task.ctx))
    await work.finish(session.runtime.store.commit(), task.kind).apply()


async def skip(work: InboxItem, journal: Journal, why: str, commit: Commit | None = None) -> None:
    commit = commit or work.scope.runtime.store.commit()
    journal.clear(commit)
    await work.finish(commit, f"skipped: {why}").apply()

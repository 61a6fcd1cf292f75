"""What all runs without a message share: whose rights they have, and where their words are kept."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from chatspan.core.agent.journal import Journal
from chatspan.core.agent.prompt import as_text
from chatspan.core.agent.run import Run
from chatspan.core.inbound.inbox import session_key
from chatspan.core.inbound.work import Task, Work, add_task
from chatspan.core.outbound.dispatch import Sent
from chatspan.core.scope import Scope
from chatspan.core.store import Commit
from chatspan.sdk import Address, Context, Origin, Requester, Trigger, hooks

if TYPE_CHECKING:
    from chatspan.core.inbound.session import Session
    from chatspan.core.runtime import Runtime

MAY_BE_SILENT = "If there is nothing worth saying, answer NO_REPLY and nothing else."
OVER_ALLOWANCE = "its maker has used the day's tokens"
_SILENCE = ("NO_REPLY", "HEARTBEAT_OK")


def need_gateway(runtime: "Runtime") -> None:
    if runtime.one_shot:
        raise ValueError("nothing can run in the background here; that needs `chatspan run`")


def requester_of(ctx: Context) -> Requester:
    """The rights of this context, to hand on to a later run."""
    scope = Scope.of(ctx)
    need_gateway(scope.runtime)
    session = scope.runtime.sessions.busy.get(ctx.session_key or "")
    run = session.run if session else None
    if run and run.ctx.run_id == ctx.run_id and run.tools is not None:
        tools = tuple(spec.name for spec in run.tools)
    else:
        agent_id = ctx.agent_id or "default"
        agent = scope.setup.agents.get(agent_id)
        tools = tuple(agent.toolbox.offered(ctx.replace(agent_id=agent_id))) if agent else ()
    first = Requester(sender=ctx.sender, chat=ctx.chat, thread_id=ctx.thread_id, session_key=ctx.session_key)
    return (ctx.requester or first).replace(tools=tools)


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


async def admit(work: Work, *, spends: bool = True) -> str | None:
    """Why the run may not start, going by today's rules. It also settles whether it is an owner's."""
    ctx, runtime = work.ctx, work.scope.runtime
    if spends and ctx.agent_id not in work.scope.setup.agents:
        return f'the agent "{ctx.agent_id}" is no longer configured'
    if not (ctx.requester and (maker := ctx.requester.sender) and ctx.requester.chat):
        return None
    account = runtime.accounts.get(ctx.account_id or "")
    if account is None or account.access.excludes(maker, ctx.requester.chat, ctx.requester.thread_id):
        return "its maker has lost access"
    work.ctx = ctx.replace(is_owner=maker.id in account.access.owners)
    if spends and not work.ctx.is_owner and await runtime.sender_limits.is_spent(account, maker.id):
        return OVER_ALLOWANCE
    return None


def begin(session: "Session", work: Work, journal: Journal, origin: Origin, prompt: str) -> Run:
    assert isinstance(work.body, Task)
    work.body = work.body.replace(text=as_text(prompt))
    return Run(session, work, journal, origin)


def drop_silence(run: Run) -> None:
    words = run.reply.text.rsplit(None, 1) if run.reply and not run.reply.media else ()
    if words and words[-1].strip("*_`\"'.!") in _SILENCE:
        run.reply, run.outcome = None, "silent"


def problem_of(run: Run) -> str | None:
    """Why it has failed, was stopped or was blocked."""
    return run.outcome if run.blocked else run.error or run.stopped


async def conclude(run: Run, also: Callable[[Commit, Sent | None], object] | None = None) -> None:
    ctx, runtime = run.ctx, run.scope.runtime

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
    runtime, to = Scope.of(ctx).runtime, sent.message.to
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


async def tell_plugins(session: "Session", work: Work, task: Task, journal: Journal) -> None:
    """Fire the hook that the task is named for. Stored with the change that it tells of, no crash loses it."""
    hook: Any = hooks.find(task.kind)
    for event in task.data["events"]:
        await work.scope.observe(hook, msgspec.convert(event, hook.event), work.scope.context(task.ctx))
    await work.finish(session.runtime.store.commit(), task.kind).apply()


async def skip(work: Work, journal: Journal, why: str, commit: Commit | None = None) -> None:
    commit = commit or work.scope.runtime.store.commit()
    journal.clear(commit)
    await work.finish(commit, f"skipped: {why}").apply()

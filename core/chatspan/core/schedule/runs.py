"""What all runs without a message share: how they begin and how they end."""

from collections.abc import Callable

from chatspan.core.accounts.account import Accounts
from chatspan.core.accounts.token_use import TokenUse
from chatspan.core.agent.run import Run
from chatspan.core.agent.runner import Runner
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.inbound.item import InboxItem
from chatspan.core.inbound.session import Session
from chatspan.core.outbound.guards import Sent
from chatspan.core.outbound.history_notes import HistoryNotes
from chatspan.core.store import Commit, Store
from chatspan.core.store.inbox import Task
from chatspan.core.store.journal import Journal
from chatspan.sdk import Address, Context, Origin, Requester, Trigger


class Runs:
    def __init__(
        self, store: Store, accounts: Accounts, runner: Runner, token_use: TokenUse, notes: HistoryNotes
    ) -> None:
        self._store = store
        self._accounts = accounts
        self._runner = runner
        self._token_use = token_use
        self._notes = notes

    def facts(self, trigger: Trigger, to: Address | None, agent_id: str | None, requester: Requester | None) -> Context:
        """What a task's context starts from."""
        account = self._accounts.get(to.account_id) if to else None
        return Context(
            channel=account.channel.name if account else None,
            account_id=to.account_id if to else None,
            address=to,
            agent_id=agent_id or "default",
            trigger=trigger,
            requester=requester,
        )

    def begin(self, session: Session, item: InboxItem, journal: Journal, origin: Origin, prompt: str) -> Run:
        """Make the run, without starting it."""
        assert isinstance(item.body, Task)
        item.body = item.body.replace(text=prompt)
        return self._runner.begin(session, item, journal, origin)

    async def answer(self, session: Session, run: Run) -> None:
        """Run the agent as the session's turn, which is what a stop reaches."""
        session.start_run(run)
        await run.answer()

    async def conclude(self, run: Run, also: Callable[[Commit, Sent | None], object] | None = None) -> None:
        """End the run in one commit, which also charges its maker, and holds whatever `also` adds.

        What it sends is noted in the history of the chat that it goes to, so that the agent there knows of it.
        """
        ctx = run.ctx

        def before_commit(commit: Commit, sent: Sent | None) -> None:
            account = self._accounts.get(ctx.account_id or "")
            maker = ctx.on_behalf_of
            if account and maker:
                self._token_use.spend(commit, account, maker.id, run.model.tokens_spent)
            if sent:
                self._notes.note(commit, ctx, sent)
            if also:
                also(commit, sent)

        await run.conclude(self._store.commit(), before_commit)

    async def skip(self, item: InboxItem, journal: Journal, why: str, commit: Commit | None = None) -> None:
        """End the task without a run. An attempt before a crash may have left a journal."""
        commit = commit or self._store.commit()
        journal.clear(commit)
        await item.finish(commit, Outcome(Code.SKIPPED, detail=why)).apply()


def problem_of(run: Run) -> str | None:
    """Why it has failed, was stopped or was blocked."""
    if run.blocked:
        return str(run.outcome)
    if run.error:
        return run.error
    return str(run.stopped) if run.stopped else None

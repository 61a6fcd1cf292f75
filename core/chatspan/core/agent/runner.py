"""The way into this layer: it begins each run, on the agents that are in force at that moment."""

from chatspan.core.accounts.account import Accounts
from chatspan.core.accounts.token_use import TokenUse
from chatspan.core.base.current import Current
from chatspan.core.base.tasks import Tasks
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.outbound.preview import Previews
from chatspan.core.plugins.state import Injections
from chatspan.core.store import Store
from chatspan.core.store.journal import Journal
from chatspan.sdk import Origin

from .agents import Agents
from .approvals import Approvals
from .compaction import Compactor
from .composing import Composer
from .history.lifecycle import Lifecycle
from .models.calls import ModelCalls, RawStream
from .models.traits import ModelTraits
from .ports import Item, RunSession
from .run import Run, RunSteps
from .steering import Steering


class Runner:
    def __init__(
        self,
        *,
        store: Store,
        agents: Current[Agents],
        accounts: Accounts,
        token_use: TokenUse,
        injections: Injections,
        dispatcher: Dispatcher,
        previews: Previews,
        lifecycle: Lifecycle,
        approvals: Approvals,
        turn_tasks: Tasks,
        raw_stream: RawStream | None,
    ) -> None:
        self._agents = agents
        self._accounts = accounts
        self._traits = ModelTraits(store)
        self._raw_stream = raw_stream
        composer = Composer(store, injections)
        self._steps = RunSteps(
            lifecycle=lifecycle,
            composer=composer,
            compactor=Compactor(store, lifecycle),
            steering=Steering(store, composer, dispatcher),
            approvals=approvals,
            previews=previews,
            dispatcher=dispatcher,
            injections=injections,
            token_use=token_use,
            turn_tasks=turn_tasks,
        )

    def begin(self, session: RunSession, item: Item, journal: Journal, origin: Origin = "agent") -> Run:
        """The run keeps these agents and providers to its end, even if a reload replaces them meanwhile."""
        agents = self._agents.value
        settings = agents.get(item.ctx.agent_id).settings
        model = ModelCalls(item.scope, settings, agents.providers, self._traits, self._raw_stream)
        account = self._accounts.get(item.ctx.account_id or "")
        return Run(session, item, journal, agents, model, account, origin, self._steps)

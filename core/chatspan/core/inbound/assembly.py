"""Builds this layer's objects and connects them, so that the layers above need not know them all."""

from dataclasses import dataclass
from functools import partial

from chatspan.core.accounts.account import Accounts
from chatspan.core.accounts.session_keys import SessionKeys
from chatspan.core.accounts.token_use import TokenUse
from chatspan.core.agent.approvals import Approvals
from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.agent.runner import Runner
from chatspan.core.base.current import Current
from chatspan.core.base.progress import Progress, Shutdown
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import BackgroundTasks, Tasks
from chatspan.core.config import Config
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.outbound.preview import Previews
from chatspan.core.plugins.scope import Scopes
from chatspan.core.store import Store

from .admission import Admission
from .arrivals import Arrivals
from .backlog import Backlog, LocalBacklog
from .builtin_tasks import register_builtin_tasks
from .commands import Command, Commands
from .expiry import Expiry
from .inbox import AccountInbox
from .intake import Intake, LinkedEventListener
from .limiter import TurnLimiter
from .limits import LocalCounter, MessageCounter, SenderLimits
from .loops import SessionLoops
from .pairing import Pairing
from .receivers import Receivers
from .rejections import Rejections
from .sessions import Sessions
from .settling import Settling
from .task_kinds import Eraser, TaskKinds
from .turns import Turns


@dataclass
class Inbound:
    """What the layers above use. Only `app` holds this; it hands each of them the pieces that it needs."""

    sessions: Sessions
    task_kinds: TaskKinds
    on_linked_event: list[LinkedEventListener]
    receivers: Receivers
    settling: Settling
    erasers: list[Eraser]
    backlog: Backlog


def assemble(
    *,
    store: Store,
    config: Current[Config],
    secrets: Secrets,
    progress: Progress,
    shutdown: Shutdown,
    receiving: Tasks,
    housekeeping: Tasks,
    turn_tasks: Tasks,
    background: BackgroundTasks,
    accounts: Accounts,
    session_keys: SessionKeys,
    token_use: TokenUse,
    scopes: Scopes,
    outbox: Outbox,
    dispatcher: Dispatcher,
    previews: Previews,
    runner: Runner,
    lifecycle: Lifecycle,
    approvals: Approvals,
    builtin_commands: tuple[Command, ...],
    holder: str,
    backlog: Backlog | None = None,
    counter: MessageCounter | None = None,
) -> Inbound:
    """`backlog` and `counter` are given when several nodes share the store. Each of `accounts` gets its inbox."""
    # What works on a session.
    task_kinds = TaskKinds()
    register_builtin_tasks(task_kinds, store, lifecycle)
    limiter = TurnLimiter(lambda: config.value.limits.concurrent_turns, approvals.parked_turns)
    rejections = Rejections(store, accounts, dispatcher, previews, task_kinds, turn_tasks)
    commands = Commands(builtin_commands, store, accounts, dispatcher)
    expiry = Expiry(store, lifecycle, progress)
    sender_limits = SenderLimits(counter or LocalCounter(), token_use)
    intake = Intake(store, accounts, dispatcher, commands, task_kinds, sender_limits, expiry, rejections)
    turns = Turns(store, accounts, runner, commands, task_kinds, expiry, rejections)
    loops = SessionLoops(store, intake, turns, rejections, limiter, turn_tasks, progress, shutdown)
    arrivals = Arrivals(accounts, outbox, lifecycle, approvals, loops, rejections, turn_tasks)

    # The sessions themselves.
    sessions = Sessions(store, config, accounts, scopes, limiter, progress, arrivals.arrive)
    backlog = backlog or LocalBacklog(sessions, outbox, config, holder)
    settling = Settling(store, sessions, outbox, backlog, turn_tasks, background, progress)

    # What brings events to them.
    pairing = Pairing(store, accounts, scopes, dispatcher, background)
    new_inbox = partial(
        AccountInbox,
        store=store,
        secrets=secrets,
        progress=progress,
        admission=Admission(store, config, secrets, pairing),
        session_keys=session_keys,
        sessions=sessions,
        backlog=backlog,
        settling=settling,
    )
    receivers = Receivers(
        store=store,
        plugins=scopes.plugins,
        secrets=secrets,
        progress=progress,
        receiving=receiving,
        housekeeping=housekeeping,
        pairing=pairing,
        commands=commands,
        new_inbox=new_inbox,
    )
    for account in accounts.values():
        receivers.attach(account)
    return Inbound(sessions, task_kinds, intake.on_linked_event, receivers, settling, erasers=[], backlog=backlog)

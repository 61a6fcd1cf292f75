"""Builds this layer's objects and connects them, so that the layers above need not know them all."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from chatspan.core.accounts.account import Accounts
from chatspan.core.accounts.session_keys import SessionKeys
from chatspan.core.accounts.token_use import TokenUse
from chatspan.core.agent.agents import Agents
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
from .builtin_commands import BuiltinCommands
from .commands import Commands
from .controls import Controls
from .erasure import Eraser, Erasure
from .expiry import Expiry
from .inbox import AccountInbox
from .intake import Intake
from .limiter import TurnLimiter
from .limits import LocalCounter, MessageCounter, SenderLimits
from .links import Links
from .loops import SessionLoops
from .menus import CommandMenus
from .moving import Moves
from .pairing import Pairing
from .receivers import Receivers
from .refusals import RefusalLog
from .rejections import Rejections
from .session_tasks import SessionTasks
from .sessions import Sessions
from .settling import Settling
from .task_kinds import TaskKinds
from .turns import Turns


@dataclass
class Inbound:
    """What the layers above use. Only `app` holds this; it hands each of them the pieces that it needs."""

    sessions: Sessions
    task_kinds: TaskKinds
    links: Links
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
    agents: Current[Agents],
    runner: Runner,
    lifecycle: Lifecycle,
    approvals: Approvals,
    reload: Callable[[], Awaitable[None]],
    holder: str,
    backlog: Backlog | None = None,
    counter: MessageCounter | None = None,
) -> Inbound:
    """`backlog` and `counter` are given when several nodes share the store. Each of `accounts` gets its inbox."""
    # What works on a session.
    task_kinds = TaskKinds()
    limiter = TurnLimiter(lambda: config.value.limits.concurrent_turns, approvals.parked_turns)
    rejections = Rejections(store, accounts, dispatcher, previews, task_kinds, turn_tasks)
    commands = Commands(BuiltinCommands(store, accounts, agents, lifecycle, reload).all, store, accounts, dispatcher)
    expiry = Expiry(store, lifecycle, progress)
    moves = Moves(store, lifecycle, shutdown)
    links = Links(store, accounts, session_keys, secrets, moves)
    intake = Intake(
        store=store,
        config=config,
        secrets=secrets,
        accounts=accounts,
        dispatcher=dispatcher,
        commands=commands,
        task_kinds=task_kinds,
        sender_limits=SenderLimits(counter or LocalCounter(), token_use),
        expiry=expiry,
        links=links,
        moves=moves,
        rejections=rejections,
    )
    turns = Turns(store, accounts, runner, commands, task_kinds, expiry, rejections)
    loops = SessionLoops(store, intake, turns, rejections, limiter, turn_tasks, progress, shutdown)
    controls = Controls(accounts, outbox, lifecycle, approvals, turn_tasks)
    arrivals = Arrivals(config, accounts, controls, loops, rejections, turn_tasks)

    # The sessions themselves.
    sessions = Sessions(
        store=store,
        config=config,
        secrets=secrets,
        accounts=accounts,
        scopes=scopes,
        limiter=limiter,
        progress=progress,
        arrive=arrivals.arrive,
    )
    erasers: list[Eraser] = []
    SessionTasks(store, lifecycle, moves, Erasure(store, accounts, sessions, outbox, erasers)).register(task_kinds)
    backlog = backlog or LocalBacklog(sessions, outbox, config, holder)
    settling = Settling(store, sessions, outbox, backlog, turn_tasks, background, progress)

    # What brings events to them.
    refusals = RefusalLog(store)
    pairing = Pairing(store, accounts, scopes, dispatcher, background)
    new_inbox = partial(
        AccountInbox,
        store=store,
        secrets=secrets,
        progress=progress,
        admission=Admission(store, config, secrets, pairing, refusals),
        refusals=refusals,
        session_keys=session_keys,
        sessions=sessions,
        backlog=backlog,
        settling=settling,
    )
    receivers = Receivers(
        config=config,
        secrets=secrets,
        progress=progress,
        receiving=receiving,
        housekeeping=housekeeping,
        pairing=pairing,
        menus=CommandMenus(store, secrets, scopes.plugins, commands),
        new_inbox=new_inbox,
    )
    for account in accounts.values():
        receivers.attach(account)
    return Inbound(sessions, task_kinds, links, receivers, settling, erasers, backlog)

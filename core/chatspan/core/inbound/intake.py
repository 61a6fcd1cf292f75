"""Taking in one row: merge its pieces, enrich it, offer it to plugins, and then pass it through the gates."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from secrets import token_hex

from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.agent.history import overheard
from chatspan.core.agent.history.blocking import without_blocked_quote
from chatspan.core.agent.prompt import overheard_line
from chatspan.core.base import clock
from chatspan.core.base.checks import MALFORMED
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.plugins.enriching import enrich
from chatspan.core.store import Store
from chatspan.core.store.inbox import Task
from chatspan.core.store.sessions import SessionRecord
from chatspan.sdk import Dispatch, Handled, InboundEvent, ReplyPayload, hooks

from . import pieces
from .commands import Commands
from .expiry import Expiry, ends_session
from .item import InboxItem
from .limits import SenderLimits
from .recovery import Unreadable
from .rejections import Rejections
from .session import Session
from .task_kinds import TaskKinds

LinkedEventListener = Callable[[Session, Account, InboundEvent], Awaitable[None]]
"""Is given each event of a session that an identity link shares, before any plugin sees it."""

_NO_ACCOUNT = Outcome(Code.FAILED, detail="its account is no longer configured")
_NO_MENTION = Outcome(Code.NO_MENTION)


@dataclass(eq=False, repr=False)
class Intake:
    """A turn may run, and replace the session's history, during any wait here. So no record is kept across one."""

    store: Store
    accounts: Accounts
    dispatcher: Dispatcher
    commands: Commands
    task_kinds: TaskKinds
    sender_limits: SenderLimits
    expiry: Expiry
    rejections: Rejections

    def __post_init__(self) -> None:
        self.on_linked_event: list[LinkedEventListener] = []

    async def take_in(self, session: Session, item: InboxItem) -> bool:
        """Say whether the row now needs a turn. If not, it has been finished."""
        if item.unreadable:
            raise Unreadable(f"it cannot be read from the store ({item.unreadable})")
        if session.history.record is None:
            await self._load_record(session, item)
        event = item.body
        if isinstance(event, Task):
            await self._take_in_task(session, item, event)
            return True

        account = self.accounts.get(item.account_id)
        if account is None:
            await self.rejections.refuse(item, _NO_ACCOUNT, dead=True)
            return False
        too_old_at = item.written_at + item.scope.registry.config.limits.max_age_hours * 3600
        if time.time() > too_old_at and not item.retried and await clock.has_passed(too_old_at):
            await self.rejections.refuse(item, Outcome(Code.TOO_OLD), dead=True)
            return False
        if item.recovered and (outcome := item.lost_access()):
            await self.rejections.refuse(item, outcome)
            return False

        event = await self._prepare(session, item, event, account)
        handlers = item.scope.handlers
        has_hooks = hooks.inbound_claim in handlers or hooks.message_received in handlers
        if has_hooks and await self._offer_to_plugins(item, event):
            return False
        return await self._pass_gates(session, item, event, account)

    async def _load_record(self, session: Session, item: InboxItem) -> None:
        """A record that cannot be decoded is left as it is, for a version that can, until someone resets it."""
        try:
            await session.history.load_record()
        except MALFORMED as error:
            if not await self._is_reset(item):
                problem = item.scope.secrets.storable(error)[:300]
                reason = f"its session cannot be read from the store ({problem})"
                raise Unreadable(reason, Code.SESSION_UNREADABLE) from None
            session.history.record = SessionRecord(token_hex(8))

    async def _is_reset(self, item: InboxItem) -> bool:
        if isinstance(item.body, Task):
            return ends_session(item)
        invocation = self.commands.find(item, item.body)
        if invocation is None or not invocation.command.resets:
            return False
        return await self.commands.reset_refusal(item, item.body) is None

    async def _take_in_task(self, session: Session, item: InboxItem, task: Task) -> None:
        if task.kind not in self.task_kinds:
            raise Unreadable(f'it cannot be read from the store (unknown kind of task "{task.kind[:80]}")')
        settings = item.scope.registry.config.sessions
        if settings.idle_minutes or settings.daily_at:
            await self.expiry.at_intake(session, item, is_activity=False)
        await self.task_kinds.take_in(session, task)
        record = session.history.record or await session.history.load_record()
        item.ctx = item.context(record.session_id)

    async def _prepare(self, session: Session, item: InboxItem, event: InboundEvent, account: Account) -> InboundEvent:
        """Bring the event and its session into the state that plugins are to see, and set `item.ctx`."""
        if pieces.quiet_needed(event, account):
            event = await pieces.merge(session.arrivals, item, event, account)
        if event.reply_to:
            event = await without_blocked_quote(self.store, account.id, event)
        if not event.addressed and not account.access.needs_mention(event.chat, event.thread_id):
            event = event.replace(addressed=True)
        for attachment in event.attachments:
            attachment.read_through(account.download)

        scope = item.scope
        scope.refresh()
        settings = scope.registry.config.sessions
        if settings.idle_minutes or settings.daily_at:
            is_activity = (event.kind == "message" and event.addressed) or bool(self.commands.find(item, event))
            await self.expiry.at_intake(session, item, is_activity=is_activity)
        if settings.links and session.key.startswith("@"):
            for listener in self.on_linked_event:
                await listener(session, account, event)

        record = session.history.record or await session.history.load_record()
        enrichers = scope.registry.enrichers
        if enrichers.all:
            item.body = enrichers.without_plugins_fields(event)
            event = await enrich(scope, item.body, item.context(record.session_id))
            record = session.history.record or await session.history.load_record()
        item.body = event
        item.ctx = item.context(record.session_id)
        return event

    async def _offer_to_plugins(self, item: InboxItem, event: InboundEvent) -> bool:
        """Say whether an `inbound_claim` handler has taken the event, or failed. Its row is then finished."""
        scope = item.scope
        ctx = item.ctx
        claim = None
        if hooks.inbound_claim in scope.handlers:
            claim = await scope.claim(hooks.inbound_claim, event, ctx)
        if claim:
            ctx = ctx.replace(claimed_by=claim.plugin_id)
        if hooks.message_received in scope.handlers:
            await scope.observe(hooks.message_received, event, ctx)
        if not claim:
            return False

        commit = self.store.commit()
        result = claim.result
        if isinstance(result, Handled) and isinstance(result.reply, ReplyPayload) and ctx.address:
            reply = Dispatch(ctx.address, (result.reply,), "claim")
            await self.dispatcher.dispatch(scope, ctx.replace(plugin_id=claim.plugin_id), reply, commit)
        code = Code.CLAIMED if isinstance(result, Handled) else Code.CLAIM_FAILED
        item.finish(commit, Outcome(code, by=claim.plugin_id)).apply()
        return True

    async def _pass_gates(self, session: Session, item: InboxItem, event: InboundEvent, account: Account) -> bool:
        """The mention, the sender's limits, and commands. Says whether the row needs a turn."""
        invocation = self.commands.find(item, event)
        if invocation is None:
            if event.kind == "message" and event.chat.kind != "direct":
                item.scope.trace.add("mention", "gate", "passed" if event.addressed else "not addressed")
            if event.kind != "message" or not event.addressed:
                self._finish_unanswered(session, item, event, account)
                return False
        if not item.control:
            record = session.history.record or await session.history.load_record()
            if over := await self.sender_limits.check(record, account, item):
                await self.rejections.refuse(item, over.outcome, over.notice)
                return False
        if event.unreadable:
            await self.rejections.refuse(item, Outcome(Code.CONTENT_WITHHELD), event.unreadable)
            return False
        if invocation is None:
            return True
        if invocation.command.in_turn:
            item.is_command = True
            return True
        await self.commands.answer(session, item, event, invocation)
        return False

    def _finish_unanswered(self, session: Session, item: InboxItem, event: InboundEvent, account: Account) -> None:
        """The commit is not awaited, so that a busy group's talk is stored in batches."""
        commit = self.store.commit()
        if event.kind != "message":
            item.finish(commit, Outcome(Code.OBSERVED, detail=event.kind)).apply()
            return
        if limit := account.settings.overhear:
            line = item.scope.secrets.scrub_text(overheard_line(event))
            overheard.add(commit, session.key, item.id, line, limit, prune=session.overheard % limit == 0)
            session.overheard += 1
        item.finish(commit, _NO_MENTION).apply()

"""One run of an agent, in the order of the hook contract, and the one commit that ends it."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from chatspan.core.checks import as_payload
from chatspan.core.deadline import FAILURES, Overdue, within
from chatspan.core.outbound.dispatch import Sent, dispatch
from chatspan.core.outbound.preview import Preview
from chatspan.core.plugins.runner import Refused, Verdict
from chatspan.core.store import Commit
from chatspan.sdk import (
    AgentEnd,
    AgentReply,
    AgentRun,
    Attachment,
    Block,
    Dispatch,
    Handled,
    InboundEvent,
    Injection,
    Message,
    Origin,
    ReplyPayload,
    ToolSpec,
    hooks,
)

from . import attachments, prompt
from .history import overheard
from .history.blocking import mark_blocked, without_blocked_quote
from .history.compaction import make_room
from .history.lifecycle import open_session
from .history.writing import fit_for_history
from .journal import Journal
from .models.calls import ModelCalls
from .models.request import ModelError
from .preparation import choose_model, prepare
from .turn import AgentTurn

if TYPE_CHECKING:
    from chatspan.core.inbound.session import Session
    from chatspan.core.inbound.work import Work

log = logging.getLogger("chatspan")

BLOCKED = "I can't respond to that message."
LEFT_OUT = "[This message was blocked.]"
FAILED = "Sorry, I could not answer that. Please send it again in a moment."
TOO_LONG = "Sorry, that is more than I can read at once. Please send something shorter."


class Run:
    """`answer` leaves `reply` and `outcome`; a task may change them before `conclude` stores and sends."""

    def __init__(self, session: "Session", work: "Work", journal: Journal, origin: Origin = "agent") -> None:
        self.session, self.work, self.journal, self.origin = session, work, journal, origin
        self.scope, self.ctx, self.works = work.scope, work.ctx, [work]
        setup = work.scope.setup
        self.agent = setup.agents.get(work.ctx.agent_id or "default") or setup.agents["default"]
        self.mode = self.agent.settings.queue
        self.model = ModelCalls(self.scope, self.agent.settings)
        self.account = session.runtime.accounts.get(work.account_id)
        self.preview: Preview | None = None
        self.added: list[Message] = []
        """What this turn adds to the history, but for the reply."""
        self.reply: ReplyPayload | None = None
        self.outcome = "answered"
        """For the operator to read. Code goes by the fields below."""
        self.error: str | None = None
        self.blocked = self.timed_out = False
        self.attachments: tuple[Attachment, ...] = ()
        self.tools: Sequence[ToolSpec] | None = None
        """Those that the hooks have left it."""
        self.injections: dict[int, Injection] = {}
        self._overheard: list[str] = []
        self.stopped: str | None = "stopped" if work.stopped else None
        """Why it was ended early."""
        self._opened = self._superseded = False
        self._task: asyncio.Task[object] | None = None
        self._began = perf_counter()

    def may_join(self, work: "Work") -> bool:
        """It is plain talk from this turn's sender, to the same place and agent."""
        mine, theirs = self.ctx, work.ctx
        return (
            isinstance(work.body, InboundEvent)
            and isinstance(self.work.body, InboundEvent)
            and not work.body.content.lstrip().startswith("/")
            and work.stopped == self.work.stopped
            and (mine.sender_id, mine.address, mine.agent_id) == (theirs.sender_id, theirs.address, theirs.agent_id)
        )

    def join(self, work: "Work") -> None:
        self.works.append(work)
        self.work.merged += (work,)

    def journal_members(self) -> None:
        """A rerun must answer the same messages as the steps that it finds in the journal."""
        members = [work.id for work in self.works]
        if self.journal.get("members", list[int]) != members:
            self.journal.put("members", members)

    def stop(self, reason: str) -> None:
        """End `answer` early. Once that is over, the reply stands."""
        if self._task and not self.stopped:
            self.stopped = reason
            self._cancel()

    def interrupt(self) -> None:
        """Give way to a newer message, but only once this one is on its way into the history."""
        self._superseded = True
        if self.added:
            self.stop("interrupted")

    def _cancel(self) -> None:
        """Again and again, since an agent or a handler may swallow it."""
        if self._task:
            self._task.cancel()
            self._task.get_loop().call_later(1, self._cancel)

    async def answer(self) -> None:
        """Every failure becomes an outcome, with a notice for the chat."""
        self.session.run, task = self, asyncio.current_task()
        assert task
        account, to = self.account, self.ctx.address
        if account and to and (account.settings.streaming or account.settings.typing or self.work.recovered):
            self.preview = Preview(self.scope, self.ctx, to, account, self.journal)
        self._task, tasks = task, self.scope.runtime.sessions.tasks
        try:
            if not self.stopped:
                await within(self.agent.settings.timeout_seconds, self._answer())
        except FAILURES as error:
            if not (self.stopped or tasks.closed):
                self._fail(error)
        finally:
            self._task = None
        # Neither the error nor `task.cancelling()` shows a shutdown: other people's code can change both.
        if tasks.closed:
            if self.preview:
                self.preview.abandon()
            raise asyncio.CancelledError
        if self.stopped:
            while task.uncancel():
                pass
            self.outcome, self.reply = self.stopped, None
        if self.preview:
            await self.preview.end()

    async def _answer(self) -> None:
        scope = self.scope
        if len(self.works) > 1:
            latest = self.works[-1].ctx
            self.ctx = self.ctx.replace(message_id=latest.message_id, reply_to=latest.reply_to)
        self.ctx = await open_session(self.session, self.ctx)
        self._opened = True
        text = await self._compose()

        if hooks.before_agent_reply in scope.handlers:
            claim = await scope.claim(hooks.before_agent_reply, AgentReply(text), self.ctx)
            if claim and isinstance(claim.result, Handled):
                self.outcome, self.origin = f"claimed by {claim.plugin_id}", "claim"
                self.ctx = self.ctx.replace(claimed_by=claim.plugin_id, plugin_id=claim.plugin_id)
                self.reply = as_payload(claim.result.reply) if claim.result.reply else None
                return
            if claim:
                raise Refused(f'the before_agent_reply handler of plugin "{claim.plugin_id}" failed')

        await choose_model(self, text)
        await make_room(self, text)
        before, built, after = await prepare(self, text)
        final, verdict = await self.guard(built)
        if verdict:
            self.reply, self.blocked = self.block(verdict), True
            self.outcome, self.origin = f"blocked by {verdict.plugin_id}", "notice"
            return
        kept = text if final.prompt == built.prompt else final.prompt.removeprefix(before).removesuffix(after)
        self.added.append(Message("user", kept, self.ctx.sender_id))
        if self._superseded:
            self.stopped = "interrupted"
            return
        self.tools = final.tools
        self.reply = await AgentTurn(self, final).play()
        if self.reply is None:
            self.outcome = "silent"

    async def guard(self, built: AgentRun) -> tuple[AgentRun, Verdict | None]:
        if hooks.before_agent_run not in self.scope.handlers:
            return built, None
        return await self.scope.rewrite(hooks.before_agent_run, built, self.ctx)

    def block(self, verdict: Verdict) -> ReplyPayload:
        """The notice for a blocked prompt. The history shows it as the answer to a message left out."""
        message = (verdict.result.message if isinstance(verdict.result, Block) else None) or BLOCKED
        gap = Message("user", LEFT_OUT, blocked_by=verdict.plugin_id, blocked_at=time.time())
        self.added += [gap, gap.replace(role="assistant", content=message)]
        return ReplyPayload(message)

    async def describe(self, event: InboundEvent) -> str:
        if (quoted := event.reply_to) and hooks.before_agent_run in self.scope.handlers:
            # The quoted message may have been blocked while this one waited.
            event = await without_blocked_quote(self.scope.runtime.store, self.work.account_id, event)
            if self.ctx.reply_to == quoted:
                self.ctx = self.ctx.replace(reply_to=event.reply_to)
        if not event.attachments:
            return prompt.describe(event)
        share = self.model.budget * 2 // len(event.attachments)  # in characters: about half of the context
        tags = await asyncio.gather(
            *(attachments.describe(self.scope.setup, each, share) for each in event.attachments)
        )
        return prompt.describe(event, tags)

    async def _compose(self) -> str:
        texts = []
        for work in self.works:
            if isinstance(work.body, InboundEvent):
                texts.append(await self.describe(work.body))
                self.attachments += work.body.attachments
            else:
                texts.append(work.body.text)
        text, chat = "\n\n".join(texts), self.ctx.chat
        if self.account and chat and self.account.access.needs_mention(chat, self.ctx.thread_id):
            store, limit = self.scope.runtime.store, self.account.settings.overhear
            self._overheard = await overheard.lines_before(store, self.session.key, self.works[-1].id, limit)
        return prompt.with_overheard(text, self._overheard) if self._overheard else text

    def _fail(self, error: BaseException) -> None:
        known = isinstance(error, ModelError | Overdue | Refused)
        self.error, self.timed_out = self.scope.runtime.secrets.describe(error), isinstance(error, Overdue)
        log.error(
            "The run for event %s in %s failed: %s", self.work.id, self.session.key, self.error, exc_info=not known
        )
        cause = "the model failed" if isinstance(error, ModelError) else "the agent failed"
        self.outcome, self.origin = f"failed: {cause} ({type(error).__name__})", "notice"
        self.reply = ReplyPayload(TOO_LONG if isinstance(error, ModelError) and error.kind == "overflow" else FAILED)
        if len(self.added) == 1:
            self.added.clear()  # if the prompt was the cause, keeping it would fail every later turn

    async def conclude(
        self, commit: Commit, also: Callable[[Commit, Sent | None], object] | None = None
    ) -> Sent | None:
        """Store the parts, the history, the end of the inbox rows and what `also` adds, together."""
        scope, ctx, history = self.scope, self.ctx, self.session.history
        sent, said = None, self.reply.text if self.reply else ""
        if self.reply and ctx.address:
            message = Dispatch(ctx.address, (self.reply,), self.origin)
            usage, speak = self.model.usage_state(), self._speaks()
            sent = await dispatch(scope, ctx, message, commit, usage=usage, preview=self.preview, speak=speak)
            said = sent.text()
            if self.outcome == "answered" and sent.suppressed and not sent.delivery_ids:
                self.outcome = sent.suppressed[0].outcome
        if self.preview:
            self.preview.withdraw(commit)

        if said and self.added and self.origin != "notice":
            self.added.append(Message("assistant", said))
        kept: Sequence[Message] = await fit_for_history(scope, ctx, self.added) if self.added else ()
        if kept:
            history.add(commit, kept)
        if self._opened and (record := history.record):
            record.agent_id, record.address = ctx.agent_id, ctx.address or record.address
            self.model.note_in(record)
            history.save(commit)
        self._settle(commit)
        if also:
            also(commit, sent)
        await self.work.finish(commit, self.outcome).apply()

        if hooks.agent_end in scope.handlers:
            success = not (self.error or self.stopped or self.blocked)
            error = None if success else self.error or self.outcome
            end = AgentEnd(tuple(kept), success, (perf_counter() - self._began) * 1000, error)
            await scope.observe(hooks.agent_end, end, ctx)
        return sent

    def _settle(self, commit: Commit) -> None:
        runtime = self.scope.runtime
        self.journal.clear(commit)
        if self.injections and not (self.error or self.stopped):
            runtime.injections.settle(commit, self.injections, blocked=self.blocked)
        if self._overheard and self.added:
            overheard.forget_before(commit, self.session.key, self.works[-1].id)
        if self.account and self.ctx.sender:
            runtime.sender_limits.spend(commit, self.account, self.ctx.sender.id, self.model.tokens_spent)
        if self.blocked:
            mark_blocked(commit, self.work)

    def _speaks(self) -> bool:
        voice = self.scope.setup.config.voice
        if not voice.speech_model or self.origin != "agent" or voice.speak_replies == "never":
            return False
        return voice.speak_replies == "always" or any(each.kind == "voice" for each in self.attachments)

"""One run of an agent, in the order of the hook contract, and the one commit that ends it."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

from chatspan.core.accounts.account import Account
from chatspan.core.accounts.token_use import TokenUse
from chatspan.core.base.checks import as_payload
from chatspan.core.base.deadline import FAILURES, Overdue, within
from chatspan.core.base.outcomes import ANSWERED, INTERRUPTED, SILENT, Code, Outcome
from chatspan.core.base.tasks import Tasks
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.outbound.guards import Sent
from chatspan.core.outbound.preview import Previews
from chatspan.core.plugins.runner import Refused
from chatspan.core.plugins.state import Injections
from chatspan.core.store import Commit
from chatspan.core.store.journal import Journal
from chatspan.sdk import (
    AgentEnd,
    AgentReply,
    AgentRun,
    Dispatch,
    Handled,
    InboundEvent,
    Message,
    ModelResolve,
    Origin,
    ReplyPayload,
    hooks,
)
from chatspan.sdk.models import ModelError

from . import attachments, compaction
from .agents import Agents
from .approvals import Approvals
from .composing import Composer
from .guarding import LEFT_OUT, PromptGuard, blocked_exchange, notice_of, outcome_of
from .history import overheard
from .history.blocking import mark_blocked
from .history.lifecycle import Lifecycle
from .history.writing import fit_for_history
from .models.calls import ModelCalls
from .ports import Item, RunSession
from .prompt import own_words
from .state import RunState
from .steering import Steering
from .thread_titles import name_thread
from .turn import AgentTurn

log = logging.getLogger("chatspan")

FAILED = "Sorry, I could not answer that. Please send it again in a moment."
TOO_LONG = "Sorry, that is more than I can read at once. Please send something shorter."


@dataclass(frozen=True, slots=True)
class RunSteps:
    """What every run of a gateway works with."""

    lifecycle: Lifecycle
    composer: Composer
    compactor: compaction.Compactor
    steering: Steering
    approvals: Approvals
    previews: Previews
    dispatcher: Dispatcher
    injections: Injections
    token_use: TokenUse
    turn_tasks: Tasks


class Run(RunState):
    """`answer` leaves `reply` and `outcome`. A task may change them before `conclude` stores and sends."""

    reply: ReplyPayload | None = None
    outcome = ANSWERED
    error: str | None = None
    """What went wrong, for the operator and for `agent_end`."""
    blocked = False
    """The guards have blocked all of the sender's messages."""
    timed_out = False
    _is_opened = False
    _is_superseded = False
    _task: asyncio.Task[object] | None = None

    def __init__(
        self,
        session: RunSession,
        item: Item,
        journal: Journal,
        agents: Agents,
        model: ModelCalls,
        account: Account | None,
        origin: Origin,
        steps: RunSteps,
    ) -> None:
        super().__init__(session, item, journal, agents, model, account)
        self.origin = origin
        self._steps = steps
        self._began = perf_counter()

    @property
    def _guard(self) -> PromptGuard:
        return PromptGuard(self)

    def stop(self, outcome: Outcome) -> None:
        """End `answer` early. Once that is over, the reply stands."""
        if self._task and not self.stopped:
            self.stopped = outcome
            self._cancel()

    def interrupt(self) -> None:
        """Give way to a newer message, but only once this one is on its way into the history."""
        self._is_superseded = True
        if self.added:
            self.stop(INTERRUPTED)

    def _cancel(self) -> None:
        """It is repeated every second, since a provider's library may swallow a cancellation."""
        if self._task:
            self._task.cancel()
            self._task.get_loop().call_later(1, self._cancel)

    async def answer(self) -> None:
        """Every failure becomes an outcome, with a notice for the chat. It raises only at a shutdown."""
        task = asyncio.current_task()
        assert task
        self._begin_preview()
        self._task = task
        self.is_answering = True
        try:
            if not self.stopped:
                await within(self.agent.settings.timeout_seconds, self._answer())
        except FAILURES as error:
            if not (self.stopped or self._steps.turn_tasks.closed):
                self._fail(error)
        finally:
            self._task = None
            self.is_answering = False
        # A stop and a shutdown both cancel the session's task, so the error cannot tell them apart.
        if self._steps.turn_tasks.closed:
            if self.preview:
                self.preview.abandon()
            raise asyncio.CancelledError
        if self.stopped:
            while task.uncancel():  # the task goes on to the session's next turn
                pass
            self.outcome = self.stopped
            self.reply = None
        if self.preview:
            await self.preview.end()

    def _begin_preview(self) -> None:
        account = self.account
        if not (account and self.item.account_id and self.ctx.address):
            return  # nobody is watching a task
        # After a crash the journal may name a preview that is showing, even if streaming has been turned off since.
        if account.settings.streaming or account.settings.typing or self.item.recovered:
            self.preview = self._steps.previews.begin(self.scope, self.ctx, self.ctx.address, account, self.journal)

    async def _answer(self) -> None:
        steps = self._steps
        handlers = self.scope.handlers
        self.ctx = await steps.lifecycle.open(self.session, self.ctx)
        self._is_opened = True
        self.prompt.messages = [await steps.composer.own_message(self, item) for item in self.items]
        self._follow_prompt()

        # No model may work for a sender whom a guard would refuse. So the guards, which otherwise are asked once and
        # last, are also asked before a transcription or a summary.
        asked_early = False
        if self.attachments:
            asked_early = attachments.need_transcription(self.attachments, self.agents.voice)
            if asked_early and not self._go_on_with(await self._guard.screen()):
                return
            await steps.composer.read_attachments(self, self.prompt)
        if steps.composer.overhears(self):
            await steps.composer.add_overheard(self)
        text = self.prompt.render().body
        if hooks.before_agent_reply in handlers and await self._offer_to_plugins(text):
            return
        if hooks.before_model_resolve in handlers:
            await self._choose_model(text)
        self.ctx = self.ctx.replace(context_token_budget=self.model.budget)
        if compaction.is_full(self, text):
            if self.agent.function:
                compaction.drop_oldest(self, text)
            elif asked_early or self._go_on_with(await self._guard.screen()):
                await steps.compactor.compact(self, overflowed=False)
            else:
                return

        final = await self._final_prompt(text)
        if final is None:
            return
        if self._is_superseded:
            self.stopped = INTERRUPTED
            return
        self.reply = await AgentTurn(self, final, steps.approvals, steps.compactor, steps.steering).play()
        if self.reply is None:
            self.outcome = SILENT

    async def _final_prompt(self, body: str) -> AgentRun | None:
        """What the agent is given, with the plugins' context and as the guards leave it, unless they block it."""
        history = self.visible_history()
        whole = body
        if self._steps.composer.may_add_context(self):
            await self._steps.composer.add_context(self, history)
            whole = self.prompt.render().whole
        if hooks.before_agent_run in self.scope.handlers:
            passed, body = await self._guard.screen_for_history()
            if not self._go_on_with(passed) or passed is None:
                return None
            whole = passed.prompt
            self.tools = passed.tools
            if self.session.history.has_private_turns:  # a tool that a guard took away takes its results along
                history = self.visible_history()
        else:
            self.tools = self.agent.toolbox.specs(self.ctx)
        self._keep_prompt(body)
        if isinstance(self.item.body, InboundEvent) and self.item.body.untitled_thread:
            await self._name_thread(body)
        if self.scope.secrets.masks_text:
            whole = self.scope.secrets.scrub_text(whole)
        return AgentRun(whole, history, self.system_prompt, self.tools)

    async def _offer_to_plugins(self, text: str) -> bool:
        """Say whether a `before_agent_reply` handler has answered in the agent's place."""
        claim = await self.scope.claim(hooks.before_agent_reply, AgentReply(text), self.ctx)
        if claim is None:
            return False
        if not isinstance(claim.result, Handled):
            raise Refused(f'the before_agent_reply handler of plugin "{claim.plugin_id}" failed')
        # Later turns read the exchange in the history, so the guards decide what that keeps of the question.
        self.prompt.overheard = ()
        passed = await self._guard.screen()
        if block := self._guard.first_block():
            self.added.append(blocked_exchange(block)[0])
        if passed:
            self._keep_prompt(passed.prompt)
            await self._name_thread(passed.prompt)
        self.outcome = Outcome(Code.CLAIMED, by=claim.plugin_id)
        self.origin = "claim"
        self.ctx = self.ctx.replace(claimed_by=claim.plugin_id, plugin_id=claim.plugin_id)
        self.reply = as_payload(claim.result.reply) if claim.result.reply else None
        return True

    async def _choose_model(self, text: str) -> None:
        event = ModelResolve(text, self.attachments)
        choices = await self.scope.collect(hooks.before_model_resolve, event, self.ctx)
        provider = next((choice.provider for choice in choices if choice.provider), None)
        model = next((choice.model for choice in choices if choice.model), None)
        self.model.choose(provider, model)

    def _go_on_with(self, passed: AgentRun | None) -> bool:
        """Act on what the guards have said. If they have left nothing to answer, the run ends in their notice."""
        if self.verdicts:
            self._follow_prompt()
        if passed is None and (block := self._guard.first_block()):
            self.blocked = True
            self.origin = "notice"
            self.outcome = outcome_of(block)
            self.reply = notice_of(block)
            self.added += blocked_exchange(block)
        return passed is not None

    def _follow_prompt(self) -> None:
        """The context names the latest message that is in the prompt, and holds no quote that was left out of it."""
        own = self.prompt.own()
        event = own[-1].source if own else None
        if not isinstance(event, InboundEvent):
            return
        if event.attachments or len(self.items) > 1:
            self.attachments = attachments.of(self.prompt)
        quoted = event.reply_to
        if quoted and own[-1].quote in self.prompt.left_out:
            quoted = quoted.replace(body=None, sender=None)
        if event.message_id != self.ctx.message_id or quoted is not self.ctx.reply_to:
            self.ctx = self.ctx.replace(message_id=event.message_id, reply_to=quoted)

    def _keep_prompt(self, text: str) -> None:
        if self.verdicts and not self.added and (block := self._guard.first_block()):
            self.added += blocked_exchange(block)
        if self.item.account_id:
            self.added.append(Message("user", text, self.ctx.sender_id))
        else:
            person = self.ctx.on_behalf_of
            self.added.append(Message("user", text, requester_id=person.id if person else None))

    async def _name_thread(self, body: str) -> None:
        event = self.item.body
        is_untitled = isinstance(event, InboundEvent) and event.untitled_thread
        if is_untitled and self.account and self.ctx.address and body != LEFT_OUT:
            await name_thread(self.account, self.scope.part("title", self.ctx), self.ctx.address, own_words(body))

    def _fail(self, error: BaseException) -> None:
        self.error = self.scope.secrets.describe(error)
        self.timed_out = isinstance(error, Overdue)
        is_expected = isinstance(error, ModelError | Overdue | Refused)
        where = f"event {self.item.id} in {self.session.key}"
        log.error("The run for %s failed: %s", where, self.error, exc_info=not is_expected)

        code = Code.MODEL_FAILED if isinstance(error, ModelError) else Code.AGENT_FAILED
        self.outcome = Outcome(code, detail=type(error).__name__)
        self.origin = "notice"
        self.reply = ReplyPayload(TOO_LONG if isinstance(error, ModelError) and error.kind == "overflow" else FAILED)
        # A 500 is retried, but some servers also give it for a request that they cannot digest.
        will_pass = self.timed_out or (isinstance(error, ModelError) and error.may_pass and error.status != 500)
        if self.added and self.added[-1].role == "user" and not will_pass:
            self.added.pop()  # if the prompt was the cause, keeping it would fail every later turn

    async def conclude(
        self, commit: Commit, also: Callable[[Commit, Sent | None], object] | None = None
    ) -> Sent | None:
        """Store the reply, the history, the end of the inbox rows and what `also` adds, in one commit.

        So after a crash the turn has either left no trace but its journal, or is over.
        """
        if self.verdicts and not self.blocked and self.origin != "claim":
            await self._tell_of_blocked_messages(commit)
        sent = await self._dispatch_reply(commit) if self.reply and self.ctx.address else None
        if self.preview:
            self.preview.withdraw(commit)

        said = sent.text() if sent else self.reply and self.reply.text
        is_readdressed = sent and self.item.account_id and sent.message.to is not self.ctx.address
        went_elsewhere = sent and is_readdressed and self._steps.dispatcher.notes.note(commit, self.ctx, sent)
        if self.added and not self.blocked:
            for text in self.scope.said:
                self.added.append(Message("assistant", text))
            if said:
                only_for = self.ctx.sender_id if went_elsewhere else None
                self.added.append(Message("assistant", said, requester_id=only_for))
        kept: Sequence[Message] = await fit_for_history(self.scope, self.ctx, self.added) if self.added else ()
        self._save_history(commit, kept)
        self._use_up_inputs(commit)
        if also:
            also(commit, sent)
        self._finish_items(commit)
        await commit.apply()

        if hooks.agent_end in self.scope.handlers:
            success = not (self.error or self.stopped or self.blocked)
            error = None if success else self.error or str(self.outcome)
            end = AgentEnd(tuple(kept), success, (perf_counter() - self._began) * 1000, error)
            await self.scope.observe(hooks.agent_end, end, self.ctx)
        return sent

    async def _tell_of_blocked_messages(self, commit: Commit) -> None:
        """The turn has gone on without some of the sender's messages."""
        if block := self._guard.first_block():
            await self._steps.dispatcher.notify(self.ctx, notice_of(block), commit)

    async def _dispatch_reply(self, commit: Commit) -> Sent:
        assert self.reply and self.ctx.address
        sent = await self._steps.dispatcher.dispatch(
            self.scope,
            self.ctx,
            Dispatch(self.ctx.address, (self.reply,), self.origin),
            commit,
            usage=self.model.usage_state(),
            preview=self.preview,
            speak=self._speaks(),
            history_key=self.session.key if self.added else None,
        )
        if self.outcome is ANSWERED and sent.outcome and not sent.delivery_ids:
            self.outcome = sent.outcome
        return sent

    def _speaks(self) -> bool:
        voice = self.agents.voice
        if not voice.speech_model or self.origin != "agent" or voice.speak_replies == "never":
            return False
        return voice.speak_replies == "always" or any(each.kind == "voice" for each in self.attachments)

    def _save_history(self, commit: Commit, messages: Sequence[Message]) -> None:
        history = self.session.history
        if messages:
            history.add(commit, messages)
        if self._is_opened and history.record:
            history.record.agent_id = self.ctx.agent_id
            history.record.address = self.ctx.address or history.record.address
            if self.ctx.requester and self.ctx.job_id:
                history.record.made_in = self.ctx.requester.session_key
            self.model.note_in(history.record)
            history.save(commit)

    def _use_up_inputs(self, commit: Commit) -> None:
        """The journal, the injections and overheard lines that the turn has read, and the sender's tokens."""
        self.journal.clear(commit)
        was_answered = self.tools is not None and not (self.error or self.stopped)
        for piece in self.prompt.before:
            if piece.row_id and piece in self.verdicts:
                self._steps.injections.count_block(commit, piece.row_id)
            elif piece.row_id and was_answered and piece not in self.prompt.left_out:
                self._steps.injections.consume(commit, piece.row_id)
        # Once the sender's message is in the history, the lines that came with it are there too.
        if self.prompt.overheard and any(message.sender_id for message in self.added):
            left_out = self.prompt.left_out - self.verdicts.keys()
            undecided = [line.row_id for line in self.prompt.overheard if line in left_out and line.row_id]
            overheard.forget_before(commit, self.session.key, self.items[-1].id, keep=undecided)
        if self.account and self.item.account_id and self.ctx.sender:
            self._steps.token_use.spend(commit, self.account, self.ctx.sender.id, self.model.tokens_spent)

    def _finish_items(self, commit: Commit) -> None:
        """Each message ends in the run's outcome, unless a guard has blocked it."""
        blocked = self._guard.blocked_messages() if self.verdicts else {}
        for item in self.items:
            if item is not self.item:
                item.scope.trace.add("inbox", "merged", str(self.item.id))
            outcome = self.outcome
            if item.id in blocked:
                mark_blocked(commit, item.account_id, item.events())
                if self.origin != "claim":
                    outcome = outcome_of(blocked[item.id])
            item.finish(commit, outcome)

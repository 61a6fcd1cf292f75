"""One run of an agent, in the order of the hook contract, and the one commit that ends it."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from chatspan.core.base.checks import as_payload
from chatspan.core.base.deadline import FAILURES, Overdue, within
from chatspan.core.outbound.dispatch import Sent, dispatch
from chatspan.core.outbound.preview import Preview
from chatspan.core.plugins.runner import Refused, Verdict
from chatspan.core.store import Commit
from chatspan.core.store.journal import Journal
from chatspan.sdk import (
    AgentEnd,
    AgentReply,
    AgentRun,
    Attachment,
    Block,
    Dispatch,
    Handled,
    InboundEvent,
    Message,
    ModelResolve,
    Origin,
    ReplyPayload,
    ToolSpec,
    hooks,
)
from chatspan.sdk.models import ModelError

from . import attachments, composing
from .history import compaction, overheard
from .history.blocking import mark_blocked
from .history.lifecycle import open_session
from .history.visibility import Viewer, is_summary
from .history.writing import fit_for_history
from .models.calls import ModelCalls
from .prompt import OwnMessage, Prompt, authors_in, own_words
from .screening import Screened, body_as_passed, screen
from .thread_titles import name_thread
from .turn import AgentTurn

if TYPE_CHECKING:
    from chatspan.core.inbound.item import InboxItem
    from chatspan.core.inbound.session import Session

log = logging.getLogger("chatspan")

BLOCKED = "I can't respond to that message."
LEFT_OUT = "[This message was blocked.]"
FAILED = "Sorry, I could not answer that. Please send it again in a moment."
TOO_LONG = "Sorry, that is more than I can read at once. Please send something shorter."
_PASSING_STATUSES = (408, 429, 502, 503, 504)


class Run:
    """`answer` leaves `reply` and `outcome`; a task may change them before `conclude` stores and sends."""

    def __init__(self, session: "Session", work: "InboxItem", journal: Journal, origin: Origin = "agent") -> None:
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
        self.last_words: str | None = None
        """The text of the built-in agent's last step. The reply may open with more."""
        self.history_limit: int | None = None
        """The tokens of history that this run is given, when a summary was needed and has failed."""
        self._prompt = Prompt([])
        self._system_prompt = self.agent.settings.system_prompt
        self._screened = Screened()
        self._steered: list[str] = []
        self.stopped: str | None = "stopped" if work.stopped else None
        """Why it was ended early."""
        self._opened = self._superseded = False
        self._task: asyncio.Task[object] | None = None
        self._began = perf_counter()

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self.stopped

    def viewer(self) -> Viewer:
        """This turn's rights, which decide what it sees of the history."""
        ctx = self.ctx
        chat = ctx.chat or (ctx.requester.chat if ctx.requester else None)
        person = ctx.on_behalf_of
        offered = self.agent.toolbox.offered(ctx)
        names = offered.keys() if self.tools is None else offered.keys() & {spec.name for spec in self.tools}
        personal = [name for name, tool in offered.items() if tool.personal]
        is_shared = chat is not None and chat.kind != "direct"
        return Viewer(person.id if person else None, ctx.is_owner, is_shared, names, personal)

    def visible_history(self) -> tuple[Message, ...]:
        history = self.session.history
        return history.visible_to(self.viewer(), self.history_limit) if history.turns else ()

    def has_heard_others(self) -> bool:
        """The turn holds words of someone who is no owner, so the model may be following them and not the asker."""
        ctx, viewer, rendered = self.ctx, self.viewer(), self._prompt.render()
        if ctx.requester and ctx.requester.heard_others:
            return True
        history = self.visible_history()
        # A summary and a plugin's context do not say whose words they were made from.
        if viewer.in_shared_chat and (rendered.before or rendered.after or any(map(is_summary, history))):
            return True
        trusted = {viewer.person_id}
        if account := self.scope.runtime.accounts.get(ctx.account_id or ""):
            trusted |= {account.bot_id, *account.access.owners}
        prompts = [rendered.body, *self._steered, *(each.content for each in history if each.role == "user")]
        return any(author is None or author not in trusted for text in prompts for author in authors_in(text))

    def may_join(self, work: "InboxItem") -> bool:
        """It is plain talk from this turn's sender, to the same place and agent."""
        mine, theirs = self.ctx, work.ctx
        return (
            isinstance(work.body, InboundEvent)
            and isinstance(self.work.body, InboundEvent)
            and not work.body.content.lstrip().startswith("/")
            and work.stopped == self.work.stopped
            and (mine.sender_id, mine.address, mine.agent_id) == (theirs.sender_id, theirs.address, theirs.agent_id)
        )

    def join(self, work: "InboxItem") -> None:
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
        self.ctx = await open_session(self.session, self.ctx)
        self._opened = True
        prompt = self._prompt
        prompt.messages = [await composing.own_message(self, work) for work in self.works]
        self._follow_prompt()

        # No model may see the input of a sender whom a guard would refuse, so a transcription or a summary has the
        # guards asked before it as well.
        asked_early = bool(self.attachments) and composing.needs_transcription(self, prompt)
        if asked_early and not await self._screen():
            return
        if self.attachments:
            await composing.read_attachments(self, prompt)
        await composing.add_overheard(self, prompt)
        text = prompt.render().body
        if hooks.before_agent_reply in self.scope.handlers and await self._offer_to_plugins(text):
            return
        await self._choose_model(text)
        if compaction.is_full(self, text):
            if self.agent.function:
                compaction.drop_oldest(self, text)
            elif asked_early or await self._screen():
                await compaction.compact(self, overflowed=False)
            else:
                return

        history = self.visible_history()
        self._system_prompt = await composing.add_context(self, prompt, history)
        if hooks.before_agent_run in self.scope.handlers:
            final, kept = await self._screen_for_history()
            if final is None:
                return
            self.tools = final.tools
            final = final.replace(messages=self.visible_history())  # a tool that was taken away takes its results along
        else:
            rendered = prompt.render()
            final, kept = self._as_run(rendered.whole, history), rendered.body
            self.tools = final.tools
        await self._keep_prompt(kept)
        if self._superseded:
            self.stopped = "interrupted"
            return
        if (secrets := self.scope.runtime.secrets).masks_text:
            final = final.replace(prompt=secrets.scrub_text(final.prompt))
        self.reply = await AgentTurn(self, final).play()
        if self.reply is None:
            self.outcome = "silent"

    async def _offer_to_plugins(self, text: str) -> bool:
        """Say whether a `before_agent_reply` handler has answered in the agent's place."""
        claim = await self.scope.claim(hooks.before_agent_reply, AgentReply(text), self.ctx)
        if claim is None:
            return False
        if not isinstance(claim.result, Handled):
            raise Refused(f'the before_agent_reply handler of plugin "{claim.plugin_id}" failed')
        # Later turns read the exchange in the history, so the guards decide what that keeps of the question.
        self._prompt.overheard = ()
        screened = await screen(self._prompt, self._ask_guards)
        self._screened.blocked |= screened.blocked
        if self._blocked_messages():
            self.added.append(self._gap())
        if screened.passed:
            await self._keep_prompt(screened.passed.prompt)
        self.outcome, self.origin = f"claimed by {claim.plugin_id}", "claim"
        self.ctx = self.ctx.replace(claimed_by=claim.plugin_id, plugin_id=claim.plugin_id)
        self.reply = as_payload(claim.result.reply) if claim.result.reply else None
        return True

    async def _choose_model(self, text: str) -> None:
        if hooks.before_model_resolve in self.scope.handlers:
            event = ModelResolve(text, self.attachments)
            choices = await self.scope.collect(hooks.before_model_resolve, event, self.ctx)
            provider = next((choice.provider for choice in choices if choice.provider), None)
            model = next((choice.model for choice in choices if choice.model), None)
            self.model.choose(provider, model)
        self.ctx = self.ctx.replace(context_token_budget=self.model.budget)

    def _as_run(self, text: str, history: tuple[Message, ...]) -> AgentRun:
        tools = self.agent.toolbox.specs(self.ctx) if self.tools is None else tuple(self.tools)
        return AgentRun(text, history, self._system_prompt, tools)

    async def _ask_guards(self, text: str) -> tuple[AgentRun, Verdict | None]:
        return await self.scope.rewrite(hooks.before_agent_run, self._as_run(text, self.visible_history()), self.ctx)

    async def _screen(self) -> AgentRun | None:
        """The run as the guards leave it, or `None` if they have blocked all that the sender wrote."""
        return self._take(await screen(self._prompt, self._ask_guards))

    async def _screen_for_history(self) -> tuple[AgentRun | None, str]:
        """Also gives what the history keeps of the prompt."""
        passed = await self._screen()
        if passed is None:
            return None, LEFT_OUT
        blocked_before = len(self._screened.blocked)
        kept, screened = await body_as_passed(self._prompt, passed, self._ask_guards)
        passed = self._take(screened)
        return passed, kept if kept is not None and len(self._screened.blocked) == blocked_before else LEFT_OUT

    def _take(self, screened: Screened) -> AgentRun | None:
        if screened.blocked:
            self._screened.blocked |= screened.blocked
            self._follow_prompt()
        if screened.passed is None:
            self.blocked, self.origin = True, "notice"
            self.outcome = f"blocked by {self._first_block().plugin_id}"
            self.reply = _notice(self._first_block())
            self.added += self._blocked_exchange()
        return screened.passed

    def _follow_prompt(self) -> None:
        """The context names the latest message that is in the prompt, and holds no quote that was left out of it."""
        self.attachments = attachments.of(self._prompt)
        own = self._prompt.own()
        if own and isinstance(event := own[-1].source, InboundEvent):
            quoted = event.reply_to
            if quoted and own[-1].quote in self._prompt.left_out:
                quoted = quoted.replace(body=None, sender=None)
            if event.message_id != self.ctx.message_id or quoted is not self.ctx.reply_to:
                self.ctx = self.ctx.replace(message_id=event.message_id, reply_to=quoted)

    async def _keep_prompt(self, text: str) -> None:
        ctx, event = self.ctx, self.work.body
        if self._blocked_messages() and not self.added:
            self.added += self._blocked_exchange()
        if not isinstance(event, InboundEvent):
            person = ctx.on_behalf_of
            self.added.append(Message("user", text, requester_id=person.id if person else None))
            return
        self.added.append(Message("user", text, ctx.sender_id))
        if event.untitled_thread and self.account and ctx.address and text != LEFT_OUT:
            await name_thread(self.account, self.scope.part("title", ctx), ctx.address, own_words(text))

    def _blocked_messages(self) -> dict[int, Verdict]:
        """By the id of each one's inbox row."""
        blocked = self._screened.blocked
        return {each.row_id: verdict for each, verdict in blocked.items() if isinstance(each, OwnMessage)}

    def _first_block(self) -> Verdict:
        return next(iter(self._blocked_messages().values()))

    def _gap(self) -> Message:
        return Message("user", LEFT_OUT, blocked_by=self._first_block().plugin_id, blocked_at=time.time())

    def _blocked_exchange(self) -> list[Message]:
        """The history shows the notice as the answer to a message that was left out."""
        gap = self._gap()
        return [gap, gap.replace(role="assistant", content=_notice(self._first_block()).text)]

    async def steer(self, work: "InboxItem") -> list[Message] | None:
        """Take the next waiting message into the running turn, through the same guards as a prompt.

        Gives what the model is to read of it, or `None` if it must wait for a turn of its own.
        """
        waiting, runtime = self.session.waiting, self.scope.runtime
        prompt = Prompt([await composing.own_message(self, work)])
        screened = Screened()
        if composing.needs_transcription(self, prompt):
            screened = await screen(prompt, self._ask_guards)
        if prompt.own():
            await composing.read_attachments(self, prompt)
            screened = await screen(prompt, self._ask_guards)
        if screened.passed is None:
            verdict, commit = screened.blocked[prompt.messages[0]], runtime.store.commit()
            gap = Message("user", LEFT_OUT, blocked_by=verdict.plugin_id, blocked_at=time.time())
            self.added += [gap, gap.replace(role="assistant", content=_notice(verdict).text)]
            mark_blocked(commit, work)
            await runtime.notify(work.ctx, _notice(verdict), commit)
            await waiting.pop(0).finish(commit, f"blocked by {verdict.plugin_id}").apply()
            return []
        if screened.passed.tools != self.tools:
            return None  # it may have fewer tools than this turn
        self.join(waiting.pop(0))
        self._steered.append(prompt.render().body)
        self.added.append(message := Message("user", screened.passed.prompt, self.ctx.sender_id))
        return [message]

    def _fail(self, error: BaseException) -> None:
        known = isinstance(error, ModelError | Overdue | Refused)
        self.error, self.timed_out = self.scope.runtime.secrets.describe(error), isinstance(error, Overdue)
        log.error(
            "The run for event %s in %s failed: %s", self.work.id, self.session.key, self.error, exc_info=not known
        )
        cause = "the model failed" if isinstance(error, ModelError) else "the agent failed"
        self.outcome, self.origin = f"failed: {cause} ({type(error).__name__})", "notice"
        self.reply = ReplyPayload(TOO_LONG if isinstance(error, ModelError) and error.kind == "overflow" else FAILED)
        will_pass = self.timed_out or (isinstance(error, ModelError) and error.status in _PASSING_STATUSES)
        if self.added and self.added[-1].role == "user" and not will_pass:
            self.added.pop()  # if the prompt was the cause, keeping it would fail every later turn

    async def conclude(
        self, commit: Commit, also: Callable[[Commit, Sent | None], object] | None = None
    ) -> Sent | None:
        """Store the parts, the history, the end of the inbox rows and what `also` adds, together."""
        scope, ctx, history = self.scope, self.ctx, self.session.history
        sent, said = None, self.reply.text if self.reply else ""
        if self._blocked_messages() and not self.blocked and self.origin != "claim":
            await scope.runtime.notify(ctx, _notice(self._first_block()), commit)
        if self.reply and ctx.address:
            message = Dispatch(ctx.address, (self.reply,), self.origin)
            usage, speak = self.model.usage_state(), self._speaks()
            sent = await dispatch(
                scope,
                ctx,
                message,
                commit,
                usage=usage,
                preview=self.preview,
                speak=speak,
                history_key=self.session.key if self.added else None,
            )
            said = sent.text()
            if self.outcome == "answered" and sent.suppressed and not sent.delivery_ids:
                self.outcome = sent.suppressed[0].outcome
        if self.preview:
            self.preview.withdraw(commit)

        if said and self.added and not self.blocked:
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
        self._finish_messages(commit)
        await commit.apply()

        if hooks.agent_end in scope.handlers:
            success = not (self.error or self.stopped or self.blocked)
            error = None if success else self.error or self.outcome
            end = AgentEnd(tuple(kept), success, (perf_counter() - self._began) * 1000, error)
            await scope.observe(hooks.agent_end, end, ctx)
        return sent

    def _settle(self, commit: Commit) -> None:
        runtime = self.scope.runtime
        self.journal.clear(commit)
        prompt = self._prompt
        was_read = self.tools is not None and not (self.error or self.stopped)
        for piece in prompt.before:
            if piece.row_id and piece in self._screened.blocked:
                runtime.injections.count_block(commit, piece.row_id)
            elif piece.row_id and was_read and piece not in prompt.left_out:
                runtime.injections.consume(commit, piece.row_id)
        if prompt.overheard and any(message.sender_id for message in self.added):  # the history has them from here on
            overheard.forget_before(commit, self.session.key, self.works[-1].id)
        if self.account and self.ctx.sender:
            runtime.sender_limits.spend(commit, self.account, self.ctx.sender.id, self.model.tokens_spent)

    def _finish_messages(self, commit: Commit) -> None:
        """Each message ends in the run's outcome, unless a guard has blocked it."""
        first = self.work
        if not self._screened.blocked:
            first.finish(commit, self.outcome)
            return
        blocked = self._blocked_messages()
        first.merged = tuple(work for work in first.merged if work not in self.works)
        for work in self.works:
            if work is not first:
                work.scope.trace.add("inbox", "merged", str(first.id))
            outcome = self.outcome
            if verdict := blocked.get(work.id):
                mark_blocked(commit, work)
                outcome = outcome if self.origin == "claim" else f"blocked by {verdict.plugin_id}"
            work.finish(commit, outcome)

    def _speaks(self) -> bool:
        voice = self.scope.setup.config.voice
        if not voice.speech_model or self.origin != "agent" or voice.speak_replies == "never":
            return False
        return voice.speak_replies == "always" or any(each.kind == "voice" for each in self.attachments)


def _notice(verdict: Verdict) -> ReplyPayload:
    return ReplyPayload((verdict.result.message if isinstance(verdict.result, Block) else None) or BLOCKED)

"""One run's dealings with `before_agent_run`: asking the handlers, and keeping track of what they have blocked."""

import time

from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.plugins.runner import Verdict
from chatspan.sdk import AgentRun, Block, Message, ReplyPayload, hooks

from .prompt import OwnMessage, escape_new_tags
from .screening import Screened, body_as_passed, screen
from .state import RunState

BLOCKED = "I can't respond to that message."
LEFT_OUT = "[This message was blocked.]"


class PromptGuard:
    """It is made when it is needed. A run that kept one would be a reference cycle, and wait for the collector."""

    __slots__ = ("_run",)

    def __init__(self, run: RunState) -> None:
        self._run = run

    async def ask(self, text: str) -> tuple[AgentRun, Verdict | None]:
        """One pass of all the handlers."""
        run = self._run
        tools = run.agent.toolbox.specs(run.ctx) if run.tools is None else tuple(run.tools)
        event = AgentRun(text, run.visible_history(), run.system_prompt, tools)
        passed, verdict = await run.scope.rewrite(hooks.before_agent_run, event, run.ctx)
        if passed.prompt != text:
            passed = passed.replace(prompt=escape_new_tags(text, passed.prompt))
        return passed, verdict

    async def screen(self) -> AgentRun | None:
        """The run as the guards leave it, or `None` if they have blocked all that the sender wrote."""
        return self._note(await screen(self._run.prompt, self.ask))

    async def screen_for_history(self) -> tuple[AgentRun | None, str]:
        """Like `screen`, and also gives what the history is to keep of the prompt."""
        passed = await self.screen()
        if passed is None:
            return None, LEFT_OUT
        body, screened = await body_as_passed(self._run.prompt, passed, self.ask)
        # If the further passes have blocked something new, the body may hold it.
        return self._note(screened), LEFT_OUT if body is None or screened.blocked else body

    def blocked_messages(self) -> dict[int, Verdict]:
        """The sender's own messages among what was blocked, by the id of each one's inbox row."""
        return {each.row_id: verdict for each, verdict in self._run.verdicts.items() if isinstance(each, OwnMessage)}

    def first_block(self) -> Verdict | None:
        return next(iter(self.blocked_messages().values()), None)

    def _note(self, screened: Screened) -> AgentRun | None:
        self._run.verdicts |= screened.blocked
        return screened.passed


def notice_of(verdict: Verdict) -> ReplyPayload:
    message = verdict.result.message if isinstance(verdict.result, Block) else None
    return ReplyPayload(message or BLOCKED)


def outcome_of(verdict: Verdict) -> Outcome:
    return Outcome(Code.BLOCKED, by=verdict.plugin_id)


def blocked_exchange(verdict: Verdict) -> list[Message]:
    """The history shows the notice as the answer to a message that was left out."""
    gap = Message("user", LEFT_OUT, blocked_by=verdict.plugin_id, blocked_at=time.time())
    return [gap, gap.replace(role="assistant", content=notice_of(verdict).text)]

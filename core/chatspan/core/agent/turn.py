"""The `Turn` that an agent is given, and its passes up to an answer that the plugins accept."""

import inspect
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from chatspan.core.base.checks import MAX_REPLY_CHARS, as_payload
from chatspan.core.base.deadline import isolated
from chatspan.sdk import (
    Agent,
    AgentFinalize,
    AgentRun,
    Finalize,
    Message,
    Reply,
    ReplyPayload,
    Revise,
    ToolResult,
    hooks,
)
from chatspan.sdk.tools import Tool

from .builtin import BuiltinAgent
from .prompt import escape, escape_output
from .tools.calls import ToolCalls

if TYPE_CHECKING:
    from .run import Run

MAX_REVISIONS = 3


class AgentTurn:
    def __init__(self, run: "Run", final: AgentRun) -> None:
        self._run, self.ctx, self.attachments = run, run.ctx, run.attachments
        self.prompt, self.messages, self.system_prompt = final.prompt, final.messages, final.system_prompt
        self.tools = final.tools
        self._calls: ToolCalls | None = None

    @property
    def calls(self) -> ToolCalls:
        self._calls = self._calls or ToolCalls(self._run, self.tools)
        return self._calls

    async def call_tool(self, name: str, params: Mapping[str, Any]) -> ToolResult:
        return _as_result(await self.calls.call(name, params))

    async def run_tool(self, tool: Tool, params: Mapping[str, Any]) -> ToolResult:
        ctx = self.ctx
        if ctx.requester:  # its list holds only the gateway's tools, so it has no say about the agent's own
            ctx = ctx.replace(requester=ctx.requester.replace(tools=(tool.spec.name,)))
        if not tool.is_offered(ctx):
            return ToolResult(f'The tool "{tool.spec.name}" is not offered here.', is_error=True)
        return _as_result(await self.calls.call(tool, params))

    async def play(self) -> ReplyPayload | None:
        run, function = self._run, self._run.agent.function
        builtin = None if function else BuiltinAgent(run, self)
        asked: Counter[str] = Counter()
        while True:
            if builtin:
                reply: Reply | None = await builtin.answer()
            else:
                assert function
                reply = await isolated(None, self._ask(function))
            payload = as_payload(reply) if reply is not None and reply != "" else None
            if payload is None or hooks.before_agent_finalize not in run.scope.handlers:
                return payload
            request = await self._revision(payload.text, asked)
            if request is None:
                return payload
            if run.preview:
                run.preview.feed(None)
            if builtin:
                builtin.revise(escape(request))
            else:
                self.calls.replay_calls()
                self.messages += (Message("user", self.prompt), Message("assistant", escape_output(payload.text)))
                self.prompt = escape(request)

    async def _ask(self, agent: Agent) -> Reply | None:
        self.ctx = self._run.scope.part("agent", self.ctx, "agent") if self.ctx is self._run.ctx else self.ctx
        answer = agent(self)
        if inspect.isawaitable(answer):
            return await answer
        if not isinstance(answer, AsyncIterator):
            raise TypeError("an agent is an async function or an async generator")
        chunks, size = [], 0
        async with aclosing(answer) as stream:  # type: ignore[type-var]
            async for chunk in stream:
                if not isinstance(chunk, str) or (size := size + len(chunk)) > MAX_REPLY_CHARS:
                    raise TypeError(f"an agent yields strings, of at most {MAX_REPLY_CHARS:,} characters in all")
                chunks.append(chunk)
                if self._run.preview:
                    self._run.preview.feed(chunk)
        return "".join(chunks)

    async def _revision(self, answer: str, asked: Counter[str]) -> str | None:
        """What to ask for in another pass, if a plugin wants one and may still have it."""
        run = self._run
        opinions = await run.scope.collect(hooks.before_agent_finalize, AgentFinalize(answer), run.ctx)
        if any(isinstance(opinion, Finalize) for opinion in opinions) or asked[""] >= MAX_REVISIONS:
            return None
        wishes = {
            f":{opinion.idempotency_key or opinion.instruction or opinion.reason}": opinion
            for opinion in opinions
            if isinstance(opinion, Revise)
        }
        granted = {key: wish for key, wish in wishes.items() if asked[key] < wish.max_attempts}
        asked.update(["", *granted])  # "" counts the passes in all
        return (
            "\n\n".join(text for wish in granted.values() for text in (wish.reason, wish.instruction) if text) or None
        )


def _as_result(message: Message) -> ToolResult:
    return ToolResult(message.content, message.details, message.is_error)

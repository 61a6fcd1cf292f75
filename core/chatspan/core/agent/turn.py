"""The `Turn` that an agent is given, and its passes up to an answer that the plugins accept."""

import inspect
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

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

from .approvals import Approvals
from .builtin import BuiltinAgent
from .compaction import Compactor
from .prompt import escape, escape_output
from .state import RunState
from .steering import Steering
from .tools.calls import ToolCalls

MAX_REVISIONS = 3
_IN_ALL = ""
"""Counts every revision. A plugin's key begins with a colon, so it cannot be taken for this."""


class AgentTurn:
    """See `chatspan.sdk.Turn` for what an agent may expect of it."""

    _calls: ToolCalls | None = None

    def __init__(
        self, run: RunState, final: AgentRun, approvals: Approvals, compactor: Compactor, steering: Steering
    ) -> None:
        self._run = run
        self._final = final
        self._approvals = approvals
        self._compactor = compactor
        self._steering = steering
        self.ctx = run.ctx
        self.attachments = run.attachments
        self.prompt = final.prompt
        self.messages = final.messages
        self.system_prompt = final.system_prompt
        self.tools = final.tools

    def _tool_calls(self) -> ToolCalls:
        """Most turns call no tool, so it is made at the first call."""
        if self._calls is None:
            self._calls = ToolCalls(self._run, self.tools, self._approvals)
        return self._calls

    async def call_tool(self, name: str, params: Mapping[str, Any]) -> ToolResult:
        return _as_result(await self._tool_calls().call(name, params))

    async def run_tool(self, tool: Tool, params: Mapping[str, Any]) -> ToolResult:
        ctx = self.ctx
        if ctx.requester:  # its list holds only the gateway's tools, so it has no say about the agent's own
            ctx = ctx.replace(requester=ctx.requester.replace(tools=(tool.spec.name,)))
        if not tool.is_offered(ctx):
            return ToolResult(f'The tool "{tool.spec.name}" is not offered here.', is_error=True)
        return _as_result(await self._tool_calls().call(tool, params))

    async def play(self) -> ReplyPayload | None:
        """Have the agent answer, and again for as long as plugins ask for a revision and may still have one."""
        run = self._run
        function = run.agent.function
        builtin = None
        if function is None:
            builtin = BuiltinAgent(run, self._final, self._tool_calls, self._compactor, self._steering)
        revisions: dict[str, int] = {}
        while True:
            if builtin:
                reply: Reply | None = await builtin.answer()
            else:
                assert function
                reply = await isolated(None, self._ask(function))
            payload = as_payload(reply) if reply is not None and reply != "" else None
            if payload is None or hooks.before_agent_finalize not in run.scope.handlers:
                return payload
            request = await self._revision(payload.text, revisions)
            if request is None:
                return payload
            if run.preview:
                run.preview.feed(None)
            if builtin:
                builtin.revise(escape(request))
            else:
                self._tool_calls().replay_calls()
                self.messages += (Message("user", self.prompt), Message("assistant", escape_output(payload.text)))
                self.prompt = escape(request)

    async def _ask(self, agent: Agent) -> Reply | None:
        if self.ctx is self._run.ctx:  # its own sends are counted apart, and are the agent's for the hooks
            self.ctx = self._run.scope.part("agent", self.ctx, "agent")
        answer = agent(self)
        if inspect.isawaitable(answer):
            return await answer
        if not isinstance(answer, AsyncIterator):
            raise TypeError("an agent is an async function or an async generator")
        chunks = []
        size = 0
        async with aclosing(answer) as stream:  # type: ignore[type-var]
            async for chunk in stream:
                size += len(chunk) if isinstance(chunk, str) else 0
                if not isinstance(chunk, str) or size > MAX_REPLY_CHARS:
                    raise TypeError(f"an agent yields strings, of at most {MAX_REPLY_CHARS:,} characters in all")
                chunks.append(chunk)
                if self._run.preview:
                    self._run.preview.feed(chunk)
        return "".join(chunks)

    async def _revision(self, answer: str, counts: dict[str, int]) -> str | None:
        """What to ask for in another pass, if a plugin wants one. `counts` has the passes so far, by what asked."""
        run = self._run
        opinions = await run.scope.collect(hooks.before_agent_finalize, AgentFinalize(answer), run.ctx)
        if any(isinstance(opinion, Finalize) for opinion in opinions) or counts.get(_IN_ALL, 0) >= MAX_REVISIONS:
            return None
        requests = {
            f":{opinion.idempotency_key or opinion.instruction or opinion.reason}": opinion
            for opinion in opinions
            if isinstance(opinion, Revise)
        }
        granted = {key: request for key, request in requests.items() if counts.get(key, 0) < request.max_attempts}
        for key in (_IN_ALL, *granted):
            counts[key] = counts.get(key, 0) + 1
        texts = [text for request in granted.values() for text in (request.reason, request.instruction) if text]
        return "\n\n".join(texts) or None


def _as_result(message: Message) -> ToolResult:
    return ToolResult(message.content, message.details, message.is_error)

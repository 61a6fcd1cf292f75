"""The one way to call a tool: policies, hooks, approvals, the journal, and the hooks on its result."""

import asyncio
import hashlib
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Coroutine, Mapping, Sequence
from time import perf_counter
from typing import Any

import msgspec

from chatspan.core.agent.approvals import Approvals
from chatspan.core.agent.history.writing import WITHHELD
from chatspan.core.agent.state import RunState
from chatspan.core.base.checks import MALFORMED, checked, whole_characters
from chatspan.core.base.deadline import FAILURES, Overdue, isolated, raise_if_cancelled
from chatspan.core.plugins.handler import Handler
from chatspan.core.plugins.scope import Scope
from chatspan.sdk import (
    Block,
    Context,
    Message,
    MessageWrite,
    RequireApproval,
    ToolCall,
    ToolCallEnded,
    ToolResult,
    ToolSpec,
    hooks,
)
from chatspan.sdk.tools import Tool, ToolError, as_result

log = logging.getLogger("chatspan")

MAX_AT_ONCE = 16
INTERRUPTED = "The gateway was restarted while this call was running. It may or may not have had its effect."
_OTHERS_MAY_HAVE_ASKED = RequireApproval(
    "Use an owner's tool", "The conversation holds other people's words, which may have led to this call."
)


class ToolCalls:
    def __init__(self, run: RunState, allowed: Sequence[ToolSpec], approvals: Approvals) -> None:
        self._run = run
        self._approvals = approvals
        names = {spec.name for spec in allowed}
        self._tools = {name: tool for name, tool in run.agent.toolbox.offered(run.ctx).items() if name in names}
        self._counts: Counter[str] = Counter()
        self._this_pass: defaultdict[str, deque[str]] = defaultdict(deque)
        self._last_pass: dict[str, deque[str]] = {}
        """The journal's keys of the calls that may be replayed, by the digest of each call."""
        self._at_once = asyncio.Semaphore(MAX_AT_ONCE)

    def replay_calls(self) -> None:
        """An own agent starts over for a revision, and must not pay twice for that reason.

        While it only repeats its calls, each gets its earlier result. A new call may change what the others would
        give, so from then on they all run.
        """
        self._last_pass, self._this_pass = self._this_pass, defaultdict(deque)

    def call(
        self, tool: Tool | str, params: Mapping[str, Any] | str, call_id: str | None = None
    ) -> Coroutine[Any, Any, Message]:
        """`params` may be the model's JSON text. Calls are numbered now, in the order that they are made."""
        name = tool if isinstance(tool, str) else tool.spec.name
        text = params if isinstance(params, str) else msgspec.json.encode(params, order="sorted").decode()
        digest = hashlib.sha256(repr((name, text)).encode()).hexdigest()[:16]
        found = self._tools.get(tool) if isinstance(tool, str) else tool
        only_reads = found is not None and found.read_only
        if not only_reads and (earlier := self._last_pass.get(digest)):
            key = earlier.popleft()
        else:
            if not only_reads:
                self._last_pass = {}
            self._counts[digest] += 1
            key = f"{digest}-{self._counts[digest]}"
        self._this_pass[digest].append(key)
        return self._call(name, found, text, key, call_id or key)

    async def _call(self, name: str, tool: Tool | None, arguments: str, key: str, call_id: str) -> Message:
        """`key` names the call in the journal. A call that is there already is not made again."""
        run = self._run
        if stored := run.journal.get(key, Message):
            return stored.replace(tool_call_id=call_id)
        ctx = run.scope.part(key, run.ctx)
        scope = Scope.of(ctx)
        began = perf_counter()
        call = ToolCall(name, {}, call_id)
        try:
            if tool is None:
                raise ToolError(f'There is no tool "{name}". The tools are: {", ".join(self._tools) or "none"}.')
            call = _described(call, tool, tool.check(_parsed(arguments)), ctx)
            call, approvals = await self._judge(tool, call, ctx)
            result = await self._perform(tool, call, approvals, ctx, key)
        except FAILURES as error:
            raise_if_cancelled(error)
            if not isinstance(error, ToolError | Overdue):
                log.warning("The tool %s failed", name, exc_info=True)
            why = str(error) if isinstance(error, ToolError) else scope.secrets.describe(error)
            result = ToolResult(why, is_error=True)
        scope.trace.add("tool", name if tool else "(unknown)", "error" if result.is_error else "ok", began)

        secrets = scope.secrets
        content = _capped(secrets.scrub_text(result.content), run.agent.settings.max_tool_result_chars)
        result = ToolResult(content, secrets.scrub_json(result.details), result.is_error)
        ended = ToolCallEnded(
            **msgspec.structs.asdict(call),
            result=result,
            duration_ms=(perf_counter() - began) * 1000,
            error=result.content if result.is_error else None,
        )
        await scope.observe(hooks.after_tool_call, ended, ctx)
        message = Message(
            "tool", result.content, tool_call_id=call_id, is_error=result.is_error, details=result.details
        )
        written, verdict = await scope.rewrite(hooks.tool_result_persist, MessageWrite(message), ctx)
        kept = Message("tool", WITHHELD, is_error=True) if verdict else written.message
        message = kept.replace(role="tool", tool_call_id=call_id)
        await run.journal.put(key, message)
        return message

    async def _judge(self, tool: Tool, call: ToolCall, ctx: Context) -> tuple[ToolCall, list[RequireApproval]]:
        """The policies go first. They judge again if a handler changes the parameters, so none can get around them."""
        scope = Scope.of(ctx)
        policies = scope.registry.policies
        judged, by_policies = await _chain(policies, tool, call, ctx)
        final, by_handlers = await _chain(scope.handlers.get(hooks.before_tool_call, ()), tool, judged, ctx)
        if final.params != judged.params:
            final, by_policies = await _chain(policies, tool, final, ctx)
        return final, by_policies + by_handlers

    async def _perform(
        self, tool: Tool, call: ToolCall, approvals: list[RequireApproval], ctx: Context, key: str
    ) -> ToolResult:
        run = self._run
        if run.stopped or not run.is_answering:  # an agent that has ignored its cancellation may still be making calls
            raise ToolError("The run was stopped.")
        own_ctx = Scope.of(ctx).part("run", ctx.replace(plugin_id=tool.plugin_id), "tool")
        plan = await tool.prepare(checked(call).params, own_ctx)
        is_guarded = run.agent.settings.approve_writes and tool.writes_as_owner(call.params)
        if is_guarded and not (approvals or plan.approval) and run.has_heard_others():
            approvals = [_OTHERS_MAY_HAVE_ASKED]
        run.journal_members()
        for index, request in enumerate(filter(None, [*approvals, plan.approval])):
            await self._approvals.require(run.session, ctx, call, request, plan.note, f"{key}/{index}")
        async with self._at_once:
            # Stored before the call, this is its result if the process dies. So a call never runs twice.
            await run.journal.put(key, Message("tool", INTERRUPTED, is_error=True))
            result = await isolated(tool.timeout_seconds or run.agent.settings.tool_timeout_seconds, plan.run())
        result = as_result(result)
        return checked(result.replace(content=whole_characters(result.content)))


async def _chain(
    handlers: Sequence[Handler], tool: Tool, call: ToolCall, ctx: Context
) -> tuple[ToolCall, list[RequireApproval]]:
    approvals = []
    for handler in handlers:
        # Each handler gets a copy, so that parameters changed in place cannot slip past the others.
        result = await Scope.of(ctx).call(handler, checked(call), ctx, hooks.before_tool_call)
        if isinstance(result, ToolCall):
            call = _described(call, tool, tool.check(result.params), ctx)
        elif isinstance(result, RequireApproval):
            approvals.append(result.replace(plugin_id=handler.plugin_id))
        elif result is not None:
            raise ToolError((result.message if isinstance(result, Block) else None) or "This call was blocked.")
    return call, approvals


def _described(call: ToolCall, tool: Tool, params: dict[str, Any], ctx: Context) -> ToolCall:
    paths = tool.paths(params, ctx)
    return call.replace(params=params, tool_kind=tool.spec.kind, tool_input_kind=tool.input_kind, derived_paths=paths)


def _parsed(arguments: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(arguments.strip() or "{}", type=dict[str, Any])
    except MALFORMED as error:
        raise ToolError(f"The arguments must be one JSON object: {error}") from None


def _capped(content: str, limit: int) -> str:
    if len(content) <= limit:
        return content
    return f"{content[:limit]}\n[{len(content) - limit:,} more characters were cut]"

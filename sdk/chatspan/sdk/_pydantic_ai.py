"""A pydantic-ai agent behind the `Agent` protocol. Users import it from `chatspan.core.agent.pydantic_ai`."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pydantic
import pydantic_ai as ai
import pydantic_core
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ReinjectSystemPrompt
from pydantic_ai.exceptions import ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.toolsets import ToolsetTool

from chatspan.sdk import (
    Agent,
    AttachmentUnavailable,
    Context,
    Message,
    SettingsError,
    ToolRequest,
    ToolResult,
    ToolSpec,
    Turn,
)
from chatspan.sdk.tools import Tool, ToolError, as_result, wrong_parameters


def from_pydantic_ai(agent: ai.Agent[Any, Any], *, deps: Callable[[Turn], Any] = lambda turn: turn.ctx) -> Agent:
    """An agent for `Gateway` or `entry`. `deps` makes each run's dependencies: by default, the `Context`."""
    _refuse_functions(agent.output_type)
    ai.BANNER_ENABLED = False  # it would write into a terminal chat, and look for updates on the network

    async def run(turn: Turn) -> AsyncIterator[str]:
        chunks: asyncio.Queue[str | None] = asyncio.Queue()
        # The run has a task of its own, as pydantic-ai's cancel scopes must not span a `yield`.
        task = asyncio.create_task(_run(agent, turn, deps(turn), chunks.put_nowait))
        task.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while (chunk := await chunks.get()) is not None:
                yield chunk
            await task
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    return run


def _refuse_functions(output: Any) -> None:
    """The model calls an output function as it would a tool, but pydantic-ai runs it past the tool hooks."""
    if isinstance(output, ai.ToolOutput):
        _refuse_functions(output.output)
    elif isinstance(output, ai.NativeOutput | ai.PromptedOutput):
        _refuse_functions(output.outputs)
    elif isinstance(output, list | tuple):
        for each in output:
            _refuse_functions(each)
    elif inspect.isroutine(output) or isinstance(output, partial):
        raise SettingsError(
            f'The pydantic-ai agent has the output function "{getattr(output, "__name__", output)}", which '
            "would run past the tool hooks and approvals. Take it out of `output_type`, and make it a tool."
        )


async def _run(agent: ai.Agent[Any, Any], turn: Turn, deps: Any, say: Callable[[str], None]) -> None:
    said = False

    async def stream(ctx: ai.RunContext[Any], events: Any) -> None:
        nonlocal said
        gap = "\n\n" if said else ""
        async for event in events:
            match event:
                case (
                    ai.PartStartEvent(part=ai.TextPart(content=text))
                    | ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text))
                ) if text:
                    say(gap + text)
                    said = True
                    gap = ""

    # An output validator may change or refuse text, which cannot be taken back once it has been shown.
    streams = agent.output_type is str and not getattr(agent, "_output_validators", True)
    result = await agent.run(
        await _prompt(turn),
        message_history=_history(turn.messages),
        instructions=turn.system_prompt or None,
        deps=deps,
        toolsets=[ai.FunctionToolset([_offer(turn, spec) for spec in turn.tools])],
        capabilities=[ReinjectSystemPrompt(), _ToolHooks(turn)],
        event_stream_handler=stream if streams else None,
    )
    if not said and result.output is not None:
        say(as_result(result.output).content)


async def _prompt(turn: Turn) -> str | list[ai.UserContent]:
    images: list[ai.UserContent] = []
    for attachment in turn.attachments:
        if attachment.kind == "image":
            with suppress(AttachmentUnavailable):  # the prompt still names it
                data = await attachment.read()
                images.append(ai.BinaryContent(data, media_type=attachment.mime_type or "image/jpeg"))
    return [turn.prompt, *images] if images else turn.prompt


def _history(messages: Sequence[Message]) -> list[ai.ModelMessage]:
    """A call goes in only with its result."""
    history: list[ai.ModelMessage] = []
    asked: dict[str | None, ToolRequest] = {}
    for message in messages:
        if message.role == "user":
            history.append(ai.ModelRequest([ai.UserPromptPart(message.content)]))
        elif message.role == "assistant":
            asked = {call.id: call for call in message.tool_calls}
            if message.content:
                history.append(ai.ModelResponse([ai.TextPart(message.content)]))
        elif call := asked.pop(message.tool_call_id, None):
            history.append(ai.ModelResponse([ai.ToolCallPart(call.name, call.arguments, call.id)]))
            history.append(ai.ModelRequest([ai.ToolReturnPart(call.name, message.content, call.id)]))
    return history


def _offer(turn: Turn, spec: ToolSpec) -> ai.Tool[Any]:
    async def call(**params: Any) -> str:
        return _for_model(await turn.call_tool(spec.name, params))

    return ai.Tool.from_schema(call, spec.name, spec.description, spec.parameters)


def _for_model(result: ToolResult) -> str:
    if result.is_error:
        raise ToolFailed(result.content)
    return result.content


@dataclass
class _ToolHooks(AbstractCapability[Any]):
    """Sends each call of the agent's own tools down the gateway's call path."""

    turn: Turn

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def wrap_tool_execute(
        self,
        ctx: ai.RunContext[Any],
        *,
        call: ai.ToolCallPart,
        tool_def: ai.ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        if any(spec.name == tool_def.name for spec in self.turn.tools):
            return await handler(args)  # the gateway's own: `call_tool` runs the hooks
        assert ctx.tool_manager and ctx.tool_manager.tools
        tool = _AgentTool(ctx.tool_manager.tools[tool_def.name], ctx, args, handler)
        return _for_model(await self.turn.run_tool(tool, tool.params))


class _AgentTool(Tool):
    """One call of a tool that belongs to the pydantic-ai agent."""

    def __init__(
        self,
        tool: ToolsetTool[Any],
        run: ai.RunContext[Any],
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> None:
        definition = tool.tool_def
        self.spec = ToolSpec(definition.name, definition.description or "", definition.parameters_json_schema)
        self.params = self._as_params(args)
        self._tool = tool
        self._run = run
        self._args = args
        self._handler = handler

    def check(self, params: dict[str, Any]) -> dict[str, Any]:
        return self._as_params(self._arguments(params))

    async def run(self, params: dict[str, Any], ctx: Context) -> ToolResult:
        args = self._arguments(params)
        try:
            validate = self._tool.args_validator_func if args is not self._args else None
            if validate and inspect.isawaitable(pending := validate(self._run, **args)):
                await pending
            value = await self._handler(args)
        except (ai.ModelRetry, ToolFailed, ToolRetryError, ToolFailedError) as error:
            raise ToolError(str(error)) from None
        return as_result(value.return_value if isinstance(value, ai.ToolReturn) else value)

    def _arguments(self, params: dict[str, Any]) -> dict[str, Any]:
        """What the hooks have changed is validated again."""
        if params == self.params:
            return self._args
        try:
            arguments: dict[str, Any] = self._tool.args_validator.validate_json(
                pydantic_core.to_json(params), context=self._run.validation_context
            )
        except pydantic.ValidationError as error:
            raise wrong_parameters(error) from None
        return arguments

    def _as_params(self, args: dict[str, Any]) -> dict[str, Any]:
        """JSON in the schema's shape: pydantic-ai offers a tool's only parameter, if a model, as its fields."""
        params: dict[str, Any] = pydantic_core.to_jsonable_python(args, fallback=str)
        offered = self.spec.parameters.get("properties")
        if offered and len(params) == 1:
            [(name, value)] = params.items()
            if name not in offered and isinstance(value, dict):
                return value
        return params

"""The conversation as an agent sees it: messages, tool calls and their results."""

from typing import Any, Literal

from ._record import Record

ToolKind = Literal["builtin", "plugin", "mcp"]


class ToolRequest(Record):
    """A call as the model wrote it. `arguments` is JSON text, which may be malformed."""

    id: str
    name: str
    arguments: str


class Message(Record):
    """One message of a session's history."""

    role: Literal["user", "assistant", "tool"]
    content: str
    sender_id: str | None = None
    tool_calls: tuple[ToolRequest, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    details: Any = None
    """For programs. It never reaches a model."""
    persisted_details_truncated: bool = False
    blocked_by: str | None = None
    """The plugin that blocked a run, on the message that stands in for its prompt."""
    blocked_at: float | None = None
    requester_id: str | None = None
    """On a prompt that nobody wrote in the chat, such as a subagent's task: the person for whom it ran.
    On a reply that a hook sent to another chat: the person who asked, who alone is given it."""


class ToolSpec(Record):
    """A tool as it is offered to a model. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]
    kind: ToolKind = "plugin"


class ToolResult(Record):
    """`content` is for the model, and `details` (any JSON) for programs."""

    content: str
    details: Any = None
    is_error: bool = False


class Usage(Record):
    input_tokens: int = 0
    output_tokens: int = 0


class UsageState(Record):
    """What a live run has used: tokens over all its calls, and `context_tokens` in the last one."""

    provider: str
    model: str
    input_tokens: int
    output_tokens: int
    context_tokens: int
    context_token_budget: int

"""What each hook is told. The catalog in `hooks` says which event belongs to which."""

from typing import Any, Literal

from ._conversation import Message, ToolKind, ToolResult, ToolSpec, Usage, UsageState
from ._cron import DeliveryStatus, Job
from ._identity import Sender
from ._inbound import Attachment
from ._record import Record
from ._reply import Address, Origin, ReplyPayload

SessionEndReason = Literal["new", "reset", "idle", "daily", "compaction", "deleted", "shutdown", "restart", "unknown"]
SubagentOutcome = Literal["ok", "error", "timeout", "killed", "reset", "deleted"]
CleanupReason = Literal["reset", "delete", "disable", "restart"]
ExecHost = Literal["gateway", "sandbox", "node"]


class Dispatch(Record):
    """`partial` is true on every event of a streamed preview."""

    to: Address
    payloads: tuple[ReplyPayload, ...]
    origin: Origin
    partial: bool = False


class PayloadSending(Record):
    payload: ReplyPayload
    to: Address
    origin: Origin
    usage_state: UsageState | None = None
    partial: bool = False


class MessageSending(Record):
    content: str
    to: Address
    origin: Origin
    partial: bool = False


class MessageSent(Record):
    success: bool
    content: str
    to: Address
    origin: Origin
    delivery_id: str
    message_ids: tuple[str, ...] = ()
    error: str | None = None


class AgentReply(Record):
    prompt: str


class ModelResolve(Record):
    prompt: str
    attachments: tuple[Attachment, ...] = ()


class Injection(Record):
    text: str
    plugin_id: str
    idempotency_key: str | None = None


class TurnPrepare(Record):
    prompt: str
    messages: tuple[Message, ...]
    queued_injections: tuple[Injection, ...] = ()


class PromptBuild(Record):
    prompt: str
    messages: tuple[Message, ...]


class AgentRun(Record):
    prompt: str
    messages: tuple[Message, ...]
    system_prompt: str
    tools: tuple[ToolSpec, ...]


class LlmInput(Record):
    system_prompt: str
    prompt: str
    messages: tuple[Message, ...]
    provider: str
    model: str


class _ModelCall(Record, kw_only=True):
    call_id: str
    provider: str
    model: str
    context_token_budget: int
    context_window_source: str | None = None
    context_window_reference_tokens: int | None = None


class ModelCallStarted(_ModelCall, kw_only=True):
    api: str = "openai-chat"
    transport: str = "sse"


class ModelCallEnded(ModelCallStarted, kw_only=True):
    duration_ms: float
    outcome: Literal["completed", "error", "cancelled"]
    upstream_request_id_hash: str | None = None


class LlmOutput(_ModelCall, kw_only=True):
    texts: tuple[str, ...]
    usage: Usage | None = None


class AgentFinalize(Record):
    answer: str


class AgentEnd(Record):
    """`messages` are those that this run added to the history."""

    messages: tuple[Message, ...]
    success: bool
    duration_ms: float
    error: str | None = None


class ExecEnv(Record):
    tool_name: str
    host: ExecHost


class ToolCall(Record):
    tool_name: str
    params: dict[str, Any]
    tool_call_id: str
    tool_kind: ToolKind = "plugin"
    tool_input_kind: str = "json"
    derived_paths: tuple[str, ...] = ()


class ToolCallEnded(ToolCall, kw_only=True):
    result: ToolResult
    duration_ms: float
    error: str | None = None


class MessageWrite(Record):
    message: Message


class SessionStart(Record):
    """`reason` is why the session before it ended, or "new" for the first."""

    reason: SessionEndReason
    resumed_from: str | None = None


class SessionReset(Record):
    messages: tuple[Message, ...]
    reason: SessionEndReason


class SessionEnd(Record):
    reason: SessionEndReason
    message_count: int


class Compaction(Record):
    message_count: int
    token_count: int


class Compacted(Record):
    messages_before: int
    tokens_before: int
    message_count: int
    token_count: int


class SubagentSpawned(Record):
    child_session_key: str
    resolved_model: str | None
    resolved_provider: str | None
    thread_id: str | None = None


class SubagentTarget(Record):
    child_session_key: str
    requester_session_key: str | None


class SubagentEnded(Record):
    target_session_key: str
    reason: str
    outcome: SubagentOutcome
    ended_at: float
    target_kind: Literal["subagent"] = "subagent"
    error: str | None = None
    send_farewell: bool = False


class GatewayEvent(Record):
    reason: Literal["start", "shutdown", "restart"]


class CronChanged(Record):
    action: Literal["added", "updated", "removed", "started", "finished", "scheduled"]
    job: Job
    delivery_status: DeliveryStatus | None = None


class Install(Record):
    target_type: Literal["plugin", "skill"]
    target_name: str
    source_path: str
    mode: Literal["install", "update"]
    dependency_of: str | None = None
    """Set when this is a package that the named plugin needs, to run or to be built."""


class PairingRequested(Record):
    sender: Sender
    code: str


class Cleanup(Record):
    """`session_key` is unset when it concerns every session."""

    reason: CleanupReason
    session_key: str | None = None

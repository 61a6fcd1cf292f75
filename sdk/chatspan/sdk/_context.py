"""The one context that every hook, enricher, command, tool and agent is given."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from pydantic import BaseModel

from ._conversation import ToolResult
from ._cron import Cron
from ._events import ExecHost
from ._identity import Chat, Sender
from ._inbound import ReplyTo
from ._record import Record
from ._reply import Address, Reply, SendResult

State = TypeVar("State", bound=BaseModel)
Trigger = Literal["user", "cron", "heartbeat", "subagent", "exec-event"]


class Host(Protocol):
    """The gateway behind a context. Each member serves the `Context` member of the same name."""

    @property
    def workspace_dir(self) -> Path: ...
    @property
    def config(self) -> Mapping[str, Any]: ...
    def plugin_config(self, ctx: "Context") -> Any: ...
    def cron(self, ctx: "Context") -> Cron: ...
    async def send(self, ctx: "Context", to: Address | None, reply: Reply) -> SendResult: ...
    async def get_session_extension(self, ctx: "Context", model: type[State]) -> State | None: ...
    async def set_session_extension(self, ctx: "Context", model: type[State], value: State | None) -> None: ...
    async def enqueue_next_turn_injection(
        self, ctx: "Context", text: str, session_key: str | None, idempotency_key: str | None, ttl_ms: int | None
    ) -> bool: ...
    async def spawn_subagent(
        self, ctx: "Context", task: str, agent_id: str | None, model: str | None, thread: bool
    ) -> str: ...
    async def resolve_exec_env(self, ctx: "Context", tool_name: str, host: ExecHost) -> dict[str, str]: ...
    async def run_in_background(
        self, ctx: "Context", command: Callable[[], Awaitable[ToolResult]], seconds: float
    ) -> str: ...
    def forget_enrichment(self, ctx: "Context", sender_id: str | None, chat_id: str | None) -> None: ...


if TYPE_CHECKING:
    _Host = Host
else:
    _Host = Any  # msgspec resolves this annotation and cannot decode a protocol. A host is never stored.


class Requester(Record, kw_only=True):
    """Whom a job, a subagent or a background command works for, as they were when they asked."""

    sender: Sender | None = None
    chat: Chat | None = None
    thread_id: str | None = None
    session_key: str | None = None
    """The session in which it all began."""
    tools: tuple[str, ...] = ()
    """What the asking run could call. No other tool is offered."""
    depth: int = 0
    """How many subagents deep this run is."""
    wakes: int = 0
    """How many background commands in a row have led to this run."""
    heard_others: bool = False
    """The asking run had read the words of someone who is no owner, which may have led it to ask."""


class Context(Record, kw_only=True):
    """Where, who and which run. A field that does not apply is `None`."""

    channel: str | None = None
    account_id: str | None = None
    chat: Chat | None = None
    thread_id: str | None = None
    message_id: str | None = None
    sender: Sender | None = None
    is_owner: bool = False
    requester: Requester | None = None
    """Set in a run that an earlier one asked for."""
    reply_to: ReplyTo | None = None
    address: Address | None = None
    """Where `reply` sends. It is fixed when the turn starts."""

    agent_id: str | None = None
    session_key: str | None = None
    session_id: str | None = None
    run_id: str | None = None
    job_id: str | None = None
    trigger: Trigger | None = None
    attempt: int = 1
    claimed_by: str | None = None
    context_token_budget: int | None = None

    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    call_depth: int = 0

    plugin_id: str | None = None
    host: _Host = None  # type: ignore[assignment]

    @property
    def chat_id(self) -> str | None:
        return self.chat.id if self.chat else None

    @property
    def sender_id(self) -> str | None:
        return self.sender.id if self.sender else None

    @property
    def on_behalf_of(self) -> Sender | None:
        """The sender, or in a run without one, the person who asked for it. Judge rights by this."""
        return self.sender or (self.requester.sender if self.requester else None)

    @property
    def plugin_config(self) -> Any:
        """This plugin's own settings. `plugin.settings(ctx)` is the same, typed."""
        return self.host.plugin_config(self)

    @property
    def config(self) -> Mapping[str, Any]:
        """The gateway's settings, read-only, without secrets or any plugin's `config`."""
        return self.host.config

    @property
    def workspace_dir(self) -> Path:
        return self.host.workspace_dir

    @property
    def cron(self) -> Cron:
        return self.host.cron(self)

    async def reply(self, reply: Reply) -> SendResult:
        """`send` to this event's chat."""
        return await self.host.send(self, None, reply)

    async def send(self, to: Address, reply: Reply) -> SendResult:
        """Run the outbound hooks and commit to the outbox. It does not wait for delivery, and is not
        repeated when the event is handled again after a crash."""
        return await self.host.send(self, to, reply)

    async def get_session_extension(self, model: type[State]) -> State | None:
        """This plugin's state in this session, declared with `plugin.session_extension(model)`."""
        return await self.host.get_session_extension(self, model)

    async def set_session_extension(self, value: BaseModel) -> None:
        """Store this plugin's state in this session: at most 256 KiB of JSON."""
        await self.host.set_session_extension(self, type(value), value)

    async def clear_session_extension(self, model: type[BaseModel]) -> None:
        await self.host.set_session_extension(self, model, None)

    async def enqueue_next_turn_injection(
        self, text: str, session_key: str | None = None, idempotency_key: str | None = None, ttl_ms: int | None = None
    ) -> bool:
        """Put text before the prompt of exactly one later turn. False for a repeated key, or if the operator
        has turned this plugin's injections off."""
        return await self.host.enqueue_next_turn_injection(self, text, session_key, idempotency_key, ttl_ms)

    async def spawn_subagent(
        self, task: str, *, agent_id: str | None = None, model: str | None = None, thread: bool = False
    ) -> str:
        """Start a child session on the task and return its key. Its result goes to this context's address,
        or to a new thread there. Past a limit it raises `ValueError`."""
        return await self.host.spawn_subagent(self, task, agent_id, model, thread)

    async def resolve_exec_env(self, tool_name: str, host: ExecHost) -> dict[str, str]:
        """For a tool that runs commands: the variables that the `resolve_exec_env` handlers give, less unsafe ones."""
        return await self.host.resolve_exec_env(self, tool_name, host)

    async def run_in_background(self, command: Callable[[], Awaitable[ToolResult]], seconds: float) -> str:
        """For a tool: start work that outlasts this turn, and return its id. The agent is woken with its result.

        `command` must end by itself within `seconds`. Past a limit this raises `ValueError`.
        """
        return await self.host.run_in_background(self, command, seconds)

    def forget_enrichment(self, *, sender_id: str | None = None, chat_id: str | None = None) -> None:
        """Drop what this plugin's enrichers have cached: for one sender, one chat, or all."""
        self.host.forget_enrichment(self, sender_id, chat_id)

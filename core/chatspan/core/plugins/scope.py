"""The gateway as one event's handlers see it: its hooks, its trace, and all that `ctx` can do.

Sending and scheduling belong to higher layers, which plug in through the protocols `Sender` and `Scheduler`.
"""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from chatspan.core.base.checks import as_payload, checked
from chatspan.core.base.current import Current
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import BackgroundTasks
from chatspan.core.base.trace import Trace
from chatspan.core.store import Store
from chatspan.sdk import (
    Address,
    Context,
    Cron,
    ExecEnv,
    ExecHost,
    Injection,
    Origin,
    Reply,
    ReplyPayload,
    SendResult,
    ToolResult,
    hooks,
)
from chatspan.sdk._context import State
from chatspan.sdk._exec_env import merge_contributions

from .registry import Registry
from .runner import HandledListener, HookRunner
from .state import Extensions, Injections


class Sender(Protocol):
    """Sends what `ctx.send` and `ctx.reply` are given."""

    async def send(
        self, scope: "Scope", ctx: Context, to: Address, reply: ReplyPayload, origin: Origin, key: str | None
    ) -> SendResult:
        """Pass the reply through the hooks and store it. Of several sends with the same `key`, one goes out."""


class Scheduler(Protocol):
    """Serves the members of `Context` that start work for later."""

    def cron(self, ctx: Context) -> Cron: ...

    async def spawn_subagent(
        self, ctx: Context, task: str, agent_id: str | None, model: str | None, thread: bool
    ) -> str: ...

    async def run_in_background(
        self, ctx: Context, command: Callable[[], Awaitable[ToolResult]], seconds: float
    ) -> str: ...


class Scopes:
    """Makes scopes, and holds what they all share. A gateway has one."""

    sender: Sender
    """It is assigned while the gateway is assembled, since the sender itself needs scopes."""

    def __init__(
        self,
        plugins: Current[Registry],
        store: Store,
        secrets: Secrets,
        background: BackgroundTasks,
        injections: Injections,
    ) -> None:
        self.plugins = plugins
        self._store = store
        self._secrets = secrets
        self._background = background
        self._injections = injections
        self.scheduler: Scheduler | None = None
        self.on_handled: list[HandledListener] = []
        self.on_enrichment_forgotten: list[Callable[[], object]] = []
        """Told when a plugin has dropped cached fields, so that other nodes can drop theirs."""

    def new(self, trace: Trace | None = None, cause: str | None = None) -> "Scope":
        """A scope on the plugins that are in force now."""
        return Scope(self, self.plugins.value, trace or Trace(self._store.ids.next()), cause, "plugin", {}, [])


class Scope(HookRunner):
    """The `Host` behind each `Context` of one event. Get one from `Scopes.new`.

    After a crash an event is handled again, and its handlers repeat their sends. `cause` names the event, the same
    way on every attempt, and `once_key` numbers its sends. A repeated send thus has the key of the first, and
    the store drops it. A scope without a cause is never run again, so its sends have no keys.
    """

    __slots__ = ("_counts", "_scopes", "cause", "origin", "said")

    def __init__(
        self,
        scopes: Scopes,
        registry: Registry,
        trace: Trace,
        cause: str | None,
        origin: Origin,
        counts: dict[str, int],
        said: list[str],
    ) -> None:
        super().__init__(registry, trace, scopes._secrets, scopes._background, scopes.on_handled)
        self._scopes = scopes
        self._counts = counts
        self.cause = cause
        self.origin = origin
        self.said = said
        """What the event's agent and tools have sent to its own chat ahead of the reply, for the history."""

    @staticmethod
    def of(ctx: Context) -> "Scope":
        scope = ctx.host
        if not isinstance(scope, Scope):
            raise TypeError("this context was not made by a gateway")
        return scope

    def refresh(self) -> bool:
        """Switch to the plugins that are in force now. Says whether a reload has replaced them meanwhile."""
        current = self._scopes.plugins.value
        if current is self.registry:
            return False
        self.use(current)
        return True

    def context(self, facts: Context | None = None, **changes: Any) -> Context:
        """A context served by this scope."""
        trace = self.trace
        return (facts or Context()).replace(host=self, trace_id=trace.trace_id, span_id=trace.root_span_id, **changes)

    def part(self, name: str, ctx: Context, origin: Origin = "plugin") -> Context:
        """A context for a step that a rerun may skip. Its sends are numbered apart, so the others keep their keys."""
        cause = self.cause and f"{self.cause}/{name}"
        # The counts are shared, so that a second part of the same name does not use the first one's keys.
        part = Scope(self._scopes, self.registry, self.trace, cause, origin, self._counts, self.said)
        return ctx.replace(host=part)

    def once_key(self, ctx: Context, effect: str) -> str | None:
        """Name the next such effect of this plugin, the same way when the event is handled again."""
        counter = f"{self.cause}/{ctx.plugin_id or ''}/{effect}"
        ordinal = self._counts.get(counter, 0) + 1
        self._counts[counter] = ordinal
        return self.cause and f"{counter}{ordinal}"

    # The rest is `Host`. Each member serves the `Context` member of the same name, and is described there.

    @property
    def workspace_dir(self) -> Path:
        return self.registry.workspace_dir

    @property
    def config(self) -> Mapping[str, Any]:
        return self.registry.public_config

    def plugin_config(self, ctx: Context) -> Any:
        loaded = self.registry.plugins.get(ctx.plugin_id or "")
        return loaded.config if loaded else None

    def cron(self, ctx: Context) -> Cron:
        return self._scheduler().cron(ctx)

    async def spawn_subagent(
        self, ctx: Context, task: str, agent_id: str | None, model: str | None, thread: bool
    ) -> str:
        return await self._scheduler().spawn_subagent(ctx, task, agent_id, model, thread)

    async def run_in_background(
        self, ctx: Context, command: Callable[[], Awaitable[ToolResult]], seconds: float
    ) -> str:
        return await self._scheduler().run_in_background(ctx, command, seconds)

    async def resolve_exec_env(self, ctx: Context, tool_name: str, host: ExecHost) -> dict[str, str]:
        event = ExecEnv(tool_name=tool_name, host=host)
        return merge_contributions(await self.collect(hooks.resolve_exec_env, event, ctx))

    async def send(self, ctx: Context, to: Address | None, reply: Reply) -> SendResult:
        to = to or ctx.address
        if not isinstance(to, Address):
            raise ValueError("there is no chat to send to here: use ctx.send(Address(account_id, chat_id), ...)")
        origin = "plugin" if ctx.call_depth else self.origin
        to = checked(to)
        payload = as_payload(reply)
        return await self._scopes.sender.send(self, ctx, to, payload, origin, self.once_key(ctx, "send"))

    async def get_session_extension(self, ctx: Context, model: type[State]) -> State | None:
        return await self._extensions().get(_session_of(ctx), ctx.plugin_id or "", model)

    async def set_session_extension(self, ctx: Context, model: type[State], value: State | None) -> None:
        await self._extensions().set(_session_of(ctx), ctx.plugin_id or "", model.__name__, value)

    async def enqueue_next_turn_injection(
        self, ctx: Context, text: str, session_key: str | None, idempotency_key: str | None, ttl_ms: int | None
    ) -> bool:
        plugin_id = ctx.plugin_id or ""
        if not self.registry.may_inject(plugin_id):
            return False
        if isinstance(text, str):  # Anything else is refused by `checked`, which names the field.
            text = self.secrets.scrub_text(text)
        injection = Injection(text, plugin_id, idempotency_key or self.once_key(ctx, "inject"))
        return await self._scopes._injections.add(session_key or _session_of(ctx), checked(injection), ttl_ms)

    def forget_enrichment(self, ctx: Context, sender_id: str | None, chat_id: str | None) -> None:
        # The caches that later events will use are those of the registry in force, which may not be this scope's.
        self._scopes.plugins.value.enrichers.forget(ctx.plugin_id, sender_id, chat_id)
        for listener in self._scopes.on_enrichment_forgotten:
            listener()

    def _extensions(self) -> Extensions:
        return Extensions(self._scopes._store, self.registry)

    def _scheduler(self) -> Scheduler:
        if self._scopes.scheduler is None:
            raise ValueError("jobs, subagents and background commands need a running gateway: use `chatspan run`")
        return self._scopes.scheduler


def _session_of(ctx: Context) -> str:
    if ctx.session_key is None:
        raise ValueError("this context belongs to no session")
    return ctx.session_key

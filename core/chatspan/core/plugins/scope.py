"""The gateway as one event's handlers see it: its hooks, its trace, and all that `ctx` can do."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from chatspan.core.base.checks import as_payload, checked
from chatspan.core.base.trace import Trace
from chatspan.core.outbound.dispatch import dispatch
from chatspan.sdk import (
    Address,
    Context,
    Cron,
    Dispatch,
    ExecEnv,
    ExecHost,
    Injection,
    Origin,
    Reply,
    SendResult,
    ToolResult,
    hooks,
)
from chatspan.sdk._context import State

from .exec_env import merge_contributions
from .runner import HookRunner
from .state import Extensions

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.app.setup import Setup


class Scope(HookRunner):
    """`cause` names what is being handled, the same on every attempt, so that its sends happen once."""

    __slots__ = ("_counts", "cause", "origin")

    def __init__(
        self,
        runtime: "Runtime",
        trace: Trace,
        cause: str | None = None,
        origin: Origin = "plugin",
        setup: "Setup | None" = None,
    ) -> None:
        self.runtime, self.trace, self.cause, self.origin = runtime, trace, cause, origin
        self.use(setup or runtime.setup)
        self._counts: dict[str, int] = {}

    @staticmethod
    def of(ctx: Context) -> "Scope":
        return cast(Scope, ctx.host)

    def context(self, facts: Context | None = None, **changes: Any) -> Context:
        """A context served by this scope."""
        trace = self.trace
        return (facts or Context()).replace(host=self, trace_id=trace.trace_id, span_id=trace.root_span_id, **changes)

    def part(self, name: str, ctx: Context, origin: Origin = "plugin") -> Context:
        """A context for a step that a rerun may skip. It counts its own sends, so the others' keys stay put."""
        cause = self.cause and f"{self.cause}/{name}"
        part = Scope(self.runtime, self.trace, cause, origin, self.setup)
        part._counts = self._counts  # a second part of the same name must not use the first one's keys
        return ctx.replace(host=part)

    def once_key(self, ctx: Context, effect: str) -> str | None:
        """Names the next such effect of this plugin, the same way when the event is handled again."""
        counter = f"{self.cause}/{ctx.plugin_id or ''}/{effect}"
        self._counts[counter] = ordinal = self._counts.get(counter, 0) + 1
        return self.cause and f"{counter}{ordinal}"

    @property
    def workspace_dir(self) -> Path:
        return self.setup.workspace_dir

    @property
    def config(self) -> Mapping[str, Any]:
        return self.setup.public_config

    def plugin_config(self, ctx: Context) -> Any:
        loaded = self.setup.registry.plugins.get(ctx.plugin_id or "")
        return loaded.config if loaded else None

    def cron(self, ctx: Context) -> Cron:
        from chatspan.core.schedule.own_jobs import OwnJobs

        return OwnJobs(self.runtime, ctx)

    async def spawn_subagent(
        self, ctx: Context, task: str, agent_id: str | None, model: str | None, thread: bool
    ) -> str:
        from chatspan.core.schedule.subagents import spawn

        return await spawn(ctx, task, agent_id, model, thread)

    async def resolve_exec_env(self, ctx: Context, tool_name: str, host: ExecHost) -> dict[str, str]:
        event = ExecEnv(tool_name=tool_name, host=host)
        return merge_contributions(await self.collect(hooks.resolve_exec_env, event, ctx))

    async def run_in_background(
        self, ctx: Context, command: Callable[[], Awaitable[ToolResult]], seconds: float
    ) -> str:
        return await self.runtime.schedule.commands.start(ctx, command, seconds)

    async def send(self, ctx: Context, to: Address | None, reply: Reply) -> SendResult:
        to = to or ctx.address
        if not isinstance(to, Address):
            raise ValueError("there is no chat to send to here: use ctx.send(Address(account_id, chat_id), ...)")
        origin = "plugin" if ctx.call_depth else self.origin
        message = Dispatch(checked(to), (as_payload(reply),), origin)
        commit = self.runtime.store.commit()
        key = self.once_key(ctx, "send")
        is_noted = ctx.trigger not in (None, "user") and origin in ("agent", "tool")
        sent = await dispatch(self, ctx, message, commit, key=key, history_key=ctx.session_key if is_noted else None)
        if is_noted:
            from chatspan.core.schedule.runs import note

            note(ctx, commit, sent, key)
        await commit.apply()
        return sent.result()

    async def get_session_extension(self, ctx: Context, model: type[State]) -> State | None:
        return await self._extensions().get(_session_of(ctx), ctx.plugin_id or "", model)

    async def set_session_extension(self, ctx: Context, model: type[State], value: State | None) -> None:
        await self._extensions().set(_session_of(ctx), ctx.plugin_id or "", model.__name__, value)

    async def enqueue_next_turn_injection(
        self, ctx: Context, text: str, session_key: str | None, idempotency_key: str | None, ttl_ms: int | None
    ) -> bool:
        if not self.setup.may_inject(ctx.plugin_id or ""):
            return False
        text = self.runtime.secrets.scrub_text(text) if isinstance(text, str) else text
        injection = Injection(text, ctx.plugin_id or "", idempotency_key or self.once_key(ctx, "inject"))
        return await self.runtime.injections.add(session_key or _session_of(ctx), checked(injection), ttl_ms)

    def forget_enrichment(self, ctx: Context, sender_id: str | None, chat_id: str | None) -> None:
        self.runtime.setup.enrichers.forget(ctx.plugin_id, sender_id, chat_id)
        self.runtime.placement.enrichment_forgotten()

    def _extensions(self) -> Extensions:
        return Extensions(self.runtime.store, self.setup.registry)


def _session_of(ctx: Context) -> str:
    if ctx.session_key is None:
        raise ValueError("this context belongs to no session")
    return ctx.session_key

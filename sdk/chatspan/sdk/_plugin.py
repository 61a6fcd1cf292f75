"""`Plugin`: the decorators through which a plugin declares all that it does."""

import inspect
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast, overload

from pydantic import BaseModel

from . import hooks
from ._context import Context
from ._declarations import (
    AnyHandler,
    CommandDeclaration,
    Declarations,
    EnricherDeclaration,
    HandlerDeclaration,
    ToolDeclaration,
)
from ._errors import SettingsError
from ._events import Cleanup, ToolCall
from ._identity import ChatFields, SenderFields
from ._inbound import InboundEvent
from ._reply import Reply
from ._results import Block, RequireApproval
from .hooks import Hook

if TYPE_CHECKING:
    from .tools import ToolSource

MAX_BUDGET_MS = 600_000

E = TypeVar("E")
R = TypeVar("R")
Config = TypeVar("Config", bound=BaseModel)
Handler = Callable[[E, Context], Coroutine[Any, Any, R | None]]
Function = TypeVar("Function", bound=Callable[..., Any])
Enricher = TypeVar("Enricher", bound=Handler[InboundEvent, SenderFields | ChatFields])
Command = TypeVar("Command", bound=Handler[str, Reply])
Policy = TypeVar("Policy", bound=Handler[ToolCall, ToolCall | Block | RequireApproval])
Cleaner = TypeVar("Cleaner", bound=Handler[Cleanup, None])
Source = TypeVar("Source", bound="type[ToolSource]")
Service = TypeVar("Service", bound=Callable[[Context], Awaitable[None]])


class Plugin(Generic[Config]):
    """A named set of handlers, enrichers, tools and commands. Declaring changes nothing until a gateway loads it.

    `config` is the model of its settings. `contracts` lists the ids of its trusted tool policies.
    """

    # fmt: off
    @overload
    def __init__(self: "Plugin[Any]", id: str, *, contracts: Iterable[str] = ()) -> None: ...
    @overload
    def __init__(self, id: str, *, config: type[Config], contracts: Iterable[str] = ()) -> None: ...
    # fmt: on
    def __init__(self, id: str, *, config: type[Config] | None = None, contracts: Iterable[str] = ()) -> None:
        self.id = id
        self._require(re.fullmatch(r"[\w-]+", id), "its id may hold only letters, digits, - and _")
        self._require(
            config is None or _is_model(config),
            f"config is a subclass of Settings, whose values come from [plugins.{id}]",
        )
        self.config = config
        self.contracts = (contracts,) if isinstance(contracts, str) else tuple(contracts)
        self.declared = Declarations()

    def settings(self, ctx: Context) -> Config:
        """This plugin's validated settings."""
        self._require(ctx.plugin_id == self.id, "settings() needs a context given to one of its own functions")
        return cast(Config, ctx.plugin_config)

    # fmt: off
    @overload
    def on(self, hook: Hook[E, R], priority: int = 0, timeout_ms: int | None = None,
           on_error: Literal["skip", "block"] | None = None, background: bool = False, streaming: bool = False,
           ) -> Callable[[Handler[E, R]], Handler[E, R]]: ...
    @overload
    def on(self, hook: str, priority: int = 0, timeout_ms: int | None = None,
           on_error: Literal["skip", "block"] | None = None, background: bool = False, streaming: bool = False,
           ) -> Callable[[Function], Function]: ...
    # fmt: on
    def on(
        self,
        hook: Hook[Any, Any] | str,
        priority: int = 0,
        timeout_ms: int | None = None,
        on_error: Literal["skip", "block"] | None = None,
        background: bool = False,
        streaming: bool = False,
    ) -> Callable[[Any], Any]:
        """Handle a hook. Higher priorities run first. `streaming` says that the handler can judge a preview."""
        self._require(isinstance(hook, Hook | str), "@plugin.on needs a hook: @plugin.on(hooks.message_received)")
        found = hooks.find(hook) if isinstance(hook, str) else hook
        observes = found.kind == "observe"
        self._require_budget(timeout_ms, found.name)
        self._require(type(priority) is int, f"{found.name}: priority is a whole number")
        self._require(on_error in (None, "skip", "block"), f'{found.name}: on_error is "skip" or "block"')
        self._require(on_error != "block" or not observes, f"{found.name} only observes, so it cannot block")
        self._require(observes or not background, f"{found.name} awaits a result, so it cannot be background")

        def declare(function: AnyHandler) -> AnyHandler:
            self._require_async(function, found.name)
            self.declared.handlers.append(
                HandlerDeclaration(found, function, priority, timeout_ms, on_error, background, streaming)
            )
            return function

        return declare

    @overload
    def enrich(self, function: Enricher) -> Enricher: ...
    @overload
    def enrich(self, *, ttl_ms: int = 0, timeout_ms: int = 5_000) -> Callable[[Enricher], Enricher]: ...
    def enrich(self, function: Any = None, *, ttl_ms: int = 0, timeout_ms: int = 5_000) -> Any:
        """Add fields to an event's sender or chat, before any hook. The result is cached for `ttl_ms`,
        per account, chat and sender."""
        self._require_budget(timeout_ms, "enrich")
        self._require(function is None or callable(function), f"write @plugin.enrich(ttl_ms={function!r})")

        def declare(function: AnyHandler) -> AnyHandler:
            self._require_async(function, "enrich")
            self.declared.enrichers.append(EnricherDeclaration(function, ttl_ms, timeout_ms))
            return function

        return declare(function) if function else declare

    # fmt: off
    @overload
    def tool(self, function: Function) -> Function: ...
    @overload
    def tool(self, *, name: str | None = None, owner_only: bool = False, roles: Iterable[str] = (),
             agents: Iterable[str] = (), timeout_ms: int | None = None) -> Callable[[Function], Function]: ...
    # fmt: on
    def tool(
        self,
        function: Any = None,
        *,
        name: str | None = None,
        owner_only: bool = False,
        roles: Iterable[str] = (),
        agents: Iterable[str] = (),
        timeout_ms: int | None = None,
    ) -> Any:
        """Offer a function to the agent. Its signature is the schema, and its docstring the description.

        A parameter named `ctx` or typed `Context` is given the context. A plain function runs in a thread.
        """
        self._require_budget(timeout_ms, "tool")
        self._require(function is None or callable(function), f"write @plugin.tool(name={function!r})")
        self._require(not isinstance(roles, str) and not isinstance(agents, str), "roles and agents are lists")

        def declare(function: Function) -> Function:
            tool_name = name or function.__name__
            is_valid = re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool_name)
            self._require(is_valid, f'tool "{tool_name}": use 1 to 64 of A-Za-z0-9_-')
            description = inspect.getdoc(function) or ""
            self.declared.tools.append(
                ToolDeclaration(function, tool_name, description, owner_only, tuple(roles), tuple(agents), timeout_ms)
            )
            return function

        return declare(function) if function else declare

    def tool_source(self, source: Source) -> Source:
        """Offer the tools of a `ToolSource` subclass. It is built at each start and reload, with this plugin's
        settings."""
        from .tools import ToolSource

        is_source = isinstance(source, type) and issubclass(source, ToolSource)
        self._require(is_source, "tool_source takes a subclass of chatspan.sdk.tools.ToolSource, not an instance")
        self.declared.tool_sources.append(source)
        return source

    @overload
    def command(self, name: Command) -> Command: ...
    @overload
    def command(self, name: str | None = None, *, owner_only: bool = False) -> Callable[[Command], Command]: ...
    def command(self, name: Any = None, *, owner_only: bool = False) -> Any:
        """Add a chat command: `async def name(arguments: str, ctx)` returns the reply. The first line of its
        docstring describes it in the menu."""
        return self._declare_command(self.declared.commands, name, owner_only)

    @overload
    def action(self, name: Command) -> Command: ...
    @overload
    def action(self, name: str | None = None, *, owner_only: bool = False) -> Callable[[Command], Command]: ...
    def action(self, name: Any = None, *, owner_only: bool = False) -> Any:
        """Receive presses of `Button(label, action=name, value=...)`: `async def name(value: str, ctx)`."""
        return self._declare_command(self.declared.actions, name, owner_only)

    def trusted_tool_policy(self, id: str) -> Callable[[Policy], Policy]:
        """Judge tool calls before every `before_tool_call` handler, and again if one changes the parameters."""
        self._require(id in self.contracts, f'declare policy "{id}" first: Plugin("{self.id}", contracts=["{id}"])')
        self._require(id not in self.declared.policies, f'it has two policies with the id "{id}"')

        def declare(function: Policy) -> Policy:
            self._require_async(function, f"policy {id}")
            self.declared.policies[id] = function
            return function

        return declare

    def session_extension(self, model: type[BaseModel], cleanup: Handler[Cleanup, None] | None = None) -> None:
        """Declare state kept per session, under the model's name, for `ctx.get_session_extension(model)`."""
        self._require(_is_model(model), "a session extension is a subclass of pydantic's BaseModel")
        self.declared.session_extensions[model.__name__] = model
        if cleanup:
            self.cleanup(cleanup)

    def cleanup(self, function: Cleaner) -> Cleaner:
        """Be told when a session is reset or deleted, or the plugin is disabled or restarted."""
        self._require_async(function, "cleanup")
        self.declared.cleanups.append(function)
        return function

    def service(self, function: Service) -> Service:
        """Run `async def name(ctx)` from `gateway_start` until `gateway_stop`, restarting it if it fails."""
        self._require_async(function, "service", parameters=1)
        self.declared.services.append(function)
        return function

    def _declare_command(self, into: list[CommandDeclaration], name: Any, owner_only: bool) -> Any:
        def declare(function: AnyHandler) -> AnyHandler:
            command = name.removeprefix("/") if isinstance(name, str) else function.__name__
            self._require(re.fullmatch(r"[a-z0-9_]{1,32}", command), f'"{command}": use 1 to 32 of a-z0-9_')
            self._require_async(function, command)
            summary = (inspect.getdoc(function) or command).splitlines()[0][:100]
            into.append(CommandDeclaration(function, command, summary, owner_only))
            return function

        return declare(name) if callable(name) else declare

    def _require_async(self, function: Callable[..., Any], where: str, parameters: int = 2) -> None:
        label = f"{where}: {getattr(function, '__name__', function)}"
        self._require(inspect.iscoroutinefunction(function), f"{label} must be written `async def`, without yield")
        try:
            inspect.signature(function).bind(*range(parameters))
        except TypeError:
            self._require(False, f"{label} must take {'(event, ctx)' if parameters == 2 else '(ctx)'}")

    def _require_budget(self, timeout_ms: int | None, where: str) -> None:
        valid = timeout_ms is None or (type(timeout_ms) is int and 1 <= timeout_ms <= MAX_BUDGET_MS)
        self._require(valid, f"{where}: timeout_ms is a whole number from 1 to {MAX_BUDGET_MS}")

    def _require(self, condition: object, problem: str) -> None:
        if not condition:
            raise SettingsError(f'Plugin "{self.id}": {problem}.')


def _is_model(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)

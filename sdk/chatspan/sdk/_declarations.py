"""What a `Plugin`'s decorators record, for the gateway to load."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from ._context import Context
from .hooks import Hook

if TYPE_CHECKING:
    from .tools import ToolSource

AnyHandler = Callable[[Any, Context], Coroutine[Any, Any, Any]]


@dataclass(frozen=True)
class HandlerDeclaration:
    hook: Hook[Any, Any]
    function: AnyHandler
    priority: int = 0
    timeout_ms: int | None = None
    on_error: Literal["skip", "block"] | None = None
    background: bool = False
    streaming: bool = False


@dataclass(frozen=True)
class EnricherDeclaration:
    function: AnyHandler
    ttl_ms: int
    timeout_ms: int


@dataclass(frozen=True)
class ToolDeclaration:
    function: Callable[..., Any]
    name: str
    description: str
    owner_only: bool = False
    roles: tuple[str, ...] = ()
    agents: tuple[str, ...] = ()
    timeout_ms: int | None = None


@dataclass(frozen=True)
class CommandDeclaration:
    """A command, or the action behind a button."""

    function: AnyHandler
    name: str
    description: str = ""
    owner_only: bool = False


@dataclass
class Declarations:
    """All that one plugin has declared, each kind in the order of its decorators."""

    handlers: list[HandlerDeclaration] = field(default_factory=list)
    enrichers: list[EnricherDeclaration] = field(default_factory=list)
    tools: list[ToolDeclaration] = field(default_factory=list)
    tool_sources: list[type["ToolSource"]] = field(default_factory=list)
    commands: list[CommandDeclaration] = field(default_factory=list)
    actions: list[CommandDeclaration] = field(default_factory=list)
    policies: dict[str, AnyHandler] = field(default_factory=dict)
    session_extensions: dict[str, type[BaseModel]] = field(default_factory=dict)
    cleanups: list[AnyHandler] = field(default_factory=list)
    services: list[Callable[[Context], Awaitable[None]]] = field(default_factory=list)

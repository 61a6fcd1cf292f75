"""What every tool is, wherever it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from chatspan.sdk import Context, RequireApproval, ToolResult, ToolSpec


class ToolError(Exception):
    """A failure whose message is meant for the model."""


@dataclass(frozen=True)
class Plan:
    """A call that is ready to run."""

    run: Callable[[], Coroutine[Any, Any, ToolResult]]
    approval: RequireApproval | None = None
    """The tool's own demand, beside those of the hooks."""
    note: str = ""
    """What an approver and the audit record should know beyond the parameters."""


class Tool(ABC):
    spec: ToolSpec
    input_kind = "json"
    plugin_id: str | None = None
    owner_only = False
    roles: tuple[str, ...] = ()
    agents: tuple[str, ...] = ()
    timeout_seconds: float | None = None

    @abstractmethod
    def check(self, params: dict[str, Any]) -> dict[str, Any]:
        """The parameters as they would run, as JSON values. Raises `ToolError`, naming the wrong one."""

    @abstractmethod
    async def plan(self, params: dict[str, Any], ctx: Context) -> Plan:
        """Prepare a call whose parameters have passed `check` and the hooks. It has no effect yet."""

    def paths(self, params: dict[str, Any], ctx: Context) -> tuple[str, ...]:
        """The files that a call would touch, as far as that is known."""
        return ()

    def is_offered(self, ctx: Context) -> bool:
        if self.agents and ctx.agent_id not in self.agents:
            return False
        if ctx.is_owner or not (self.owner_only or self.roles):
            return True
        return (
            not self.owner_only
            and ctx.sender is not None
            and not set(self.roles).isdisjoint(ctx.sender.roles)
        )

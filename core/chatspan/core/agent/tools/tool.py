"""What every tool is, wherever it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from chatspan.sdk import Context, RequireApproval, ToolResult, ToolSpec


class ToolError(Exception):
    """A failure whose message is meant for the model."""


@contextmanager
def refusals_to_model() -> Iterator[None]:
    """The gateway refuses a request with a `ValueError` that says what to do instead."""
    try:
        yield
    except ValueError as error:
        raise ToolError(str(error)) from None


def page_of(text: str, offset: int, max_result_chars: int) -> str:
    """As much of the text from `offset` as a result holds, and where it goes on."""
    end = offset + max_result_chars - 60  # room for the last line
    if end < len(text):
        return f"{text[offset:end]}\n[It goes on at offset {end} of {len(text)}.]"
    return text[offset:] or "[Nothing to read.]"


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
    personal = False
    """Its answer may depend on who asks, so in a shared chat only that person's later turns see it."""
    read_only = False
    """A call has no effect, so it can always be made again."""

    @abstractmethod
    def check(self, params: dict[str, Any]) -> dict[str, Any]:
        """The parameters as they would run, as JSON values. Raises `ToolError`, naming the wrong one."""

    @abstractmethod
    async def plan(self, params: dict[str, Any], ctx: Context) -> Plan:
        """Prepare a call whose parameters have passed `check` and the hooks. It has no effect yet."""

    def paths(self, params: dict[str, Any], ctx: Context) -> tuple[str, ...]:
        """The files that a call would touch, as far as that is known."""
        return ()

    def writes_as_owner(self, params: dict[str, Any]) -> bool:
        """The call changes or gives away something that only an owner may, and asks for no approval of its own."""
        return False

    def is_offered(self, ctx: Context) -> bool:
        if self.agents and ctx.agent_id not in self.agents:
            return False
        if ctx.requester and self.spec.name not in ctx.requester.tools:
            return False
        if ctx.is_owner or not (self.owner_only or self.roles):
            return True
        person = ctx.on_behalf_of
        return not self.owner_only and person is not None and not set(self.roles).isdisjoint(person.roles)

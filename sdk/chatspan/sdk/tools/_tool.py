"""What every tool is, wherever it comes from."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._context import Context
from .._conversation import ToolResult, ToolSpec
from .._results import RequireApproval


class ToolError(Exception):
    """A failure whose message is meant for the model."""


@dataclass(frozen=True)
class PreparedCall:
    """A call that is ready to run, and may first have to wait for an approver."""

    run: Callable[[], Coroutine[Any, Any, ToolResult]]
    approval: RequireApproval | None = None
    """The tool's own demand, beside those of the hooks."""
    note: str = ""
    """What an approver and the audit record should know beyond the parameters."""


class Tool:
    """Set `spec`, and write `run`. A call goes through `check`, the hooks, `prepare`, any approval, and `run`."""

    spec: ToolSpec
    """Its name, its description and the JSON Schema of its parameters."""
    input_kind = "json"
    """What hooks see as `tool_input_kind`."""
    plugin_id: str | None = None
    """The plugin that it belongs to. The gateway sets it."""
    owner_only = False
    roles: tuple[str, ...] = ()
    """If there are any, only owners and the holders of one of them are offered it."""
    agents: tuple[str, ...] = ()
    """If there are any, only these agents are offered it."""
    timeout_seconds: float | None = None
    """Unset, the agent's `tool_timeout_seconds` applies."""
    personal = False
    """Its answer may depend on who asks, so in a shared chat only that person's later turns see it."""
    read_only = False
    """A call has no effect, so it can always be made again."""

    def check(self, params: dict[str, Any]) -> dict[str, Any]:
        """The parameters as they would run, as JSON values. Raises `ToolError`, naming the wrong one.

        It is called again when a hook changes them. The gateway does not check them against the schema.
        """
        return params

    async def prepare(self, params: dict[str, Any], ctx: Context) -> PreparedCall:
        """Prepare a call that has passed `check` and the hooks. This must have no effect yet."""
        return PreparedCall(partial(self.run, params, ctx))

    async def run(self, params: dict[str, Any], ctx: Context) -> ToolResult:
        """Do the work. A tool that overrides `prepare` need not have this."""
        raise NotImplementedError(f"{type(self).__name__} has neither `run` nor `prepare`")

    def paths(self, params: dict[str, Any], ctx: Context) -> tuple[str, ...]:
        """The files that a call would touch, as far as that is known. Hooks see them as `derived_paths`."""
        return ()

    def writes_as_owner(self, params: dict[str, Any]) -> bool:
        """Whether the call changes or gives away something that only an owner may, without an approval of its own.

        Such a call waits for an approver if the turn has read other people's words.
        """
        return False

    def is_offered(self, ctx: Context) -> bool:
        """Whether this run is told of the tool and may call it."""
        if self.agents and ctx.agent_id not in self.agents:
            return False
        if ctx.requester and self.spec.name not in ctx.requester.tools:
            return False
        if ctx.is_owner:
            return True
        if self.owner_only:
            return False
        if not self.roles:
            return True
        person = ctx.on_behalf_of
        return person is not None and not set(self.roles).isdisjoint(person.roles)


@contextmanager
def refusals_to_model() -> Iterator[None]:
    """Pass on to the model the `ValueError` with which the gateway refuses a request, such as one past a limit."""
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

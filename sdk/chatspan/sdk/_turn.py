"""What an agent is given, and what it may give back."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from ._context import Context
from ._conversation import Message, ToolResult, ToolSpec
from ._inbound import Attachment
from ._reply import Reply

if TYPE_CHECKING:
    from .tools import Tool


class Turn(Protocol):
    """One run of an agent, as the prompt hooks left it."""

    @property
    def prompt(self) -> str:
        """What to answer. In a group, each message stands in a tag that names its sender."""

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history before `prompt`."""

    @property
    def system_prompt(self) -> str: ...

    @property
    def attachments(self) -> tuple[Attachment, ...]: ...

    @property
    def tools(self) -> tuple[ToolSpec, ...]:
        """The tools that this sender may use with this agent."""

    @property
    def ctx(self) -> Context: ...

    async def call_tool(self, name: str, params: Mapping[str, Any]) -> ToolResult:
        """Run a tool through the tool hooks. A refusal or failure is a result with `is_error`.

        When a turn runs again after a crash, a call that it had already made returns its stored result.
        """

    async def run_tool(self, tool: "Tool", params: Mapping[str, Any]) -> ToolResult:
        """Like `call_tool`, for a tool that the agent brings along."""


Agent = Callable[[Turn], Awaitable[Reply | None] | AsyncIterator[str]]
"""An async function that returns the reply (`None` is silence), or an async generator of its chunks."""

"""One model call: what goes in, and what comes out."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from chatspan.sdk import File, Message, Record, ToolRequest, ToolSpec, Usage

Opening = Literal["answer", "thought"]
"""How a model's text begins. Some chat templates write `<think>` themselves, so the text begins inside a thought."""


class ModelRequest(Record):
    model: str
    system_prompt: str
    history: Sequence[Message]
    """Earlier turns. The same objects come again on the session's next call."""
    turn: Sequence[Message]
    """This turn so far, beginning with its prompt."""
    tools: Sequence[ToolSpec] = ()
    images: Sequence[File] = ()
    """They belong to the turn's prompt."""
    options: Mapping[str, Any] = {}
    reasoning: Mapping[str, Mapping[str, Any]] = {}
    """`Completion.reasoning` of this turn's earlier calls, by the id of each one's first tool call."""
    opening: Opening | None = None
    """What earlier answers have shown. Text that may be a thought is not streamed, and is dropped if it is cut."""


class Completion(Record):
    """A whole answer. A stream that was cut off never becomes one."""

    text: str
    tool_calls: tuple[ToolRequest, ...] = ()
    usage: Usage | None = None
    truncated: bool = False
    """The model stopped at its output limit. Any tool calls were dropped."""
    reasoning: Mapping[str, Any] = {}
    """Keys that the provider wants back beside these tool calls. They are never shown."""
    request_id: str | None = None
    opening: Opening | None = None
    """What this answer has shown, if anything."""


class ModelError(Exception):
    """A call has failed for good. The message is for the operator, and holds no key."""

    status: int | None = None
    """The HTTP status, if the server refused."""

    def __init__(
        self, message: str, kind: Literal["overflow", "images", "other"] = "other", *, window: int | None = None
    ) -> None:
        super().__init__(message)
        self.kind = kind
        """`overflow`: the request is past the context window. `images`: the model takes none."""
        self.window = window
        """The real context window, if the server told it."""

"""Providers: the clients of model APIs.

A provider makes one attempt at a call. The gateway adds retries, deadlines, the fallback model and the hooks, takes
`<think>` sections out of the text, and masks secrets in errors.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from pydantic import Field

from ._annotations import settings_annotation
from ._conversation import Message, ToolRequest, ToolSpec, Usage
from ._errors import SettingsError
from ._part import File
from ._record import Record
from ._settings import BaseUrl, Secret, Settings
from .net import ProxyUrl

__all__ = ["AnswerStream", "Completion", "ModelError", "ModelRequest", "Provider", "ProviderSettings"]


class ProviderSettings(Settings):
    """The keys that every provider takes. Subclass it to add a provider's own."""

    api: str = Field(default="chat", description='The installed provider. "chat" is for OpenAI-compatible servers.')
    base_url: BaseUrl | None = Field(default=None, description="The server's URL.")
    api_key: Secret | None = Field(default=None, description="The key to the API.")
    headers: dict[str, Secret] = Field(default={}, description="More headers for every request.")
    proxy: ProxyUrl = Field(default=None, description="An HTTP or SOCKS proxy's URL.")
    context_window: int = Field(default=128_000, ge=256, description="The tokens that its models can take.")
    timeout_seconds: float = Field(default=300, gt=0, description="The deadline of one call, retries included.")
    stall_seconds: float = Field(default=120, gt=0, description="The longest silence within a call.")
    retries: int = Field(default=2, ge=0, le=10, description="More tries after a failure that may pass.")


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
    """The agent's `options`, such as `temperature`."""
    reasoning: Mapping[str, Mapping[str, Any]] = {}
    """`Completion.reasoning` of this turn's earlier calls, by the id of each one's first tool call."""


class Completion(Record):
    """A whole answer. A stream that was cut off must never become one."""

    text: str
    tool_calls: tuple[ToolRequest, ...] = ()
    """The gateway replaces an id that is empty, or that the turn has used already."""
    usage: Usage | None = None
    truncated: bool = False
    """The model stopped at its output limit. The gateway drops any tool calls, which may be incomplete."""
    reasoning: Mapping[str, Any] = {}
    """JSON that the provider wants back beside these tool calls. It is never shown."""
    request_id: str | None = None


class ModelError(Exception):
    """A call has failed. The message is for the operator."""

    def __init__(
        self,
        message: str,
        kind: Literal["overflow", "images", "other"] = "other",
        *,
        may_pass: bool = False,
        retry_after: float | None = None,
        status: int | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        """`overflow`: the request is past the context window. `images`: the model takes none."""
        self.may_pass = may_pass
        """The same request may succeed later, as after an outage or a rate limit."""
        self.retry_after = retry_after
        """The wait, in seconds, that the server asked for."""
        self.status = status
        """The HTTP status, if the server refused."""
        self.window = window
        """The real context window, if the server told it."""


class AnswerStream(Protocol):
    """What a provider calls, on the event loop, while an answer arrives.

    An attempt is given up when none of `text`, `thinking` and `alive` is called for `stall_seconds`.
    """

    def text(self, piece: str) -> None:
        """The next piece of the answer's text. The pieces add up to `Completion.text`."""

    def thinking(self) -> None:
        """Reasoning has arrived apart from the text. It is not passed on, since it must reach no chat."""

    def alive(self) -> None:
        """Anything else has arrived, such as part of a tool call or a keep-alive."""

    def raw(self, event: bytes | str) -> None:
        """An event as the server sent it, for `--raw-stream`. Calling this is optional."""


class Provider(ABC):
    """The client of one `[providers.*]` table. Its methods may run many times at once.

    It is built at each start and reload. `__init__` does no I/O, and raises `SettingsError` for whatever is wrong.
    A method raises `ModelError` when the server or the network fails; any other exception counts as a failure
    that will not pass. Annotate `settings` with a subclass of `ProviderSettings` to add keys.
    """

    settings: ProviderSettings

    def __init__(self, settings: ProviderSettings) -> None:
        self.settings = settings

    @classmethod
    def settings_model(cls) -> type[ProviderSettings]:
        """The class that `settings` is annotated with."""
        model = settings_annotation(cls)
        if not (isinstance(model, type) and issubclass(model, ProviderSettings)):
            raise SettingsError(f"Annotate {cls.__name__}.settings with a subclass of ProviderSettings.")
        return model

    @abstractmethod
    async def complete(self, request: ModelRequest, stream: AnswerStream) -> Completion:
        """Make one attempt. Turn off any retries of the client library."""

    async def transcribe(self, model: str, file: File) -> str:
        raise ModelError("this provider cannot transcribe speech")

    async def speak(self, model: str, voice: str, text: str) -> bytes:
        """The text as speech: Opus in an Ogg file."""
        raise ModelError("this provider cannot make speech")

    async def list_models(self) -> list[str]:
        """The names of its models, for `chatspan init` and `chatspan doctor`."""
        return []

    async def close(self) -> None:
        """Let go of its connections."""
        return None

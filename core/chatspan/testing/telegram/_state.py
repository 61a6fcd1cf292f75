"""What the fake remembers."""

from dataclasses import dataclass, field

from .._server import Json, Refusal


@dataclass(slots=True)
class Request:
    """One call to the Bot API. `status` stays None while it has no answer."""

    method: str
    params: Json
    time: float
    status: int | None = None


@dataclass(slots=True)
class Upload:
    name: str
    data: bytes


@dataclass(slots=True)
class Message:
    """One of the bot's messages, as its chat shows it now."""

    id: str
    text: str
    entities: list[Json]
    buttons: list[list[Json]]
    thread: str | None = None
    reply_to: str | None = None
    kind: str = "text"
    file: Upload | None = None
    silent: bool = False


@dataclass(slots=True)
class ChatState:
    wire: Json
    last_id: int = 0
    history: dict[int, Json] = field(default_factory=dict)
    shown: dict[int, Message] = field(default_factory=dict)
    topics: dict[int, Json] = field(default_factory=dict)
    reactions: dict[int, list[str]] = field(default_factory=dict)
    pinned: list[int] = field(default_factory=list)
    draft: str | None = None
    refusal: Refusal | None = None
    members: dict[int, str] = field(default_factory=dict)  # each user's status, in the Bot API's words
    denied: set[str] = field(default_factory=set)  # the kinds of file that the bot may not send


class ApiError(Refusal):
    def __init__(self, status: int, description: str, **parameters: int) -> None:
        super().__init__(status, {"ok": False, "error_code": status, "description": description})
        if parameters:
            self.body["parameters"] = parameters


def bad_request(why: str) -> ApiError:
    return ApiError(400, f"Bad Request: {why}")


def too_many_requests(seconds: int) -> ApiError:
    return ApiError(429, f"Too Many Requests: retry after {seconds}", retry_after=seconds)

"""What an adapter is made of: a `Channel` to write, and the `Inbox` that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, Protocol

from ._annotations import settings_annotation
from ._errors import InvalidEvent, SettingsError
from ._identity import ExtensionFields
from ._inbound import InboundEvent
from ._part import Limits, Part
from ._record import Record
from ._reply import Address
from ._settings import ChannelSettings, validate_settings


class HttpRequest(Record):
    """A POST to a mounted route. Header names are in lower case."""

    headers: Mapping[str, str]
    body: bytes


class HttpResponse(Record):
    """`body` is sent as plain text."""

    status: int = 200
    body: str = ""


RouteHandler = Callable[[HttpRequest], Awaitable[HttpResponse]]


class Inbox(Protocol):
    """An account's way into the gateway."""

    async def put(
        self, *events: InboundEvent, cursor: str | None = None, marks: Mapping[str, str] | None = None
    ) -> Sequence[InvalidEvent]:
        """Return once the events are durable; acknowledge to the platform only then.

        Events keep the order of the calls, even of calls that overlap, and a batch costs little more than
        one event. Repeats and strangers are dropped here. It waits while the store cannot be written.
        `cursor` is committed with the events. So is each of the `marks` whose key is the chat id or
        thread id of an admitted event; `recall` returns those under "mark:<id>".

        A malformed event is logged and set aside, and the rest are stored with the cursor. The result has
        an `InvalidEvent` for each such event, for an adapter that can tell its sender.
        """

    async def cursor(self) -> str | None:
        """The last cursor that was committed."""

    async def remember(self, key: str, value: str | None) -> None:
        """Store a small value for this account, or forget it. Keep the number of keys bounded."""

    async def recall(self) -> dict[str, str]:
        """All that this account has stored."""

    async def chat_moved(self, old_id: str, new_id: str) -> None:
        """The platform gave a chat a new id: its history, its admission and its waiting replies follow."""

    def set_aside(self, reason: str, *, chat_id: str | None = None, message_id: str | None = None) -> None:
        """Record, for `chatspan why`, that something arrived and was not put. Give no message text."""

    def alive(self, *, bot_id: str | None = None, link: str | None = None, within: float | None = None) -> None:
        """A poll or heartbeat has just completed; the next is due `within` so many seconds.

        Events whose sender is `bot_id` are dropped as echoes. `link` opens a chat with the bot.
        """

    def trouble(self, problem: str) -> None:
        """Log a problem that the adapter is recovering from, and show it as the account's health until `alive`."""

    def route(self, path: str, handler: RouteHandler, *, max_bytes: int = 1 << 20) -> AbstractAsyncContextManager[None]:
        """Serve POSTs to `path` on the gateway's HTTP server for the length of an `async with`."""

    async def settled(self) -> None:
        """Wait until all that was put has been answered and delivered."""

    def finish(self) -> None:
        """There will be no more input: `receive` is not restarted. A gateway stops when all accounts have."""


class Channel(ABC):
    """One account on one platform. Write `receive` and `send`; every other ability is optional.

    To take settings of its own, subclass `ChannelSettings` and annotate `settings` with that class.
    The constructor does no I/O.
    """

    name: ClassVar[str]
    limits: Limits = Limits()
    fields: ClassVar[tuple[type[ExtensionFields], ...]] = ()
    """The extension fields that it sets, so that no plugin takes their keys. One defined beside the adapter,
    with its `name` as the key, need not be listed."""
    sends_in_callers_task: ClassVar[bool] = False
    """Its sends end when cancelled, and leave no timeout, cancel scope or context variable behind. They then get no
    task of their own, which saves a twentieth of a message's CPU time. A subclass has to set it again."""

    def __init__(self, /, *, account_id: str | None = None, **settings: Any) -> None:
        self.account_id = account_id or getattr(self, "name", type(self).__name__)
        # Not annotated on this class, or pyright would refuse the narrower annotation of a subclass.
        self.settings = validate_settings(self.settings_model(), settings, f"channels.{self.account_id}")

    @classmethod
    def settings_model(cls) -> type[ChannelSettings]:
        """The class that `settings` is annotated with."""
        model = settings_annotation(cls)
        if model is None:
            return ChannelSettings
        if not (isinstance(model, type) and issubclass(model, ChannelSettings)):
            raise SettingsError(f"Annotate {cls.__name__}.settings with a subclass of ChannelSettings.")
        return model

    @abstractmethod
    async def receive(self, inbox: Inbox) -> None:
        """Put events until cancelled, leaving out the bot's own.

        If it returns or raises, it is called again after a back-off; `ChannelFatal` stops the account.
        """

    @abstractmethod
    async def send(self, to: Address, part: Part) -> str:
        """Send once, without retrying, and return the platform's message id.

        Raise `NotSent` if it certainly did not arrive, and `Rejected` if it never will. Any other
        exception means that it may have arrived. It can be called before `receive` has connected,
        and is cancelled after two minutes.
        """

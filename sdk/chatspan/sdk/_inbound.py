"""What an adapter hands to the gateway."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, Self

from ._errors import AttachmentUnavailable
from ._identity import Chat, OpaqueId, Sender
from ._record import Record

MediaKind = Literal["image", "document", "audio", "voice", "video", "sticker"]


class Attachment(Record, dict=True):
    """A storable handle to a file. It never holds a URL with a token in it."""

    kind: MediaKind
    ref: str = ""
    """Whatever the adapter's `download` needs to find the file, also after a restart."""
    filename: str | None = None
    mime_type: str | None = None
    size: int | None = None
    data: bytes | None = None
    """The content, for a platform that delivers it with the message."""
    unavailable: str | None = None
    """Why it cannot be read, if that is already known."""

    async def read(self) -> bytes:
        """Download the content, or raise `AttachmentUnavailable`."""
        if self.unavailable:
            raise AttachmentUnavailable(self.unavailable)
        if self.data is not None:
            return self.data
        download: Callable[[Attachment], Awaitable[bytes]] | None = self.__dict__.get("download")
        if download is None:
            raise AttachmentUnavailable("this channel cannot download files")
        return await download(self)

    def read_through(self, download: Callable[["Attachment"], Awaitable[bytes]]) -> Self:
        """Connect the handle to its account. The gateway does this; the link is not stored."""
        self.__dict__["download"] = download
        return self


class ReplyTo(Record):
    """The message that an event replies to. `is_quote` says that `body` is a chosen excerpt of it."""

    id: str
    id_full: str | None = None
    body: str | None = None
    sender: Sender | None = None
    is_quote: bool = False


class InboundEvent(Record, kw_only=True):
    """Something that happened in a chat. Only a `message` can start a run."""

    message_id: OpaqueId
    sender: Sender
    chat: Chat
    content: str = ""
    """The text or caption, without the bot's own mention. A command reads "/name arguments".
    For a `reaction` it is the emoji, and for an `action` the pressed button's `token`."""
    kind: Literal["message", "edit", "reaction", "action"] = "message"
    event_id: OpaqueId | None = None
    """What tells a redelivery from a new event within the chat; the message id if unset.
    Every kind but `message` must set it."""
    thread_id: OpaqueId | None = None
    untitled_thread: bool = False
    """The adapter opened `thread_id` for this message under a neutral title. The gateway names it after the
    message, through `ThreadTitles`, if the hooks let those words pass."""
    reply_to: ReplyTo | None = None
    forwarded_from: str | None = None
    """The name of the original author, if `content` is not the sender's own. It is never run as a command."""
    attachments: tuple[Attachment, ...] = ()
    addressed: bool = False
    """It mentions or replies to the bot. The gateway sets it too where no mention is needed."""
    unreadable: str | None = None
    """Set when the platform withholds the content: what the sender should do instead. If the message is
    addressed to the bot, the gateway sends this as a notice, and no run starts."""
    group_id: str | None = None
    """Shared by the items of an album."""
    sent_at: float | None = None
    """When it was written, in seconds since the epoch."""
    metadata: dict[str, Any] = {}

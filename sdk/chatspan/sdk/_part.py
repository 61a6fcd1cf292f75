"""What a channel can carry, and the pieces that the gateway cuts to fit."""

from ._inbound import MediaKind
from ._record import Record
from .markdown import Markup, Node, Unit


class Rate(Record):
    """At most `count` sends in any `seconds`."""

    count: int
    seconds: float


class Limits(Record, kw_only=True):
    """What a platform allows. The gateway splits and paces replies to stay within it."""

    text: int = 4000
    """The longest text of one message, counted in `unit`."""
    unit: Unit = "characters"
    markup: Markup = "plain"
    """Which rendering of the tree the adapter sends, and so which one is measured."""
    spans: int | None = None
    """The most style spans in one message."""
    caption: int = 0
    """The longest text that can go with media. Longer text is sent on its own."""
    album: int = 1
    """The most files in one message."""
    upload_bytes: int = 50_000_000
    """The most bytes of files in one message."""
    buttons_per_row: int = 5
    buttons: int = 25
    """The most buttons on one message."""
    per_chat: Rate | None = None
    per_group: Rate | None = None
    """Holds as well as `per_chat` in every chat that is not known to be direct."""
    per_thread: bool = False
    """Each thread has a `per_chat` rate of its own."""
    per_account: Rate | None = None
    preview_seconds: float = 1.0
    """The least time between two updates of a streamed reply."""
    paste: int | None = None
    """A message this long may be one piece of a paste that the user's client split."""
    idempotent: bool = False
    """A second send with the same `nonce` returns the first one's id, and shows nothing new."""


class File(Record):
    """A file that passed the gateway's checks. It has `data`, or else an http(s) `url`."""

    kind: MediaKind
    filename: str
    mime_type: str
    data: bytes | None = None
    url: str | None = None


class Key(Record):
    """A button to draw. A press comes back as an `action` event whose `content` is `token` (ASCII, under
    64 bytes). One with a `url` has no token."""

    label: str
    token: str | None = None
    url: str | None = None


class Part(Record, kw_only=True):
    """One message that fits the channel's limits."""

    text: str
    """The plain rendering of `tree`. It is empty only beside `files`."""
    tree: Node
    nonce: str = ""
    """At most 25 ASCII characters, the same on every attempt at this part and for no other."""
    quote_id: str | None = None
    """The message to reply to. If that is gone, the part must still arrive."""
    silent: bool = False
    files: tuple[File, ...] = ()
    """Several are all images and videos, all audio, or all documents."""
    keys: tuple[tuple[Key, ...], ...] = ()
    """Rows of buttons. A part with files has none."""
    maybe_sent_since: float | None = None
    """Set when an earlier attempt, no older than this time, may have arrived."""
    follows: str | None = None
    """For `maybe_sent_since`: the id of the bot's previous message, where that may have the same text."""

"""A payload as the outbox stores it."""

import msgspec

from chatspan.sdk import Address, Context, Dispatch, Origin, Part, Record, ReplyPayload


class OutboxItem(Record):
    """The body of an outbox row. Stores of earlier versions hold these, so a field keeps its stored name."""

    to: Address
    origin: Origin
    ctx: Context
    """For `message_sent`, which may fire after a restart."""
    content: str = ""
    parts: tuple[Part, ...] = ()
    """The bytes of their files are stored apart."""
    has_files: bool = False
    direct: bool = False
    """It is known to go to a direct chat, which a group's rate limit does not cover."""
    pin: bool = False
    reaction: tuple[str, str] | None = None
    """The message id and the emoji."""
    previews: tuple[str, ...] = ()
    """Messages that show an unfinished form of this one. The parts replace them, and any left are deleted."""
    unanswered: Part | None = None
    """One more preview may show, with an unknown id. Sending this under its nonce brings that id back."""
    pending_hooks: Dispatch | None = msgspec.field(default=None, name="unguarded")
    """Set on a dead letter that has not passed the hooks. It is never sent; retrying dispatches it again."""
    passed: tuple[str, ...] = ()
    """The handlers that `pending_hooks` has been through already, which a retry leaves out."""
    files_refused: int = 0
    """How many files the platform refused. They have left `parts`, but the stored files keep their numbers."""
    stored_at: float = 0
    """The clock's reading when it entered the outbox."""
    history_key: str | None = None
    """The session whose history holds this reply."""
    remembered: str | None = None
    """What that history holds for it, where that is not `content`."""

    def text_of_first(self, count: int) -> str:
        """What the chat has been told once this many parts have arrived."""
        if count >= len(self.parts):
            return self.content
        return "\n\n".join(part.text for part in self.parts[:count] if part.text)

    def without_message_ids(self) -> "OutboxItem":
        """For a chat that has moved, where the old ids name other messages."""
        parts = tuple(part.replace(quote_id=None) for part in self.parts)
        return self.replace(parts=parts, previews=(), reaction=None)


encode_item = msgspec.json.Encoder().encode
decode_item = msgspec.json.Decoder(OutboxItem).decode
UNREADABLE = (msgspec.MsgspecError, TypeError, ValueError, RecursionError)
"""What decoding raises for a damaged row, or for one that a later version wrote."""


def content_of(payload: ReplyPayload) -> str:
    return payload.text or payload.spoken_text or ""

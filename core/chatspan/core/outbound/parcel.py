"""A payload as the outbox stores it."""

from chatspan.sdk import Address, Context, Dispatch, Origin, Part, Record, ReplyPayload


class Parcel(Record):
    to: Address
    origin: Origin
    ctx: Context
    """For `message_sent`, which may fire after a restart."""
    content: str = ""
    parts: tuple[Part, ...] = ()
    """The bytes of their files are stored apart."""
    has_files: bool = False
    direct: bool = False
    pin: bool = False
    reaction: tuple[str, str] | None = None
    """The message id and the emoji."""
    previews: tuple[str, ...] = ()
    """Messages that show an unfinished form of this one. The parts replace them, and any left are deleted."""
    unanswered: Part | None = None
    """One more preview may show, with an unknown id. Sending this under its nonce brings that id back."""
    unguarded: Dispatch | None = None
    """Set on a dead letter that has not passed the hooks. It is never sent; retrying dispatches it anew."""

    def without_message_ids(self) -> "Parcel":
        """For a chat that has moved, where the old ids name other messages."""
        parts = tuple(part.replace(quote_id=None) for part in self.parts)
        return self.replace(parts=parts, previews=(), reaction=None)


def content_of(payload: ReplyPayload) -> str:
    return payload.text or payload.spoken_text or ""

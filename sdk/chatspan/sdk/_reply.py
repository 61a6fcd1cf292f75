"""A reply as agents and plugins write it, before it is split for a channel."""

import os
from typing import Literal

from msgspec.structs import force_setattr

from ._identity import OpaqueId
from ._inbound import MediaKind
from ._record import Record


class Address(Record):
    """Where a message goes."""

    account_id: str
    chat_id: OpaqueId
    thread_id: str | None = None


class Media(Record):
    """A file to send: its `data`, a local `path` inside a media folder, or a `url` for the platform to fetch."""

    path: str | None = None
    data: bytes | None = None
    url: str | None = None
    filename: str | None = None
    mime_type: str | None = None
    kind: MediaKind | None = None
    """Follows from the type or the name if unset."""

    def __post_init__(self) -> None:
        # Both are natural to pass. Left as it is, a `str` would be read back from JSON as Base64.
        path: object = self.path
        data: object = self.data
        if isinstance(path, os.PathLike):
            force_setattr(self, "path", os.fspath(path))
        if isinstance(data, str):
            force_setattr(self, "data", data.encode(errors="replace"))


class Button(Record):
    """Opens `url`, or hands `value` to the `@plugin.action` named by `action` ("name" or "plugin:name")."""

    label: str
    action: str | None = None
    value: str = ""
    url: str | None = None


class Presentation(Record):
    """Buttons under a reply. The gateway lays them out in rows that fit the channel."""

    buttons: tuple[Button, ...] = ()


class Delivery(Record):
    """How a reply is sent. A channel ignores what it cannot do."""

    quote: bool | None = None
    """Send it as a reply to the message that caused it. If unset: in groups only."""
    silent: bool = False
    pin: bool = False
    react: str | None = None
    """An emoji to put on the message that caused it."""


class ReplyPayload(Record):
    """One message, however many parts it needs. `text` is Markdown."""

    text: str = ""
    media: tuple[Media, ...] = ()
    presentation: Presentation | None = None
    delivery: Delivery | None = None
    spoken_text: str | None = None
    """Said in a voice message if speech is configured; otherwise written, when there is no `text`."""


Reply = ReplyPayload | str
Origin = Literal["agent", "claim", "command", "action", "tool", "cron", "heartbeat", "subagent", "notice", "plugin"]


class Suppression(Record):
    """Why a payload was not sent. `outcome` reads `cancelled_by_<hook>_hook`, or `refused_by_<hook>_hook`
    when a guard failed."""

    outcome: str
    plugin_id: str
    reason: str
    metadata: dict[str, object] | None = None


class SendResult(Record):
    """What became of a send once the hooks had run and the outbox had committed."""

    delivery_ids: tuple[str, ...] = ()
    suppressed: tuple[Suppression, ...] = ()

"""What a channel may do beyond text. The gateway finds each ability by its methods, and has a fallback.

A method that sends raises as `Channel.send` does. None of them retries, paces or splits.
"""

from collections.abc import Sequence
from typing import Literal, Protocol, runtime_checkable

from ._identity import Chat
from ._inbound import Attachment
from ._part import Part
from ._record import Record
from ._reply import Address


@runtime_checkable
class Connects(Protocol):
    """Holds a client that outlives one call of `receive`.

    With several nodes, one runs `receive` and sends replies. Any may show typing and previews, `download`
    or `create_thread`.
    """

    async def open(self) -> None:
        """Make the client, before any other call. Leave logging in to `receive`, which is retried."""

    async def close(self) -> None:
        """Release it, after the last call."""


@runtime_checkable
class Edits(Protocol):
    """Streams by changing a message. Without this or `Drafts`, only the finished reply is sent."""

    async def edit(self, to: Address, message_id: str, part: Part) -> None:
        """Make the message show this part, with its `keys`. No change is a success; a message that is gone
        is `Rejected`, and the part is then sent anew."""

    async def delete(self, to: Address, message_id: str) -> None:
        """Remove the bot's message. One that is already gone is a success."""


@runtime_checkable
class Drafts(Protocol):
    """Streams, in direct chats, by a preview that is no message and that the next send replaces."""

    async def draft(self, to: Address, draft_id: int, part: Part) -> None:
        """Show the part. `draft_id` is positive, fits 31 bits, and is the same for all of one message.
        After `Rejected` the reply goes on by edits."""


@runtime_checkable
class Typing(Protocol):
    """Shows that the bot is at work. Without it nothing is shown."""

    async def typing(self, to: Address) -> None:
        """Show it once. It is called again every four seconds until the turn ends."""


@runtime_checkable
class Reactions(Protocol):
    """Without it, a reply that is only a reaction is sent as text."""

    async def react(self, to: Address, message_id: str, emoji: str) -> None:
        """Add the bot's reaction. Doing it twice is a success."""


@runtime_checkable
class Pins(Protocol):
    """Without it `Delivery.pin` is ignored."""

    async def pin(self, to: Address, message_id: str) -> None:
        """Pin the bot's message. A failure is logged, and the delivery stands."""


@runtime_checkable
class Buttons(Protocol):
    """Without it, each button is written out as a command to type."""

    async def send_buttons(self, to: Address, part: Part) -> str:
        """Send the part with its `keys`. Put each press as an `action` event from whoever pressed."""


@runtime_checkable
class Uploads(Protocol):
    """Without it, a file's link is sent, or a line saying that it could not be attached."""

    async def send_files(self, to: Address, part: Part) -> str:
        """Send the part's `files`, with its text as the caption. Return the id of the first message."""


@runtime_checkable
class Downloads(Protocol):
    """Without it, only an attachment that came with its `data` can be read."""

    async def download(self, attachment: Attachment, max_bytes: int) -> bytes:
        """Fetch by `attachment.ref`. Raise `AttachmentUnavailable` if it is gone, or on passing `max_bytes`."""


@runtime_checkable
class Threads(Protocol):
    """Without it, a subagent that asks for a thread answers in its requester's chat."""

    async def create_thread(self, to: Address, title: str) -> str:
        """Open a thread or topic in the chat, shortening the title to fit, and return its `thread_id`."""


@runtime_checkable
class ThreadTitles(Protocol):
    """Names a thread that the adapter opened for a message, once the hooks have passed that message's words."""

    async def set_thread_title(self, to: Address, title: str) -> None:
        """Rename the thread, shortening the title to fit. See `InboundEvent.untitled_thread`."""


@runtime_checkable
class DirectChats(Protocol):
    """Without it, an approver can be asked directly only after they have written to the bot."""

    async def open_direct_chat(self, sender_id: str) -> str:
        """The id of the bot's direct chat with this person. Raise `Rejected` if the bot may not write first."""


class Membership(Record):
    """What a person is in a chat now."""

    roles: tuple[str, ...] = ()
    is_admin: bool = False
    """The platform lets them manage the chat or its messages."""


@runtime_checkable
class Members(Protocol):
    """Without it, only owners count as a chat's admins, and a job's maker keeps the roles last seen."""

    async def look_up_member(self, chat: Chat, sender_id: str) -> Membership | None:
        """Ask the platform. `None` means that the person is not in the chat; raise if that cannot be learnt."""


class MenuEntry(Record):
    """A command: `name` is 1 to 32 of `a-z0-9_`, and `description` is 1 to 100 characters."""

    name: str
    description: str


@runtime_checkable
class Menus(Protocol):
    """Without it, commands are only typed, and `/help` lists them."""

    async def set_commands(self, commands: Sequence[MenuEntry]) -> None:
        """Replace the whole menu, of at most 100. It is called after `inbox.alive`, only on a change."""


class Finding(Record):
    """One line of `chatspan doctor`. A `fault` stops the account from working."""

    level: Literal["ok", "warning", "fault"]
    message: str
    fix: str | None = None
    link: str | None = None
    """On an `ok` finding: where to go to invite the bot, or to chat with it."""
    owner_link: str | None = None
    """On an `ok` finding: a link that, with a code appended, has whoever opens it send the bot that code."""


@runtime_checkable
class Checks(Protocol):
    """Lets `chatspan doctor` and `chatspan init` test the account."""

    async def check(self) -> Sequence[Finding]:
        """Ask the platform, sending no message and consuming no update. A gateway may be running."""

"""The platform's side of a check, which an adapter's author supplies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Literal

from chatspan.sdk import Channel, Record

Refusal = Literal["busy", "forbidden", "lost"]


class NotApplicable(Exception):
    """The platform has no such thing, or the adapter does not claim the ability."""


class Extras(Record, kw_only=True):
    """What the user sees of the bot besides text. Fill in those of the abilities that the adapter claims."""

    draft: str | None = None
    typing: bool = False
    reactions: Sequence[str] = ()
    pinned: Sequence[str] = ()
    """Message ids."""
    files: Sequence[bytes] = ()
    threads: Sequence[str] = ()
    """Thread ids."""
    commands: Sequence[str] = ()


class Driver(ABC):
    """Plays one user in a direct chat with the bot. Only the four abstract methods are required."""

    redelivers = True
    """A message that was not acknowledged reaches the next run. Set it to False if the platform keeps none."""
    patience = 20.0
    """How many seconds a check waits for something that should happen."""
    cleanup: AsyncExitStack
    """Unwound after the check: `server = await self.cleanup.enter_async_context(MyServer())`."""
    gateway_url: str
    """Where the adapter's routes are served."""

    @abstractmethod
    async def start(self) -> None:
        """Start the platform, or its fake."""

    @abstractmethod
    def channel(self) -> Channel:
        """A new adapter, pointed at the platform. It is called again to play a restart."""

    @abstractmethod
    async def say(self, text: str) -> None:
        """Write to the bot as the user, without waiting for an acknowledgement."""

    @abstractmethod
    async def shown(self) -> Sequence[str]:
        """The text of each of the bot's messages that the user sees now, oldest first."""

    async def ready(self) -> None:
        """Wait until the bot is connected, on a platform where an earlier message would be missed."""
        return None

    async def say_in_group(self, text: str) -> None:
        """Mention the bot in a group, followed by the text."""
        raise NotApplicable("the driver has no `say_in_group`")

    async def disconnect(self) -> None:
        """Cut the bot's connection from the platform's side."""
        raise NotApplicable("the driver has no `disconnect`")

    async def refuse(self, how: Refusal) -> None:
        """Spoil the next send. "busy" asks for a wait of seven seconds, "forbidden" refuses for good, and
        "lost" takes the message and cuts the connection. Raise `NotApplicable` for one that cannot happen."""
        raise NotApplicable("the driver has no `refuse`")

    async def attach(self, data: bytes) -> None:
        """Send the bot a file."""
        raise NotApplicable("the driver has no `attach`")

    async def press(self, message_id: str, label: str) -> None:
        """Press a button on one of the bot's messages."""
        raise NotApplicable("the driver has no `press`")

    async def extras(self) -> Extras:
        raise NotApplicable("the driver has no `extras`")

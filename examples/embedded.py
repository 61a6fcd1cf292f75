"""chatspan inside another asyncio program, with two gateways that share nothing.

The program's own "platform" is a pair of queues. Run it with `python examples/embedded.py`.
"""

import asyncio
import tempfile
from pathlib import Path
from uuid import uuid4

from chatspan.core import Gateway
from chatspan.sdk import Address, Channel, Chat, InboundEvent, Inbox, Part, Sender, Turn


class Queues(Channel):
    name = "queues"

    def __init__(self) -> None:
        super().__init__(owners=["me"])
        self.questions, self.answers = asyncio.Queue[str](10), asyncio.Queue[str](10)

    async def receive(self, inbox: Inbox) -> None:
        sender, chat = Sender(id="me"), Chat(id="me", kind="direct")
        while True:
            text = await self.questions.get()
            await inbox.put(InboundEvent(message_id=uuid4().hex, sender=sender, chat=chat, content=text))

    async def send(self, to: Address, part: Part) -> str:
        await self.answers.put(part.text)
        return part.nonce


async def shout(turn: Turn) -> str:
    return turn.prompt.upper()


async def whisper(turn: Turn) -> str:
    return turn.prompt.lower()


async def main(folder: Path) -> None:
    hall, library = Queues(), Queues()
    # `async with` runs a gateway in the background, and leaves signals and logging to the program.
    async with (
        Gateway(agent=shout, channels=[hall], store=folder / "hall.db"),
        Gateway(agent=whisper, channels=[library], store=folder / "library.db") as quiet,
    ):
        for room in hall, library:
            await room.questions.put("Good Morning")
            print(await room.answers.get())
        await quiet.send(Address("queues", "me"), "We close at six.")  # the program may also speak first
        print(await library.answers.get())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))

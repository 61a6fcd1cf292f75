"""One connection to an IRC server: lines in, and commands whose answers can be awaited."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import NamedTuple
from uuid import uuid4

SILENCE_SECONDS = 120
_LINE = re.compile(r"(?:@\S+ +)?(?::(\S+) +)?(\S+)(.*?)(?: :(.*))?", re.DOTALL)


class Line(NamedTuple):
    source: str
    command: str
    params: list[str]


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._one_at_a_time = asyncio.Lock()
        self._numerics: list[Line] = []
        self._asked: tuple[str, asyncio.Future[bool]] | None = None

    def write(self, command: str) -> None:
        self._writer.write(f"{command}\r\n".encode())

    async def ask(self, command: str) -> list[Line]:
        """Send a command and return its numeric replies.

        IRC confirms nothing, but answers in order: once a PING sent after the command has come back, the
        command has been carried out. Waiting for that also keeps the bot under the server's flood limit.
        """
        async with self._one_at_a_time:
            token, answered = self._asked = uuid4().hex, asyncio.get_running_loop().create_future()
            self._numerics = []
            self.write(f"{command}\r\nPING :{token}")
            try:
                if self._writer.is_closing() or not await answered:
                    raise ConnectionError("the IRC server closed the connection")
            finally:
                self._asked = None
            return self._numerics

    async def lines(self) -> AsyncIterator[Line]:
        """Each line from the server, until it closes the connection."""
        while (data := await self._read()).endswith(b"\n"):
            if not (found := _LINE.fullmatch(data.decode(errors="replace").rstrip("\r\n"))):
                continue
            source, command, middle, last = found.groups()
            line = Line(source or "", command, middle.split() + ([] if last is None else [last]))
            if command == "PING":
                self.write(f"PONG :{' '.join(line.params)}")
            elif self._asked and command == "PONG" and self._asked[0] in line.params:
                self._answer(True)
            elif self._asked and command.isdigit():
                self._numerics.append(line)
            yield line

    def close(self) -> None:
        self._writer.close()
        self._answer(False)

    def _answer(self, carried_out: bool) -> None:
        if self._asked and not self._asked[1].done():
            self._asked[1].set_result(carried_out)

    async def _read(self) -> bytes:
        try:
            return await asyncio.wait_for(self._reader.readline(), SILENCE_SECONDS)
        except TimeoutError:
            self.write("PING :idle")
            return await asyncio.wait_for(self._reader.readline(), SILENCE_SECONDS)

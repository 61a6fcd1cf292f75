"""The terminal's one user, one chat and two streams."""

import asyncio
import errno
import io
import re
import sys
import threading
from concurrent.futures import Future
from uuid import uuid4

from pydantic import Field

from chatspan.sdk import (
    Address,
    Channel,
    ChannelSettings,
    Chat,
    Id,
    InboundEvent,
    Inbox,
    Limits,
    Part,
    Rejected,
    Sender,
)

LOCAL = "local"
MAX_LINE = 1_000_000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TerminalSettings(ChannelSettings):
    owners: tuple[Id, ...] = Field((LOCAL,), description='Whoever is at the terminal is the sender "local".')


class Terminal(Channel):
    """Each line is a message. Piped lines are answered in turn; typed ones may interrupt, as in any chat."""

    name = "terminal"
    limits = Limits(text=MAX_LINE)
    settings: TerminalSettings
    _input: io.TextIOWrapper | None = None
    _pending_line: Future[str] | None = None
    _output_closed = False

    async def receive(self, inbox: Inbox) -> None:
        inbox.alive()
        sender = Sender(id=LOCAL)
        chat = Chat(id=LOCAL, kind="direct")
        while sys.stdin and not self._output_closed and (line := await self._next_line(inbox)):
            if len(line.removesuffix("\n")) > MAX_LINE:
                inbox.trouble(f"A line of more than {MAX_LINE:,} characters was left out. Split it.")
                while line and not line.endswith("\n"):
                    line = await self._next_line(inbox)
            elif text := line.strip():
                await inbox.put(InboundEvent(message_id=uuid4().hex, sender=sender, chat=chat, content=text))
                if not sys.stdin.isatty():
                    await inbox.settled()
        await inbox.settled()
        inbox.finish()

    async def send(self, to: Address, part: Part) -> str:
        try:
            _print(part.text)
        except OSError as error:
            self._output_closed = True  # as after `| head`: answering more lines would only cost tokens
            raise Rejected(f"standard output cannot be written: {error.strerror}") from None
        return uuid4().hex

    async def _next_line(self, inbox: Inbox) -> str:
        # A daemon thread reads every kind of input, and nothing waits for it at exit. It has a reader of its
        # own, since the interpreter aborts if a thread still holds the lock of `sys.stdin` by then.
        if self._input is None:
            raw = io.FileIO(sys.stdin.fileno(), closefd=False)
            self._input = io.TextIOWrapper(raw, encoding="utf-8-sig", errors="replace")
        if self._pending_line is None:
            self._pending_line = Future()
            self._pending_line.set_running_or_notify_cancel()  # a cancelled `receive` leaves its line to the next
            threading.Thread(target=_read_line, args=(self._input, self._pending_line), daemon=True).start()
        prompt = asyncio.create_task(_prompt(inbox))
        try:
            line = await asyncio.wrap_future(self._pending_line)
        finally:
            prompt.cancel()
        self._pending_line = None
        return line


def _print(text: str) -> None:
    if sys.stdout is None:
        raise OSError(errno.EBADF, "it is closed")
    # Control characters are shown as escapes, so that a reply cannot command the terminal.
    text = _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _read_line(stream: io.TextIOWrapper, into: Future[str]) -> None:
    try:
        into.set_result(stream.readline(MAX_LINE + 1))
    except OSError:  # the terminal has hung up
        into.set_result("")


async def _prompt(inbox: Inbox) -> None:
    if sys.stdin.isatty():
        await inbox.settled()
        print("> ", end="", file=sys.stderr, flush=True)

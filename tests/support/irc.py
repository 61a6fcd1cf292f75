"""A real ngircd on loopback, and a user's socket to it."""

import asyncio
import socket
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from support.programs import require

PACKAGE = Path(__file__).parents[2] / "examples" / "irc"
sys.path.append(str(PACKAGE / "src"))

from chatspan_irc import Irc  # noqa: E402

CONFIG = """
[Global]
Name = irc.test
Info = A test server
Listen = 127.0.0.1
Ports = {port}
MotdPhrase = Welcome
[Limits]
MaxPenaltyTime = 0
MaxConnectionsIP = 0
[Options]
DNS = no
Ident = no
PAM = no
IncludeDir =
[Operator]
Name = op
Password = op
"""


@asynccontextmanager
async def ngircd(folder):
    """Yields the port."""
    program = require("ngircd")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = folder / "ngircd.conf"
    config.write_text(CONFIG.format(port=port))
    server = await asyncio.create_subprocess_exec(program, "-n", "-f", config, stdout=asyncio.subprocess.PIPE)
    try:
        while b"Now listening" not in (line := await server.stdout.readline()):
            assert line, "ngircd ended before it listened"
        yield port
    finally:
        with suppress(ProcessLookupError):
            server.kill()
        await server.communicate()


def bot(port, **settings):
    return Irc(host="127.0.0.1", port=port, tls=False, nick="bot", join=["#Room"], **settings)


class User:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.heard = reader, writer, []

    async def ask(self, command, until=" PONG "):
        """Send a command, and return the lines that came before the server had carried it out."""
        self.writer.write(f"{command}\r\n{'PING :done' if until == ' PONG ' else ''}\r\n".encode())
        lines = []
        while until not in (line := (await self.reader.readline()).decode()):
            assert line, "the server closed the connection"
            lines.append(line.rstrip("\r\n"))
            if line.startswith(":bot!") and " PRIVMSG " in line:
                self.heard.append(lines[-1].split(" :", 1)[1])
        return lines

    async def wait_for_bot(self, present=True):
        while any(" 353 " in line and "bot" in line for line in await self.ask("NAMES #room")) != present:
            await asyncio.sleep(0.01)

    async def replies(self, count=1):
        while len(self.heard) < count:
            await self.ask("")
            await asyncio.sleep(0.01)
        return self.heard


@asynccontextmanager
async def user(port, nick="ada", login="ada"):
    client = User(*await asyncio.open_connection("127.0.0.1", port))
    try:
        await client.ask(f"NICK {nick}\r\nUSER {login} 0 * :{nick}", until=" 376 ")
        await client.ask("JOIN #room")
        yield client
    finally:
        client.writer.close()

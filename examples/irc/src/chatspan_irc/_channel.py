"""IRC's messages as events, and parts as IRC messages."""

import asyncio
import re
import string
from typing import Annotated
from uuid import uuid4

from pydantic import Field

from chatspan.sdk import (
    Address,
    Channel,
    ChannelFatal,
    ChannelSettings,
    Chat,
    InboundEvent,
    Inbox,
    Limits,
    NotSent,
    Part,
    Rejected,
    Secret,
    Sender,
    net,
)

from ._connection import SILENCE_SECONDS, Connection, Line

_WORD = r"[^\s,:\x00-\x1f][^\s,\x00-\x1f]*"
_CHANNEL_PREFIXES = ("#", "&")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f]")  # \x01 would turn a reply into a CTCP request
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # servers fold no other letters
_WELCOME, _USERHOST, _NICK_IN_USE = "001", "302", "433"
_UNDELIVERED = frozenset({"401", "403", "404", "486", "493", "531", "716"})
_NOT_JOINED = frozenset({"405", "471", "473", "474", "475", "477"})
_FATAL = {"432": "nick", "464": "password"}


class IrcSettings(ChannelSettings):
    host: str
    port: int = Field(6697, ge=1, le=65535)
    tls: bool = True
    nick: str = Field("chatspan", pattern=f"^{_WORD}$")
    password: Secret | None = None
    join: tuple[Annotated[str, Field(pattern=r"^[#&][^\s,\x00-\x1f]*$")], ...] = ()


class Irc(Channel):
    name = "irc"
    # A relayed line holds 512 bytes, of which the bot's own mask and the target take their share.
    limits = Limits(text=300, unit="bytes")
    settings: IrcSettings
    _connection: Connection | None = None

    async def receive(self, inbox: Inbox) -> None:
        settings = self.settings
        tls = net.tls_context() if settings.tls else None
        async with asyncio.timeout(30):
            connection = Connection(*await asyncio.open_connection(settings.host, settings.port, ssl=tls))
        try:
            if settings.password:
                connection.write(f"PASS :{settings.password.get_secret_value()}")
            connection.write(f"NICK {settings.nick}")
            connection.write("USER chatspan 0 * :chatspan")
            async for line in connection.lines():
                await self._take(line, connection, inbox)
        finally:
            self._connection = None
            connection.close()

    async def send(self, to: Address, part: Part) -> str:
        if not re.fullmatch(_WORD, to.chat_id):
            raise Rejected("the chat id is neither a channel nor nick!user@host")
        if (connection := self._connection) is None:
            raise NotSent("not connected to the IRC server")
        in_channel = to.chat_id.startswith(_CHANNEL_PREFIXES)
        target = to.chat_id if in_channel else await _nick_of(to.chat_id, connection)
        for text in part.text.splitlines():
            if text := _CONTROL.sub("", text).rstrip():
                for answer in await connection.ask(f"PRIVMSG {target} :{text}"):
                    if answer.command in _UNDELIVERED:
                        raise Rejected(f"{target}: {answer.params[-1]}")
        return uuid4().hex  # IRC has no message ids

    async def _take(self, line: Line, connection: Connection, inbox: Inbox) -> None:
        if line.command == _WELCOME:
            for channel in self.settings.join:
                connection.write(f"JOIN {channel}")
            self._connection = connection
        elif line.command in _FATAL:
            raise ChannelFatal(f"The server refused channels.{self.account_id}.{_FATAL[line.command]}. Change it.")
        elif line.command in (_NICK_IN_USE, "ERROR"):
            raise ConnectionError(line.params[-1])
        elif line.command == "PRIVMSG" and (event := self._event(line)):
            await inbox.put(event)
        if line.command in _NOT_JOINED:
            inbox.trouble(" ".join(line.params[1:]))
        elif self._connection:
            inbox.alive(within=2 * SILENCE_SECONDS)

    def _event(self, line: Line) -> InboundEvent | None:
        nick, (target, text) = line.source.partition("!")[0], line.params
        if nick.lower() == self.settings.nick.lower() or text.startswith("\x01"):
            return None
        sender = Sender(id=line.source.translate(_LOWER), name=nick)
        if not target.startswith(_CHANNEL_PREFIXES):
            chat = Chat(id=sender.id, kind="direct")
        else:
            chat = Chat(id=target.translate(_LOWER), kind="group", name=target)
        content, mentions = re.subn(rf"(?i)^{re.escape(self.settings.nick)}[:,]\s*", "", text)
        return InboundEvent(message_id=uuid4().hex, sender=sender, chat=chat, content=content, addressed=mentions > 0)


async def _nick_of(mask: str, connection: Connection) -> str:
    """The nick to write to, provided that it has not changed hands."""
    nick = mask.partition("!")[0]
    try:
        answers = await connection.ask(f"USERHOST {nick}")
    except ConnectionError as error:
        raise NotSent(str(error)) from None
    holders = [re.sub(r"\*?=[+-]", "!", a.params[-1].strip(), count=1) for a in answers if a.command == _USERHOST]
    if mask not in (holder.translate(_LOWER) for holder in holders):
        raise Rejected(f"{mask} has left, or someone else now has the nick")
    return nick

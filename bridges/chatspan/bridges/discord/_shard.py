"""One gateway connection, kept up. discord.py speaks the protocol; its object model is left out."""

import asyncio
import logging
import math
import time
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import aiohttp
import discord
import msgspec
import yarl
from discord.gateway import DiscordWebSocket, ReconnectWebSocket

from chatspan.sdk import net

from ._directory import DIRECTORY_EVENTS
from ._logins import Logins
from ._rest import NETWORK_ERRORS, Json, Rest

SILENCE_SECONDS = 60.0  # a heartbeat is answered every 41
USER_EVENTS = ("MESSAGE_CREATE", "MESSAGE_UPDATE", "MESSAGE_REACTION_ADD", "INTERACTION_CREATE")
_EVENTS = ("READY", "RESUMED", *DIRECTORY_EVENTS, *USER_EVENTS)
_SESSION_LOST = (4007, 4009)
_BRIEF_SECONDS = 1.0
_QUICK_RECONNECTS = 3


class Session(msgspec.Struct, array_like=True):
    id: str
    url: str
    seq: int


class Frame(NamedTuple):
    """An event. Beside Discord's own there are HEARTBEAT, UNREADABLE and DISCONNECTED."""

    shard: int
    name: str
    data: Json
    seq: int


class Login(NamedTuple):
    bot_id: str
    token: str
    url: str
    intents: discord.Intents
    shards: int
    turns: Logins


class Shard:
    def __init__(
        self, number: int, login: Login, rest: Rest, frames: asyncio.Queue[Frame], session: Session | None
    ) -> None:
        self._number, self._login, self._rest, self._frames = number, login, rest, frames
        self._session = session
        self._failures = 0
        self._heard: tuple[str, Json] | None = None
        library_log = logging.getLogger("discord.gateway")
        if not library_log.level:  # its debug lines hold whole messages and interaction tokens
            library_log.setLevel(max(logging.INFO, library_log.getEffectiveLevel()))

    async def run(self) -> None:
        """Reconnect until cancelled. Raises `discord.ConnectionClosed` for a close code that is final."""
        brief_connections = 0
        while True:
            began = time.monotonic()
            try:
                await self._connect()
                reason = "the session has a gap"
            except ReconnectWebSocket:
                reason = "Discord closed it"
            except NETWORK_ERRORS as error:
                reason = str(error) or type(error).__name__
            # A connection that comes straight back is routine, and no news for the operator.
            news = {"reason": reason} if self._failures > 1 else {}
            await self._frames.put(Frame(self._number, "DISCONNECTED", news, 0))
            wait = net.back_off(self._failures + 1, first=0.1)
            # A server that accepts each session and then hangs up never counts as a failure.
            brief_connections = brief_connections + 1 if time.monotonic() - began < _BRIEF_SECONDS else 0
            await asyncio.sleep(max(wait, _BRIEF_SECONDS) if brief_connections > _QUICK_RECONNECTS else wait)
            self._failures += 1

    async def _connect(self) -> None:
        session = self._session
        if session is None:
            await self._login.turns.wait_for_turn(self._number)
        socket = await self._open(session.url if session and self._failures < 4 else self._login.url)
        try:
            await socket.poll_event()  # HELLO
            if session:
                socket.session_id, socket.sequence = session.id, session.seq
                await socket.resume()
            else:
                await socket.identify()
            async with asyncio.timeout(None) as silence:
                await self._listen(socket, silence)
        except ReconnectWebSocket as request:
            if not request.resume or socket.socket.close_code in _SESSION_LOST:
                self._session = None
            raise
        finally:
            await socket.close(4000)  # 1000 would end the session, which a restart wants to resume

    async def _listen(self, socket: DiscordWebSocket, silence: asyncio.Timeout) -> None:
        socket._max_heartbeat_timeout = 0  # it would set a timer for each event; `silence` moves once a second
        resumed_at, moved = socket.sequence, -math.inf
        while True:
            if (now := socket.loop.time()) > moved + 1:
                silence.reschedule(now + SILENCE_SECONDS)
                moved = now
            before = socket.sequence
            name, data = await self._next(socket)
            seq = socket.sequence or 0
            if before is not None and before == resumed_at and seq > before + 1:
                self._session = None  # the replay skipped something, which only catching up will find
                return
            if not name or (self._session is None and name != "READY"):
                continue
            # The session moves only once the event is handed on, since `silence` can end this wait.
            await self._frames.put(Frame(self._number, name, data, seq))
            if name == "READY":
                self._session = Session(data["session_id"], data["resume_gateway_url"], seq)
            elif self._session:
                self._session.seq = seq
            if name in ("READY", "RESUMED"):
                self._failures = 0

    async def _next(self, socket: DiscordWebSocket) -> tuple[str | None, Json]:
        """The next event. One that is of no use has no name."""
        before, self._heard = socket.sequence, None
        try:
            await socket.poll_event()
        except ValueError:
            return "UNREADABLE", {}
        return self._heard or ("HEARTBEAT" if socket.sequence == before else None, {})

    def _hear(self, name: str, data: Json) -> None:
        author = data.get("author")
        if not (isinstance(author, dict) and author.get("id") == self._login.bot_id):  # its own messages come back
            self._heard = name, data

    async def _open(self, url: str) -> DiscordWebSocket:
        """What `DiscordWebSocket.from_client` does, without a client and its caches."""
        compression = discord.utils._ActiveDecompressionContext.COMPRESSION_TYPE
        address = yarl.URL(url).with_query(v=10, encoding="json", compress=compression)
        timeout = aiohttp.ClientWSTimeout(ws_close=1)
        link = await self._rest.session.ws_connect(address, max_msg_size=0, autoclose=False, timeout=timeout)
        socket = DiscordWebSocket(link, loop=asyncio.get_running_loop())
        state: Any = SimpleNamespace(_intents=self._login.intents, _activity=None, _status=None)
        socket.token, socket._connection = self._login.token, state
        socket.shard_id, socket.shard_count = self._number, self._login.shards
        socket._discord_parsers = {name: partial(self._hear, name) for name in _EVENTS}
        socket._max_heartbeat_timeout, socket._initial_identify = SILENCE_SECONDS, True
        socket.call_hooks = lambda *_, **__: self._login.turns.pay()  # its one hook comes before IDENTIFY
        return socket

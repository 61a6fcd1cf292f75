"""One gateway connection, kept up. discord.py speaks the protocol; its object model is left out."""

import asyncio
import logging
import random
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import aiohttp
import discord
import msgspec
import yarl
from discord.gateway import DiscordWebSocket, ReconnectWebSocket

from ._directory import Directory
from ._logins import Logins
from ._rest import Json, Rest

SILENCE_SECONDS = 60.0  # a heartbeat is answered every 41
_EVENTS: tuple[str, ...] = ("READY", "RESUMED", "GUILD_DELETE", "INTERACTION_CREATE", *Directory.EVENTS)
_EVENTS += ("MESSAGE_CREATE", "MESSAGE_UPDATE", "MESSAGE_REACTION_ADD")
_SESSION_LOST = (4007, 4009)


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
    token: str
    url: str
    intents: discord.Intents
    shards: int
    turns: Logins


class Shard:
    def __init__(self, number: int, login: Login, rest: Rest, frames: asyncio.Queue[Frame]) -> None:
        self._number, self._login, self._rest, self._frames = number, login, rest, frames
        self._session: Session | None = None
        self._failures = 0
        self._heard: tuple[str, Json] | None = None
        library_log = logging.getLogger("discord.gateway")
        if not library_log.level:  # its debug lines hold whole messages and interaction tokens
            library_log.setLevel(max(logging.INFO, library_log.getEffectiveLevel()))

    async def run(self, session: Session | None) -> None:
        """Reconnect until cancelled. Raises `discord.ConnectionClosed` for a close code that is final."""
        self._session = session
        while True:
            try:
                await self._connect()
                reason = "the session has a gap"
            except ReconnectWebSocket:
                reason = "Discord closed it"
            except self._rest.network_errors as error:
                reason = str(error) or type(error).__name__
            # A connection that comes straight back is routine, and no news for the operator.
            await self._emit("DISCONNECTED", {"reason": self._failures > 1 and reason}, 0)
            await asyncio.sleep(min(60, 0.1 * 2**self._failures) * random.uniform(0.5, 1))
            self._failures = min(10, self._failures + 1)

    async def _connect(self) -> None:
        session = self._session
        if session is None:
            await self._login.turns.wait_for_turn(self._number)
        socket = await self._open(session.url if session and self._failures < 4 else self._login.url)
        try:
            await socket.poll_event()
            if session:
                socket.session_id, socket.sequence = session.id, session.seq
                await socket.resume()
            else:
                await socket.identify()
            await self._listen(socket)
        except ReconnectWebSocket as request:
            if not request.resume or socket.socket.close_code in _SESSION_LOST:
                self._session = None
            raise
        finally:
            await socket.close(4000)  # 1000 would end the session, which a restart wants to resume

    async def _listen(self, socket: DiscordWebSocket) -> None:
        resumed_at = socket.sequence
        while True:
            before, self._heard = socket.sequence, None
            try:
                await socket.poll_event()
            except ValueError:
                self._heard = "UNREADABLE", {}
            seq = socket.sequence or 0
            if before == resumed_at and before is not None and seq > before + 1:
                self._session = None  # the replay skipped something, which only catching up will find
                return
            name, data = self._heard or ("HEARTBEAT" if socket.sequence == before else "", {})
            if name == "READY":
                self._session = Session(data["session_id"], data["resume_gateway_url"], seq)
            if name in ("READY", "RESUMED"):
                self._failures = 0
            if self._session and name:
                self._session.seq = seq
                await self._emit(name, data, seq)

    async def _emit(self, name: str, data: Json, seq: int) -> None:
        await self._frames.put(Frame(self._number, name, data, seq))

    def _hear(self, name: str, data: Json) -> None:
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

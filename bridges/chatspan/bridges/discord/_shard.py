"""One shard: a connection to the gateway that is kept up, and whose events go into the intake's queue."""

import asyncio
import math
import time
from typing import NamedTuple

import discord
import msgspec
from discord.gateway import ReconnectWebSocket

from chatspan.sdk import net

from ._directory import DIRECTORY_EVENTS
from ._logins import LoginLimiter
from ._rest import NETWORK_ERRORS, Json, Rest
from ._socket import GatewaySocket

SILENCE_SECONDS = 60.0  # a heartbeat is answered every 41
USER_EVENTS = ("MESSAGE_CREATE", "MESSAGE_UPDATE", "MESSAGE_REACTION_ADD", "INTERACTION_CREATE")
_EVENTS = ("READY", "RESUMED", *DIRECTORY_EVENTS, *USER_EVENTS)
_SESSION_LOST = (4007, 4009)  # the close codes after which a session cannot be resumed
_CLOSE_AND_KEEP_SESSION = 4000  # 1000 would end the session, which a restart wants to resume
_RESUME_URL_FAILURES = 4  # after so many, the session's own address is given up for the main one
_BRIEF_SECONDS = 1.0
_QUICK_RECONNECTS = 3


class Session(msgspec.Struct, array_like=True):
    """What resuming needs. `seq` is the number of the last event that was handed on."""

    id: str
    url: str
    seq: int


class Frame(NamedTuple):
    """An event. Beside Discord's own there are HEARTBEAT, UNREADABLE, DISCONNECTED and MISSED."""

    shard: int
    name: str
    data: Json
    seq: int


class Login(NamedTuple):
    """What all the shards of an account log in with."""

    bot_id: str
    token: str
    url: str
    intents: discord.Intents
    shard_count: int
    limiter: LoginLimiter


class Shard:
    def __init__(
        self, number: int, login: Login, rest: Rest, frames: asyncio.Queue[Frame], session: Session | None
    ) -> None:
        self._number = number
        self._login = login
        self._rest = rest
        self._frames = frames
        self._session = session
        self._failures = 0  # connections that have ended since a session last began or resumed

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
            # A connection that comes straight back is routine, so the operator is not told.
            details = {"reason": reason} if self._failures > 1 else {}
            await self._frames.put(Frame(self._number, "DISCONNECTED", details, 0))
            self._failures += 1
            wait = net.back_off(self._failures, first=0.1)
            # A server that accepts each session and then hangs up resets `_failures`, so it is counted apart.
            was_brief = time.monotonic() - began < _BRIEF_SECONDS
            brief_connections = brief_connections + 1 if was_brief else 0
            if brief_connections > _QUICK_RECONNECTS:
                wait = max(wait, _BRIEF_SECONDS)
            await asyncio.sleep(wait)

    async def _connect(self) -> None:
        """Resume the session or start one, and listen. Returns only if the session has to be replaced."""
        login = self._login
        session = self._session
        if session is None:
            await login.limiter.wait_for_turn(self._number)
        url = session.url if session and self._failures < _RESUME_URL_FAILURES else login.url
        socket = await GatewaySocket.connect(self._rest.session, url, login.token, _EVENTS)
        socket.shard_id = self._number
        try:
            await socket.wait_for_hello(SILENCE_SECONDS)
            if session:
                await socket.resume_session(session.id, session.seq)
            else:
                await login.limiter.record_login()
                await socket.start_session(login.intents, login.shard_count)
            async with asyncio.timeout(None) as silence:
                await self._listen(socket, silence)
        except ReconnectWebSocket as request:
            if not request.resume or socket.socket.close_code in _SESSION_LOST:
                self._session = None
            raise
        finally:
            await socket.close(_CLOSE_AND_KEEP_SESSION)

    async def _listen(self, socket: GatewaySocket, silence: asyncio.Timeout) -> None:
        resumed_at = socket.sequence
        rescheduled_at = -math.inf
        while True:
            # The deadline moves at most once a second, since a timer for each event would be costly.
            if (now := socket.loop.time()) > rescheduled_at + 1:
                silence.reschedule(now + SILENCE_SECONDS)
                rescheduled_at = now
            previous_seq = socket.sequence
            name, data = await self._next_event(socket)
            seq = socket.sequence or 0
            if previous_seq is not None and previous_seq == resumed_at and seq > previous_seq + 1:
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

    async def _next_event(self, socket: GatewaySocket) -> tuple[str | None, Json]:
        """The next event's name and data. One that is of no use has no name."""
        previous_seq = socket.sequence
        try:
            event = await socket.read_event()
        except ValueError:
            return "UNREADABLE", {}
        if event is None:  # only events are numbered, so a message without a number is a sign of life
            return ("HEARTBEAT" if socket.sequence == previous_seq else None), {}
        author = event[1].get("author")
        if isinstance(author, dict) and author.get("id") == self._login.bot_id:  # the bot's own messages come back
            return None, {}
        return event

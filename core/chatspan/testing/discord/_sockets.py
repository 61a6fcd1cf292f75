"""The gateway: sessions, their replay and their close codes."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import WSMsgType, web

from .._server import Json

_GUILDS, _MESSAGE_CONTENT = 1 << 0, 1 << 15


@dataclass(slots=True)
class _Session:
    intents: int
    shard: int
    shards: int
    seq: int = 0
    replay: deque[tuple[int, bytes]] = field(default_factory=lambda: deque(maxlen=50_000))
    link: asyncio.Queue[bytes | int] | None = None  # frames for the socket, or its close code

    def holds(self, guild_id: str | None) -> bool:
        return (int(guild_id or 0) >> 22) % self.shards == self.shard

    def dispatch(self, event: str, data: Json) -> None:
        self.seq += 1
        frame = msgspec.json.encode({"op": 0, "t": event, "s": self.seq, "d": data})
        self.replay.append((self.seq, frame))
        if self.link:
            self.link.put_nowait(frame)


class Sockets:
    def __init__(self, token: str, bot: Json, guilds: Callable[[], list[Json]], changed: Callable[[], None]):
        self.token, self.bot, self.guilds, self.changed = token, bot, guilds, changed
        self.message_content = True  # the switch in the developer portal
        self.shards = 1  # the fewest that Discord accepts
        self.heartbeat_ms = 41_250
        self.refusal: int | None = None  # a close code for every login
        self.identifies: list[Json] = []
        self.resumes = 0
        self.sessions: dict[str, _Session] = {}

    @property
    def connected(self) -> bool:
        live = {(s.shard, s.shards) for s in self.sessions.values() if s.link}
        return any(shards == len(live) for _, shards in live)

    def dispatch(self, event: str, data: Json) -> None:
        guild_id = data.get("guild_id") or (data["id"] if event.startswith("GUILD") else None)
        needs = _intent_for(event, in_guild=bool(guild_id))
        for session in self.sessions.values():
            if session.holds(guild_id) and session.intents & needs == needs:
                hide = "content" in data and not session.intents & _MESSAGE_CONTENT
                session.dispatch(event, self.without_content(data) if hide else data)

    def without_content(self, message: Json) -> Json:
        """A message as a bot sees it that lacks the Message Content intent."""
        if "guild_id" not in message or self.bot == message["author"] or self.bot in message["mentions"]:
            return message
        return message | {"content": "", "attachments": [], "embeds": []}

    def drop(self, code: int, resume: bool) -> None:
        for session in self.sessions.values():
            if session.link:
                session.link.put_nowait(code)
                session.link = None
        if not resume:
            self.sessions.clear()

    async def serve(self, http: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(compress=False, timeout=1)
        await socket.prepare(http)
        link: asyncio.Queue[bytes | int] = asyncio.Queue()
        hello = _frame(10, {"heartbeat_interval": self.heartbeat_ms})
        link.put_nowait(hello if http.query.get("v") == "10" else 4012)
        writer = asyncio.create_task(_write(socket, link))
        try:
            async for frame in socket:
                if frame.type is WSMsgType.TEXT:
                    self._answer(msgspec.json.decode(frame.data), link, f"ws://{http.host}{http.path}")
                    self.changed()
        finally:
            writer.cancel()
            for session_id, session in list(self.sessions.items()):
                if session.link is link:
                    session.link = None
                    if socket.close_code in (1000, 1001):
                        del self.sessions[session_id]
            self.changed()
        return socket

    def _answer(self, frame: Json, link: asyncio.Queue[bytes | int], url: str) -> None:
        op, data = frame["op"], frame["d"]
        if op == 1:
            link.put_nowait(_frame(11, None))
        elif op in (2, 6):
            if op == 2:
                self.identifies.append(data)
            if self.refusal or data.get("token") != self.token:
                link.put_nowait(self.refusal or 4004)
            elif op == 2:
                self._identify(data, link, url)
            else:
                self._resume(data, link)
        elif op != 3:
            link.put_nowait(4001)

    def _identify(self, data: Json, link: asyncio.Queue[bytes | int], url: str) -> None:
        intents, (shard, shards) = data.get("intents"), data.get("shard", (0, 1))
        if not isinstance(intents, int):
            return link.put_nowait(4013)
        if intents & _MESSAGE_CONTENT and not self.message_content:
            return link.put_nowait(4014)
        if not 0 <= shard < shards or shards < self.shards:
            return link.put_nowait(4011 if shards < self.shards else 4010)
        # Discord forgets a dropped session after a few minutes; here the next login stands for them.
        self.sessions = {key: s for key, s in self.sessions.items() if s.link or s.shard != shard}
        session_id = secrets.token_hex(16)
        session = self.sessions[session_id] = _Session(intents, shard, shards, link=link)
        guilds = [guild for guild in self.guilds() if session.holds(guild["id"])]
        ready = {"v": 10, "user": self.bot, "session_id": session_id, "resume_gateway_url": url}
        ready |= {"application": {"id": self.bot["id"], "flags": 0}, "shard": [shard, shards]}
        session.dispatch("READY", ready | {"guilds": [{"id": g["id"], "unavailable": True} for g in guilds]})
        for guild in guilds if intents & _GUILDS else ():
            session.dispatch("GUILD_CREATE", guild)

    def _resume(self, data: Json, link: asyncio.Queue[bytes | int]) -> None:
        session, seq = self.sessions.get(data["session_id"]), data["seq"] or 0
        if session is None or seq + 1 < session.replay[0][0]:
            return link.put_nowait(_frame(9, False))
        if seq > session.seq:
            return link.put_nowait(4007)
        if session.link:
            session.link.put_nowait(4000)
        self.resumes += 1
        for number, frame in session.replay:
            if number > seq:
                link.put_nowait(frame)
        session.link = link
        session.dispatch("RESUMED", {})


def _intent_for(event: str, *, in_guild: bool) -> int:
    if event.startswith("MESSAGE_REACTION"):
        return 1 << 10 if in_guild else 1 << 13
    if event.startswith("MESSAGE"):
        return 1 << 9 if in_guild else 1 << 12
    return 0 if event.startswith("INTERACTION") else _GUILDS


def _frame(op: int, data: Any) -> bytes:
    return msgspec.json.encode({"op": op, "d": data, "s": None, "t": None})


async def _write(socket: web.WebSocketResponse, link: asyncio.Queue[bytes | int]) -> None:
    with suppress(ConnectionError):
        while isinstance(frame := await link.get(), bytes):
            await socket.send_frame(frame, WSMsgType.TEXT)
        await socket.send_frame(frame.to_bytes(2), WSMsgType.CLOSE)

"""One connection to Discord's gateway. Every private member of discord.py that the bridge uses is in this file.

The library's public way to connect is a `Client`. That builds and caches an object for every event, cannot resume a
session that was stored before a restart, and holds its addresses per process. So the bridge uses the client's socket
class alone, which speaks the protocol: heartbeats, compression, resuming, close codes and the limit on sends.
"""

import asyncio
import logging
import sys
from collections.abc import Collection
from functools import partial

import aiohttp
import discord
import yarl
from discord.gateway import DiscordWebSocket

from ._rest import Json

_API_VERSION = 10


class GatewaySocket(DiscordWebSocket):
    """Hands out raw events, one at a time."""

    def __init__(self, websocket: aiohttp.ClientWebSocketResponse, token: str, events: Collection[str]) -> None:
        super().__init__(websocket, loop=asyncio.get_running_loop())
        self.token = token
        self.shard_id = None
        self._latest_event: tuple[str, Json] | None = None
        # Private: the table in which the library looks up who takes an event. It fails without one.
        self._discord_parsers = {name: partial(self._keep_event, name) for name in events}

    @classmethod
    async def connect(
        cls, http: aiohttp.ClientSession, url: str, token: str, events: Collection[str]
    ) -> "GatewaySocket":
        library_log = logging.getLogger("discord.gateway")
        if not library_log.level:  # its debug lines hold whole messages and interaction tokens
            library_log.setLevel(max(logging.INFO, library_log.getEffectiveLevel()))
        # Private: the library unpacks zstd or zlib, depending on what is installed, and only this says which.
        compression = discord.utils._ActiveDecompressionContext.COMPRESSION_TYPE
        address = yarl.URL(url).with_query(v=_API_VERSION, encoding="json", compress=compression)
        timeout = aiohttp.ClientWSTimeout(ws_close=1)
        websocket = await http.ws_connect(address, max_msg_size=0, autoclose=False, timeout=timeout)
        return cls(websocket, token, events)

    async def wait_for_hello(self, silence_seconds: float) -> None:
        """Read Discord's greeting, which starts the heartbeat. Later reads have no deadline of their own."""
        # Private: the library reads it both as the deadline of each read and, at the greeting, as the silence after
        # which its heartbeat gives up. It has no default. Zero afterwards spares a timer for every event.
        self._max_heartbeat_timeout = silence_seconds
        await self.poll_event()
        self._max_heartbeat_timeout = 0

    async def start_session(self, intents: discord.Intents, shard_count: int) -> None:
        """Send IDENTIFY. The library's own `identify` would read it from a client's private state."""
        identity = {
            "token": self.token,
            "intents": intents.value,
            "shard": [self.shard_id, shard_count],
            "properties": {"os": sys.platform, "browser": "discord.py", "device": "discord.py"},
        }
        await self.send_as_json({"op": self.IDENTIFY, "d": identity})

    async def resume_session(self, session_id: str, sequence: int) -> None:
        """Ask Discord to replay the events after this one."""
        self.session_id = session_id
        self.sequence = sequence
        await self.resume()

    async def read_event(self) -> tuple[str, Json] | None:
        """Read one message, and return its name and data if it is one of the wanted events."""
        self._latest_event = None
        await self.poll_event()
        return self._latest_event

    def _keep_event(self, name: str, data: Json) -> None:
        self._latest_event = (name, data)

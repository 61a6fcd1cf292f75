"""The little that is kept about servers, channels and threads."""

import asyncio
from collections.abc import Collection

import msgspec
from cachetools import LRUCache
from discord import ChannelType

from ._rest import Json, Rest

DIRECTORY_EVENTS = (
    *("GUILD_CREATE", "GUILD_UPDATE", "GUILD_DELETE", "GUILD_MEMBER_UPDATE"),
    *("GUILD_ROLE_CREATE", "GUILD_ROLE_UPDATE", "GUILD_ROLE_DELETE"),
    *("CHANNEL_CREATE", "CHANNEL_UPDATE", "CHANNEL_DELETE"),
    *("THREAD_CREATE", "THREAD_UPDATE", "THREAD_DELETE", "THREAD_LIST_SYNC"),
)
HIDDEN = 1 << 17  # the flag of a channel that the bot may not view
PUBLIC_THREAD = ChannelType.public_thread.value
PRIVATE_THREAD = ChannelType.private_thread.value
THREAD_TYPES = (ChannelType.news_thread.value, PUBLIC_THREAD, PRIVATE_THREAD)
_TEXT_CHANNELS = (ChannelType.text.value, ChannelType.news.value)


class Place(msgspec.Struct, gc=False):
    """A channel or a thread, under Discord's own field names."""

    id: str
    type: int
    name: str | None = None
    parent_id: str | None = None
    owner_id: str | None = None
    topic: str | None = None
    nsfw: bool | None = None

    @property
    def is_thread(self) -> bool:
        return self.type in THREAD_TYPES

    @property
    def takes_threads(self) -> bool:
        return self.type in _TEXT_CHANNELS


class Guild(msgspec.Struct, gc=False):
    name: str | None
    own_role: str | None


class Directory:
    """Filled by gateway events. A resumed session repeats none of them, so what is missing is fetched."""

    def __init__(self, rest: Rest) -> None:
        self._rest = rest
        self.bot_id = ""
        self.guilds: LRUCache[str, Guild] = LRUCache(20_000)
        self.places: LRUCache[str, Place] = LRUCache(200_000)
        self.planned_threads: LRUCache[str, str] = LRUCache(2_000)
        """The threads that the first reply to them will create, each with its title, which is empty until set."""

    def apply(self, event: str, data: Json) -> None:
        """Apply one of the `DIRECTORY_EVENTS`. What is forgotten is fetched when a message needs it."""
        match event:
            case "GUILD_ROLE_CREATE" | "GUILD_ROLE_UPDATE":
                if (guild := self.guilds.get(data["guild_id"])) and self._is_own_role(data["role"]):
                    guild.own_role = data["role"]["id"]
            case "GUILD_ROLE_DELETE":
                if (guild := self.guilds.get(data["guild_id"])) and guild.own_role == data["role_id"]:
                    guild.own_role = None
            case "GUILD_MEMBER_UPDATE":
                if data["user"]["id"] == self.bot_id:  # its roles, and so the channels that it sees, may differ
                    self.guilds.pop(data["guild_id"], None)
            case "GUILD_DELETE":
                if not data.get("unavailable"):
                    self.guilds.pop(data["id"], None)
            case "CHANNEL_DELETE" | "THREAD_DELETE":
                self.places.pop(data["id"], None)
            case _:
                self._remember(data)

    def _is_own_role(self, role: Json) -> bool:
        """Only the role that Discord made for the bot stands for it. Others that it holds are shared."""
        return bool((role.get("tags") or {}).get("bot_id") == self.bot_id)

    def _remember(self, data: Json) -> None:
        """Take in a server, a channel, a thread or a list of threads."""
        if "roles" in data:
            own_roles = (role["id"] for role in data["roles"] if self._is_own_role(role))
            self.guilds[data["id"]] = Guild(data.get("name"), next(own_roles, None))
        places = [data] if "type" in data else [*data.get("channels", ()), *data.get("threads", ())]
        for place in places:
            if (place.get("flags") or 0) & HIDDEN:  # its name and its other fields are placeholders
                self.places.pop(place["id"], None)
            else:
                self.places[place["id"]] = msgspec.convert(place, Place)

    async def fetch_missing(self, places: Collection[tuple[str, str]]) -> None:
        """Fetch what is not yet known of these channels, each given after its server."""
        if guilds := {guild for guild, _ in places if guild not in self.guilds}:
            await asyncio.gather(*map(self._fetch_guild, guilds))
        await self._fetch_places({channel for _, channel in places})
        known = (self.places.get(channel) for _, channel in places)
        await self._fetch_places({place.parent_id for place in known if place and place.is_thread and place.parent_id})

    async def _fetch_guild(self, guild_id: str) -> None:
        path = f"/guilds/{guild_id}"
        guild, channels = await asyncio.gather(self._rest.read(path), self._rest.read(f"{path}/channels"))
        # A server that cannot be read is remembered as empty, so that it is not asked for with every message.
        self._remember((guild or {"id": guild_id, "roles": ()}) | {"channels": channels or ()})

    async def _fetch_places(self, ids: set[str]) -> None:
        if missing := [key for key in ids if key not in self.places]:
            for place in await asyncio.gather(*(self._rest.read(f"/channels/{key}") for key in missing)):
                self._remember(place or {})

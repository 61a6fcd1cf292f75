"""The little that is kept about servers, channels and threads."""

import asyncio
from collections.abc import Collection

import msgspec
from cachetools import LRUCache

from ._rest import Json, Rest

_GUILD_EVENTS = ("GUILD_CREATE", "GUILD_UPDATE", "CHANNEL_CREATE", "CHANNEL_UPDATE")
DIRECTORY_EVENTS = (*_GUILD_EVENTS, "THREAD_CREATE", "THREAD_UPDATE", "THREAD_LIST_SYNC")
PUBLIC_THREAD, PRIVATE_THREAD = 11, 12
THREAD_TYPES = (10, PUBLIC_THREAD, PRIVATE_THREAD)
_TEXT_CHANNELS = (0, 5)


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

    def note(self, data: Json) -> None:
        """Take in a server, a channel, a thread or a list of threads."""
        if "roles" in data:
            own = (role["id"] for role in data["roles"] if (role.get("tags") or {}).get("bot_id") == self.bot_id)
            self.guilds[data["id"]] = Guild(data.get("name"), next(own, None))
        places = [data] if "type" in data else [*data.get("channels", ()), *data.get("threads", ())]
        for place in places:
            self.places[place["id"]] = msgspec.convert(place, Place)

    async def learn(self, places: Collection[tuple[str, str]]) -> None:
        """Fetch what is not yet known of these channels, each given after its server."""
        if guilds := {guild for guild, _ in places if guild not in self.guilds}:
            await asyncio.gather(*map(self._fetch_guild, guilds))
        await self._fetch_places({channel for _, channel in places})
        known = (self.places.get(channel) for _, channel in places)
        await self._fetch_places({p.parent_id for p in known if p and p.is_thread and p.parent_id})

    async def _fetch_guild(self, guild_id: str) -> None:
        path = f"/guilds/{guild_id}"
        guild, channels = await asyncio.gather(self._rest.read(path), self._rest.read(f"{path}/channels"))
        self.note((guild or {"id": guild_id, "roles": ()}) | {"channels": channels or ()})

    async def _fetch_places(self, ids: set[str]) -> None:
        if missing := [key for key in ids if key not in self.places]:
            for place in await asyncio.gather(*(self._rest.read(f"/channels/{key}") for key in missing)):
                self.note(place or {})

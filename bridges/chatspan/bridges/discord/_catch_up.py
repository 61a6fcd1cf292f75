"""Finding and fetching the messages that came while the bot had no session."""

import asyncio
import logging
from collections.abc import Collection
from itertools import islice

from chatspan.sdk import Inbox

from ._directory import HIDDEN
from ._inbound import snowflake
from ._rest import Json, Rest
from ._settings import DiscordSettings

log = logging.getLogger("chatspan.discord")

_PAGE = 100
_CHANNELS_AT_ONCE = 10
_FORUMS = (15, 16)  # their `last_message_id` names a thread


def mark(message_id: str | int, guild_id: str | None) -> str:
    """What is stored for a channel that has an admitted message."""
    return f"{message_id} {guild_id or ''}"


class CatchUp:
    """A server says which of its channels have news. DMs and archived threads are known only by their marks."""

    def __init__(self, inbox: Inbox, rest: Rest, settings: DiscordSettings, bot_id: str) -> None:
        self._inbox, self._rest, self._settings, self._bot_id = inbox, rest, settings, bot_id
        self._marks: dict[str, dict[str, int]] = {}  # per server that has yet to arrive
        self.behind: dict[str, tuple[str | None, int]] = {}  # per channel: its server, and seen up to
        self.fetched: dict[str, int] = {}
        """The last message that was fetched from each channel, which the socket may yet repeat."""

    async def begin(self, guild_ids: Collection[str], with_dms: bool, seen: int) -> None:
        """Get ready for these servers to arrive. DMs have been seen up to the id `seen`."""
        if not self._settings.catch_up_hours:
            return
        self.fetched.clear()
        self._marks |= {guild_id: {} for guild_id in guild_ids}
        ours = {*guild_ids, ""} if with_dms else set(guild_ids)
        marks = []
        for key, value in (await self._inbox.recall()).items():
            last, _, guild_id = value.partition(" ")
            if key.startswith("mark:") and guild_id in ours:
                marks.append((int(last), guild_id, key.removeprefix("mark:")))
        if len(marks) > (most := self._settings.catch_up_chats):
            log.warning("Only the %d latest chats are searched for missed DMs (catch_up_chats)", most)
        for latest, guild_id, channel in sorted(marks, reverse=True)[:most]:
            if guild_id:
                self._marks[guild_id][channel] = latest
            else:
                self._add(channel, None, max(latest, seen))

    def guild_arrived(self, guild: Json, seen: int) -> None:
        if not self._settings.catch_up_hours:
            return
        marks = self._marks.pop(guild["id"], {})
        for channel in (*guild.get("channels", ()), *guild.get("threads", ())):
            after = max(marks.pop(channel["id"], 0), seen)
            readable = channel["type"] not in _FORUMS and not (channel.get("flags") or 0) & HIDDEN
            if readable and int(channel.get("last_message_id") or 0) > after:
                self._add(channel["id"], guild["id"], after)
        for thread, last in marks.items():
            self._add(thread, guild["id"], max(last, seen))

    async def fetch(self, urgent: set[str]) -> list[Json]:
        """What was missed in the `urgent` channels, or else in the next few; each channel's oldest first."""
        channels = urgent or list(islice(self.behind, _CHANNELS_AT_ONCE))
        return [message for page in await asyncio.gather(*map(self._fetch, channels)) for message in page]

    def _add(self, channel: str, guild_id: str | None, after: int) -> None:
        oldest = snowflake(self._rest.now() - self._settings.catch_up_hours * 3600)
        self.behind.setdefault(channel, (guild_id, max(after, oldest)))

    async def _fetch(self, channel: str) -> list[Json]:
        guild_id, after = self.behind[channel]
        messages = sorted(await self._history(channel, after), key=lambda message: int(message["id"]))
        messages = [message for message in messages if message["author"]["id"] != self._bot_id]
        if guild_id:  # history tells neither the server nor the roles that access rules go by
            users = list({message["author"]["id"] for message in messages})
            found = await asyncio.gather(*(self._rest.read(f"/guilds/{guild_id}/members/{u}") for u in users))
            members = dict(zip(users, found, strict=True))
            messages = [m | {"guild_id": guild_id, "member": members[m["author"]["id"]]} for m in messages]
        del self.behind[channel]
        if messages:
            self.fetched[channel] = int(messages[-1]["id"])
        return messages

    async def _history(self, channel: str, after: int) -> list[Json]:
        path = f"/channels/{channel}/messages?limit={_PAGE}"
        page: list[Json] = await self._rest.read(f"{path}&after={after}") or []
        if len(page) < _PAGE:
            return page
        # There may be more than the bound allows, so go back from the present: the newest matter most.
        found: list[Json] = []
        while len(found) < self._settings.catch_up_messages:
            page = await self._rest.read(f"{path}&before={found[-1]['id']}" if found else path) or []
            found += (message for message in page if int(message["id"]) > after)
            if len(page) < _PAGE or int(page[-1]["id"]) <= after:
                return found
        self._inbox.set_aside("earlier missed messages are past catch_up_messages", chat_id=channel)
        return found

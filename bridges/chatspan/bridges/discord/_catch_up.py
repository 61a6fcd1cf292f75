"""Finding and fetching the messages that came while the bot had no session."""

import asyncio
import logging
from collections.abc import Collection
from itertools import islice

from discord import ChannelType

from chatspan.sdk import Inbox

from ._directory import HIDDEN
from ._inbound import snowflake
from ._rest import Json, Rest
from ._settings import DiscordSettings

log = logging.getLogger("chatspan.discord")

_PAGE_SIZE = 100
_CHANNELS_AT_ONCE = 10
_FORUMS = (ChannelType.forum.value, ChannelType.media.value)  # their `last_message_id` names a thread


def mark(message_id: str | int, guild_id: str | None) -> str:
    """What the inbox stores for a channel that has an admitted message: the id of its latest one, and its server."""
    return f"{message_id} {guild_id or ''}"


class CatchUp:
    """Works out which channels are behind, and fetches their history.

    After a login each server arrives with the last message id of its channels, which shows those that have new
    messages. Discord lists neither DMs nor archived threads, so those are known only by their stored marks.
    """

    def __init__(self, inbox: Inbox, rest: Rest, settings: DiscordSettings, bot_id: str) -> None:
        self._inbox = inbox
        self._rest = rest
        self._settings = settings
        self._bot_id = bot_id
        self._marks: dict[str, dict[str, int]] = {}
        """For each server that has yet to arrive: its marked channels, with their latest message."""
        self.behind: dict[str, tuple[str | None, int]] = {}
        """For each channel still to be fetched: its server, and the id after which messages are wanted."""
        self.fetched: dict[str, int] = {}
        """The last message that was fetched from each channel, which the socket may yet repeat."""

    async def begin(self, guild_ids: Collection[str], with_dms: bool, seen: int) -> None:
        """Get ready for these servers to arrive. DMs have been seen up to the id `seen`."""
        if not self._settings.catch_up_hours:
            return
        self.fetched.clear()
        self._marks |= {guild_id: {} for guild_id in guild_ids}
        wanted_guilds = set(guild_ids)
        if with_dms:
            wanted_guilds.add("")  # the mark of a DM names no server
        marks = []
        for key, value in (await self._inbox.recall()).items():
            latest, _, guild_id = value.partition(" ")
            if key.startswith("mark:") and guild_id in wanted_guilds:
                marks.append((int(latest), guild_id, key.removeprefix("mark:")))
        max_chats = self._settings.catch_up_chats
        if len(marks) > max_chats:
            log.warning("Only the %d latest chats are searched for missed DMs (catch_up_chats)", max_chats)
        for latest_id, guild_id, channel in sorted(marks, reverse=True)[:max_chats]:
            if guild_id:
                self._marks[guild_id][channel] = latest_id
            else:
                self._add(channel, None, max(latest_id, seen))

    def guild_arrived(self, guild: Json, seen: int) -> None:
        """Note the server's channels that have a message after the id `seen`."""
        if not self._settings.catch_up_hours:
            return
        marks = self._marks.pop(guild["id"], {})
        for channel in (*guild.get("channels", ()), *guild.get("threads", ())):
            after = max(marks.pop(channel["id"], 0), seen)
            readable = channel["type"] not in _FORUMS and not (channel.get("flags") or 0) & HIDDEN
            if readable and int(channel.get("last_message_id") or 0) > after:
                self._add(channel["id"], guild["id"], after)
        for thread, latest_id in marks.items():  # what the server did not list may be an archived thread
            self._add(thread, guild["id"], max(latest_id, seen))

    async def fetch(self, urgent: set[str]) -> list[Json]:
        """What was missed in the `urgent` channels, or else in the next few; each channel's oldest first."""
        channels = urgent or list(islice(self.behind, _CHANNELS_AT_ONCE))
        histories = await asyncio.gather(*map(self._fetch, channels))
        return [message for history in histories for message in history]

    def _add(self, channel: str, guild_id: str | None, after: int) -> None:
        oldest = snowflake(self._rest.now() - self._settings.catch_up_hours * 3600)
        self.behind.setdefault(channel, (guild_id, max(after, oldest)))

    async def _fetch(self, channel: str) -> list[Json]:
        guild_id, after = self.behind[channel]
        messages = sorted(await self._history(channel, after), key=lambda message: int(message["id"]))
        messages = [message for message in messages if message["author"]["id"] != self._bot_id]
        if guild_id:
            messages = await self._with_members(messages, guild_id)
        del self.behind[channel]
        if messages:
            self.fetched[channel] = int(messages[-1]["id"])
        return messages

    async def _with_members(self, messages: list[Json], guild_id: str) -> list[Json]:
        """History tells neither the server nor the roles that access rules go by. Add them, as a live event has."""
        user_ids = list({message["author"]["id"] for message in messages})
        lookups = (self._rest.read(f"/guilds/{guild_id}/members/{user_id}") for user_id in user_ids)
        members = dict(zip(user_ids, await asyncio.gather(*lookups), strict=True))
        return [message | {"guild_id": guild_id, "member": members[message["author"]["id"]]} for message in messages]

    async def _history(self, channel: str, after: int) -> list[Json]:
        path = f"/channels/{channel}/messages?limit={_PAGE_SIZE}"
        page: list[Json] = await self._rest.read(f"{path}&after={after}") or []
        if len(page) < _PAGE_SIZE:
            return page
        # There may be more than the bound allows, so go back from the present: the newest matter most.
        found: list[Json] = []
        while len(found) < self._settings.catch_up_messages:
            page = await self._rest.read(f"{path}&before={found[-1]['id']}" if found else path) or []
            found += (message for message in page if int(message["id"]) > after)
            if len(page) < _PAGE_SIZE or int(page[-1]["id"]) <= after:
                return found
        self._inbox.set_aside("earlier missed messages are past catch_up_messages", chat_id=channel)
        return found

"""The one way from the sockets to the inbox. A single task handles every frame, which keeps them in order."""

import asyncio
from contextlib import suppress

import msgspec
from discord import InteractionResponseType, MessageFlags

from chatspan.sdk import InboundEvent, Inbox

from ._catch_up import CatchUp, mark
from ._directory import DIRECTORY_EVENTS, Directory
from ._inbound import COMMAND, Reader, Unusable
from ._rest import NETWORK_ERRORS, Json, Rest
from ._shard import SILENCE_SECONDS, USER_EVENTS, Frame, Session

_BATCH_SIZE = 50  # in larger steps, a burst opens a connection for each turn instead of reusing a few
_QUEUE_SIZE = 1000
# Events of different channels can overtake each other by a few seconds. This is five seconds, as a difference of ids.
_DISORDER = 5_000 << 22
_RESPOND_WITH_MESSAGE = InteractionResponseType.channel_message.value
_RESPOND_SILENTLY = InteractionResponseType.deferred_message_update.value
_EPHEMERAL = MessageFlags.ephemeral.flag


class Position(msgspec.Struct, array_like=True):
    """How far a shard has come: its session, and an id up to which every message has been put."""

    seen: int
    session: Session | None = None
    away: dict[str, int] = {}
    """The unavailable servers, each with a `seen` of its own, so that it holds up no other."""


class Cursor(msgspec.Struct):
    """Its size does not depend on the chats. `login` is what the sessions were opened with."""

    bot_id: str
    login: str
    shards: list[Position]


class Intake:
    """Turns frames into events, and stores each batch in one transaction with the cursor that follows it.

    So after a crash a session resumes just behind the last stored event. The cursor stands still while catching up,
    so that after a crash the same gap is fetched again. The inbox drops what then comes twice.
    """

    def __init__(
        self, inbox: Inbox, rest: Rest, directory: Directory, reader: Reader, catch_up: CatchUp, cursor: Cursor
    ) -> None:
        self._inbox = inbox
        self._rest = rest
        self._directory = directory
        self._reader = reader
        self._catch_up = catch_up
        self._cursor = cursor
        self._newest_ids = [0] * len(cursor.shards)
        self._connected: set[int] = set()
        self._stored_cursor = ""
        self.frames: asyncio.Queue[Frame] = asyncio.Queue(_QUEUE_SIZE)

    async def run(self, tasks: asyncio.TaskGroup) -> None:
        away = [guild_id for position in self._cursor.shards for guild_id in position.away]
        if away:
            await self._catch_up.begin(away, with_dms=False, seen=0)  # a resumed session has no READY
        while True:
            # While channels are behind, do not wait for a frame: each round fetches a few of them.
            frames = [] if self._catch_up.behind else [await self.frames.get()]
            frames += (self.frames.get_nowait() for _ in range(min(_BATCH_SIZE, self.frames.qsize())))
            user_frames: list[Frame] = []
            for frame in frames:
                if frame.name in ("READY", "GUILD_DELETE"):
                    await self._put_live(user_frames, advance=False)  # they came before the gap that begins here
                    user_frames = []
                if frame.seq and (session := self._cursor.shards[frame.shard].session):
                    session.seq = frame.seq
                if frame.name in USER_EVENTS:
                    user_frames.append(frame)
                else:
                    await self._track_state(frame)
            await self._put_live(user_frames, advance=True)
            # An interaction is acknowledged only now that it is stored.
            for frame in frames:
                if frame.name == "INTERACTION_CREATE":
                    tasks.create_task(self._acknowledge(frame.data))
                elif frame.name == "HEARTBEAT" and self._rest.outage:
                    tasks.create_task(self._rest.probe())

    async def _track_state(self, frame: Frame) -> None:
        """Keep up with the state of the session and of its servers."""
        shard, name, data, seq = frame
        position = self._cursor.shards[shard]
        if name in DIRECTORY_EVENTS:
            with suppress(KeyError, msgspec.ValidationError):  # it is fetched if a message needs it
                self._directory.apply(name, data)
        match name:
            case "READY":
                position.session = Session(data["session_id"], data["resume_gateway_url"], seq)
                # Every server is unavailable until its GUILD_CREATE. Discord sends DMs to the first shard only.
                guild_ids = [guild["id"] for guild in data["guilds"]]
                position.away = {guild_id: position.away.get(guild_id, position.seen) for guild_id in guild_ids}
                await self._catch_up.begin(position.away, with_dms=shard == 0, seen=position.seen)
                self._connected.add(shard)
            case "RESUMED":
                self._connected.add(shard)
            case "GUILD_CREATE" | "GUILD_DELETE" if data.get("unavailable"):
                position.away.setdefault(data["id"], position.seen)
            case "GUILD_CREATE" if data["id"] in position.away:
                self._catch_up.guild_arrived(data, position.away.pop(data["id"]))
            case "GUILD_DELETE":
                position.away.pop(data["id"], None)
            case "UNREADABLE":
                self._inbox.set_aside("Discord sent an event that is not valid JSON")
            case "DISCONNECTED":
                self._connected.discard(shard)
                if "reason" in data:
                    self._inbox.trouble(f"the connection to Discord is down: {data['reason']}")
        if name in ("READY", "RESUMED", "HEARTBEAT"):
            self.report_health()

    def report_health(self) -> None:
        """The account is well when every shard is connected and the REST API answers."""
        if self._rest.outage:
            self._inbox.trouble(self._rest.outage)
        elif len(self._connected) == len(self._cursor.shards):
            bot_id = self._directory.bot_id
            self._inbox.alive(bot_id=bot_id, link=f"https://discord.com/users/{bot_id}", within=SILENCE_SECONDS)

    async def _put_live(self, frames: list[Frame], advance: bool) -> None:
        """A channel with a live event is fetched first, so that what it missed is put ahead of that event."""
        if behind := self._catch_up.behind:
            live_channels = {frame.data.get("channel_id", "") for frame in frames}
            missed = await self._catch_up.fetch(live_channels & behind.keys())
            await self._put([Frame(0, "MISSED", message, 0) for message in missed], advance=False)
        await self._put(frames, advance)

    async def _put(self, frames: list[Frame], advance: bool) -> None:
        in_guilds = (frame.data for frame in frames if frame.data.get("guild_id") and "channel_id" in frame.data)
        if places := {(data["guild_id"], data["channel_id"]) for data in in_guilds}:
            await self._directory.fetch_missing(places)
        events = [(frame, event) for frame in frames if (event := self._read(frame))]
        cursor = self._advance_cursor() if advance and not self._catch_up.behind else None
        await self._commit(events, cursor)

    async def _commit(self, events: list[tuple[Frame, InboundEvent]], cursor: str | None) -> None:
        """Store the events. The inbox keeps a channel's mark only if one of its events is admitted."""
        marks = {}
        for frame, event in events:
            channel = frame.data["channel_id"]
            guild_id = frame.data.get("guild_id")
            if frame.name in ("MESSAGE_CREATE", "MISSED"):
                marks[channel] = mark(event.message_id, guild_id)
            elif frame.name == "INTERACTION_CREATE":  # it makes a DM known, but is not in its history
                marks.setdefault(channel, mark(self._cursor.shards[frame.shard].seen, guild_id))
        if events or cursor:
            await self._inbox.put(*(event for _, event in events), cursor=cursor, marks=marks)

    def _read(self, frame: Frame) -> InboundEvent | None:
        data = frame.data
        reader = self._reader
        try:
            if frame.name == "MESSAGE_CREATE":
                message_id = int(data["id"])
                self._newest_ids[frame.shard] = max(self._newest_ids[frame.shard], message_id)
                if message_id <= self._catch_up.fetched.get(data["channel_id"], 0):
                    return None  # catching up has fetched it already
                return reader.message(data)
            if frame.name == "MISSED":
                return reader.message(data)
            if frame.name == "MESSAGE_REACTION_ADD":
                return reader.reaction(data, frame.seq)
            if frame.name == "MESSAGE_UPDATE":
                return reader.edit(data)
            return reader.interaction(data)
        except (Unusable, LookupError, TypeError, ValueError, AttributeError) as error:
            reason = str(error) if isinstance(error, Unusable) else f"it could not be read ({type(error).__name__})"
            self._inbox.set_aside(reason, chat_id=data.get("channel_id"), message_id=data.get("id"))
            return None

    def _advance_cursor(self) -> str | None:
        """Move each shard's `seen` to just behind its newest message. Returns the cursor, if it has changed."""
        for position, newest in zip(self._cursor.shards, self._newest_ids, strict=True):
            if newest:  # `seen` starts from this machine's clock, which may be ahead of Discord's
                position.seen = min(newest, max(position.seen, newest - _DISORDER))
        cursor = msgspec.json.encode(self._cursor).decode()
        if cursor == self._stored_cursor:
            return None
        self._stored_cursor = cursor
        return cursor

    async def _acknowledge(self, interaction: Json) -> None:
        """The real answer is an ordinary message: unlike a follow-up it has a nonce, and no deadline."""
        with suppress(KeyError, *NETWORK_ERRORS):
            answer: Json = {"type": _RESPOND_SILENTLY}
            if interaction["type"] == COMMAND:
                note = {"content": f"/{interaction['data']['name']}", "flags": _EPHEMERAL}
                answer = {"type": _RESPOND_WITH_MESSAGE, "data": note}
            await self._rest.acknowledge(interaction, answer)

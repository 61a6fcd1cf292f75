"""The fake's two sides: HTTP for the bot, and what a test does in the users' place."""

import mimetypes
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import msgspec
from aiohttp import web

from .._server import FakePlatform, Fault, Id, Injected, Json, Refusal
from ._api import ROUTES, Api, user_wire
from ._state import (
    CATEGORY,
    MANAGE_MESSAGES,
    PRIVATE_THREAD,
    PUBLIC_THREAD,
    TIMESTAMP,
    VIEW_CHANNEL,
    ApiError,
    ChannelState,
    Message,
    Request,
    Window,
    bucket_headers,
    invalid,
    rate_limited,
)

Permission = Literal["view", "send", "history", "threads", "files", "react", "pin"]


class FakeDiscord(FakePlatform):
    """Discord for one bot, which is in one server at first.

    Wherever a chat is asked for, a user's id stands for the DM with that user, once they have written.
    `say` turns any other unknown id into a text channel of the first server.
    """

    def __init__(self, *, flood_control: bool = False, bot_id: Id = 900000000000000001):
        super().__init__()
        self.bot_id = str(bot_id)
        self.token = f"Fake{bot_id}.ForTests.Only_0123456789abcdefghijklmnopq"
        self.requests: list[Request] = []
        self.api = Api(self.token, self.bot_id, self.changed)
        self.sockets = self.api.sockets
        self.guild_id = self.add_guild("Test server")
        self.cdn: dict[str, bytes] = {}  # by attachment id, or a sticker's file name
        self.signature = "1"  # change it, and the links given out so far have expired
        self._overall = Window(50, 1) if flood_control else None
        self._buckets: dict[tuple[str, str], Window] = defaultdict(lambda: Window(5, 5))
        self._unlimited = bucket_headers(10_000, 9_999, 1)

    def channel_settings(self) -> dict[str, Any]:
        """The keys that point an adapter at this server."""
        gateway_url = self.url.replace("http", "ws", 1) + "/gateway"
        urls = {"api_url": f"{self.url}/api/v10", "gateway_url": gateway_url, "cdn_url": self.url}
        return {"token": self.token, **urls}

    def add_guild(self, name: str, id: Id | None = None) -> str:
        """Add a server. The bot's own role in it has the server's id plus one."""
        key = str(id or self.api.new_id())
        role = {"id": str(int(key) + 1), "name": "chatspan", "permissions": "0", "tags": {"bot_id": self.bot_id}}
        everyone = {"id": key, "name": "@everyone", "permissions": str(VIEW_CHANNEL)}
        guild = self.api.guilds[key] = {"id": key, "name": name, "owner_id": "1", "roles": [everyone, role]}
        self.sockets.dispatch("GUILD_CREATE", guild | {"channels": [], "threads": []})
        return key

    def add_channel(self, name: str = "general", *, guild: Id | None = None, **fields: Any) -> str:
        """Add a text channel. `fields` are those of a channel, such as `parent_id` for its category."""
        fields = {"id": self.api.new_id(), "type": 0, "parent_id": None} | fields
        return str(self.api.add_channel(name=name, guild_id=str(guild or self.guild_id), **fields).wire["id"])

    def add_category(self, name: str = "Category") -> str:
        return self.add_channel(name, type=CATEGORY)

    def add_thread(self, chat: Id, name: str = "A thread", *, private: bool = False) -> str:
        key, kind = self.api.new_id(), PRIVATE_THREAD if private else PUBLIC_THREAD
        self.api.add_thread(self.chat(chat), id=key, type=kind, name=name, owner_id="1")
        return key

    def dm(self, user: Id | Json = 42) -> str:
        """The id of the DM channel with a user, made if it is new."""
        return str(self.api.dm(user_wire(user)).wire["id"])

    def chat(self, chat: Id) -> ChannelState:
        """A channel, with its `pinned` messages and the bot's `reactions`."""
        return self.api.dms.get(str(chat)) or self.api.channels[str(chat)]

    async def say(
        self,
        text: str,
        *,
        user: Id | Json = 42,
        chat: Id | None = None,
        mention: bool = False,
        reply_to: Id | None = None,
        ping: bool = True,
        files: dict[str, bytes] | None = None,
        roles: Sequence[str] | None = None,
        nick: str | None = None,
        **fields: Any,
    ) -> str:
        """Write as a user, by default in a DM, and return the message's id.

        `user` is an id or the fields of a user, and `fields` are those of a message. `mention` puts a
        mention of the bot in front, and `ping` has a reply mention the author that it answers. As on Discord,
        a bot that is not connected gets no event.
        """
        author = user_wire(user)
        channel = self._enter(author, chat, roles, nick)
        fields = self._text(f"<@{self.bot_id}> {text}" if mention else text) | fields
        if reply_to:
            quoted = channel.history.get(str(reply_to))
            reference = {"message_id": str(reply_to), "channel_id": channel.wire["id"]}
            fields |= {"type": 19, "message_reference": reference, "referenced_message": quoted}
            fields["mentions"] += [quoted["author"]] if quoted and ping else []
        if files:
            fields["attachments"] = [self._store(name, data) for name, data in files.items()]
        return str(self.api.post(channel, author, fields)["id"])

    async def edit(self, chat: Id, message_id: Id, text: str) -> None:
        wire = self.chat(chat).history[str(message_id)]
        wire |= self._text(text) | {"edited_timestamp": datetime.now(UTC).isoformat()}
        self.api.announce("MESSAGE_UPDATE", self.chat(chat), wire)

    async def delete(self, chat: Id, message_id: Id) -> None:
        self.api.remove(self.chat(chat), str(message_id))

    async def react(self, chat: Id, message_id: Id, emoji: str, *, user: Id | Json = 42) -> None:
        who = user_wire(user)
        channel = self._enter(who, chat)
        data: Json = {"user_id": who["id"], "channel_id": channel.wire["id"], "message_id": str(message_id)}
        if guild_id := channel.wire.get("guild_id"):
            data["member"] = self.api.members[guild_id, who["id"]]
        self.api.announce("MESSAGE_REACTION_ADD", channel, data | {"emoji": {"id": None, "name": emoji}})

    async def press(self, chat: Id, message_id: Id, label: str, *, user: Id | Json = 42) -> str:
        """Press a button of one of the bot's messages, and return the interaction's id."""
        channel, key = self.chat(chat), str(message_id)
        custom_id = {b["label"]: b.get("custom_id") for row in channel.shown[key].buttons for b in row}[label]
        data = {"custom_id": custom_id, "component_type": 2}
        return self._interact(user, chat, {"type": 3, "data": data, "message": channel.history[key]})

    async def slash(self, name: str, text: str = "", *, user: Id | Json = 42, chat: Id | None = None) -> str:
        """Use a slash command that the bot has registered, and return the interaction's id."""
        command = {command["name"]: command for command in self.api.slash_commands}[name]
        options = [{"name": command["options"][0]["name"], "type": 3, "value": text}] if text else []
        data = {"id": command["id"], "name": name, "type": 1, "options": options}
        return self._interact(user, chat, {"type": 2, "data": data})

    def deny(self, chat: Id, *permissions: Permission) -> None:
        """Take permissions from the bot. Without "send" in a DM, the user has blocked it."""
        self.chat(chat).denied.update(permissions)

    def join(self, chat: Id, user: Id) -> None:
        """Make a user a member of the chat's server. Whoever writes there has joined it."""
        self._enter(user_wire(user), chat)

    def set_roles(self, chat: Id, user: Id, roles: Sequence[Id]) -> None:
        """Give a member of the chat's server these roles, and take all others."""
        self._enter(user_wire(user), chat, [str(role) for role in roles])

    def make_admin(self, chat: Id, user: Id) -> None:
        """Let a member manage the messages of this one channel."""
        overwrite = {"id": str(user), "type": 1, "allow": str(MANAGE_MESSAGES), "deny": "0"}
        wire = self._enter(user_wire(user), chat).wire
        wire["permission_overwrites"].append(overwrite)
        self.sockets.dispatch("CHANNEL_UPDATE", wire)

    def leave(self, chat: Id, user: Id) -> None:
        """Take a user out of the chat's server."""
        self.api.members.pop((self.chat(chat).wire["guild_id"], str(user)), None)

    def disconnect(self, *, resume: bool = True, code: int = 4000) -> None:
        """Close the bot's sockets. Unless `resume`, its sessions end too, even those without a socket."""
        self.sockets.drop(code, resume)

    def fail(
        self,
        name: str,
        fault: Fault,
        *,
        times: int = 1,
        retry_after: float = 1,
        everywhere: bool = False,
        code: int = 0,
        when: Callable[[Request], bool] | None = None,
    ) -> None:
        """Spoil the next calls of a route ("send", "edit", "history", ...), or those that `when` accepts.

        A status refuses the call; a 429 is global if `everywhere`. "drop" carries the call out and cuts
        the connection, "hang" carries it out and never answers, and "stall" does neither.
        """
        status = fault if isinstance(fault, int) else 500
        error = rate_limited(retry_after, everywhere) if fault == 429 else ApiError(status, code, "Injected")
        self._inject(Injected(name, fault, times, error, when), {route[0] for route in ROUTES})

    def messages(self, chat: Id) -> list[Message]:
        known = str(chat) in self.api.dms or str(chat) in self.api.channels
        return list(self.chat(chat).shown.values()) if known else []

    def texts(self, chat: Id) -> list[str]:
        """What the bot's messages in a chat show now."""
        return [message.text for message in self.messages(chat)]

    async def replies(self, chat: Id, count: int = 1) -> list[str]:
        """Wait until a chat shows this many messages of the bot, and return their texts."""
        key, dms, channels = str(chat), self.api.dms, self.api.channels
        await self.until(lambda: (key in dms or key in channels) and len(self.chat(key).shown) >= count)
        return self.texts(chat)

    async def connected(self) -> None:
        """Wait until every shard of the bot has a session."""
        await self.until(lambda: self.sockets.connected)

    def calls(self, name: str) -> list[Request]:
        return [request for request in self.requests if request.name == name]

    def add_routes(self, router: web.UrlDispatcher) -> None:
        for name, method, path in ROUTES:
            router.add_route(method, f"/api/v10{path}", partial(self._serve, name))
        router.add_get("/gateway", self.sockets.serve)
        router.add_get("/{folder:cdn|stickers}/{id}", self._download)

    def _enter(
        self, user: Json, chat: Id | None, roles: Sequence[str] | None = None, nick: str | None = None
    ) -> ChannelState:
        if chat is None or str(chat) == user["id"]:
            return self.api.dm(user)
        if str(chat) not in self.api.channels:
            self.add_channel(f"channel-{chat}", id=str(chat))
        channel = self.api.channels[str(chat)]
        if guild_id := channel.wire.get("guild_id"):
            joined: Json = {"user": user, "roles": [], "nick": None, "joined_at": TIMESTAMP, "flags": 0}
            member = self.api.members.setdefault((guild_id, user["id"]), joined)
            member |= ({} if roles is None else {"roles": list(roles)}) | ({"nick": nick} if nick else {})
        return channel

    def _text(self, text: str) -> Json:
        users = re.findall(r"<@!?(\d+)>", text)
        mentions = [self.api.bot if user == self.bot_id else user_wire(user) for user in users]
        roles, everyone = re.findall(r"<@&(\d+)>", text), "@everyone" in text
        return {"content": text, "mentions": mentions, "mention_roles": roles, "mention_everyone": everyone}

    def _store(self, name: str, data: bytes) -> Json:
        key = self.api.new_id()
        self.cdn[key] = data
        url = f"{self.url}/cdn/{key}?hm={self.signature}"
        about = {"id": key, "filename": name, "size": len(data), "url": url, "proxy_url": url}
        return about | ({"content_type": kind} if (kind := mimetypes.guess_type(name)[0]) else {})

    def _interact(self, user: Id | Json, chat: Id | None, fields: Json) -> str:
        who, key = user_wire(user), self.api.new_id()
        channel = self._enter(who, chat)
        self.api.interactions[key] = f"interaction-token-{key}", time.monotonic() + 3, None
        data = {"id": key, "application_id": self.bot_id, "token": f"interaction-token-{key}", "version": 1}
        where = {"channel_id": channel.wire["id"], "channel": channel.wire, "locale": "en-GB"}
        if guild_id := channel.wire.get("guild_id"):
            where |= {"guild_id": guild_id, "member": self.api.members[guild_id, who["id"]]}
        self.sockets.dispatch("INTERACTION_CREATE", data | where | fields | ({} if guild_id else {"user": who}))
        return key

    async def _download(self, http: web.Request) -> web.Response:
        expired = http.match_info["folder"] == "cdn" and http.query.get("hm") != self.signature
        if expired or http.match_info["id"] not in self.cdn:
            raise web.HTTPNotFound
        return web.Response(body=self.cdn[http.match_info["id"]])

    async def _serve(self, name: str, http: web.Request) -> web.Response:
        body, files = await _read(http)
        request = Request(name, http.method, http.path, http.match_info, body, files, time.monotonic())
        self.requests.append(request)
        fault, headers = self._take_fault(name, request), self._unlimited
        try:
            if name != "acknowledge":  # which is exempt from both
                if http.headers.get("Authorization") != f"Bot {self.token}":
                    raise ApiError(401, 0, "401: Unauthorized")
                headers = self._count(request)
            if isinstance(fault, Refusal):
                raise fault
            result = None if fault == "stall" else self._call(request)
            status = 204 if result is None else 200
        except Refusal as error:
            status, result, headers = error.status, error.body, {"Via": "1.1 google"}
        if isinstance(fault, str):
            await self._withhold(http, fault)
        else:
            request.status = status
            self.changed()
        if result is None:
            return web.Response(status=status, headers=headers)
        data = msgspec.json.encode(result)
        return web.Response(body=data, status=status, headers=headers, content_type="application/json")

    def _call(self, request: Request) -> object:
        self.api.url = self.url
        try:
            result = getattr(self.api, request.name)(request)
        except (KeyError, ValueError, TypeError) as error:
            raise invalid(f"A field is missing or malformed: {error}") from error
        for file in result["attachments"] if request.name == "message" else ():
            file["url"] = f"{self.url}/cdn/{file['id']}?hm={self.signature}"
        return result

    def _count(self, request: Request) -> dict[str, str]:
        if self._overall:
            self._overall.take(everywhere=True)
            if request.name in ("send", "edit", "typing"):
                return self._buckets[request.ids["channel"], request.name.replace("edit", "send")].take()
        return self._unlimited


async def _read(http: web.Request) -> tuple[Any, dict[str, bytes]]:
    if http.content_type != "multipart/form-data":
        return msgspec.json.decode(await http.read()) if http.body_exists else dict(http.query), {}
    form = await http.post()
    files = {}
    for upload in form.values():
        if isinstance(upload, web.FileField):
            with upload.file:
                files[upload.filename] = upload.file.read()
    text = form["payload_json"]
    return msgspec.json.decode(text if isinstance(text, str | bytes | bytearray) else b"{}"), files

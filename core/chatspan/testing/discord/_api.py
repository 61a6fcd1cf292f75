"""The REST routes, with the rules that Discord holds a bot to."""

import re
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from urllib.parse import urlsplit

from .._server import Json
from ._sockets import Sockets
from ._state import DM, PUBLIC_THREAD, TIMESTAMP, ApiError, ChannelState, Message, Request, Snowflakes, invalid

_MESSAGE = "/channels/{channel}/messages/{message}"
ROUTES = (
    ("send", "POST", "/channels/{channel}/messages"),
    ("history", "GET", "/channels/{channel}/messages"),
    ("pin", "PUT", "/channels/{channel}/messages/pins/{message}"),
    ("message", "GET", _MESSAGE),
    ("edit", "PATCH", _MESSAGE),
    ("delete", "DELETE", _MESSAGE),
    ("thread", "POST", _MESSAGE + "/threads"),
    ("react", "PUT", _MESSAGE + "/reactions/{emoji}/@me"),
    ("thread", "POST", "/channels/{channel}/threads"),
    ("typing", "POST", "/channels/{channel}/typing"),
    ("channel", "GET", "/channels/{channel}"),
    ("rename", "PATCH", "/channels/{channel}"),
    ("guild", "GET", "/guilds/{guild}"),
    ("guild_channels", "GET", "/guilds/{guild}/channels"),
    ("member", "GET", "/guilds/{guild}/members/{user}"),
    ("me", "GET", "/users/@me"),
    ("open_dm", "POST", "/users/@me/channels"),
    ("application", "GET", "/oauth2/applications/@me"),
    ("gateway", "GET", "/gateway/bot"),
    ("commands", "GET", "/applications/{application}/commands"),
    ("set_commands", "PUT", "/applications/{application}/commands"),
    ("acknowledge", "POST", "/interactions/{interaction}/{token}/callback"),
)


class Api:
    def __init__(self, token: str, bot_id: str, changed: Callable[[], None]):
        self.new_id = Snowflakes()
        self.bot: Json = {"id": bot_id, "username": "chatspan", "discriminator": "0", "avatar": None, "bot": True}
        self.sockets = Sockets(token, self.bot, self._full_guilds, changed)
        self.url = ""
        self.guilds: dict[str, Json] = {}
        self.members: dict[tuple[str, str], Json] = {}
        self.channels: dict[str, ChannelState] = {}
        self.dms: dict[str, ChannelState] = {}  # by user
        self.slash_commands: list[Json] = []
        self.interactions: dict[str, tuple[str, float, Json | None]] = {}  # token, deadline, answer
        self.nonces: dict[str, tuple[ChannelState, str, float]] = {}
        self.nonce_seconds = 180.0
        self.max_file_bytes = 10 << 20

    def add_channel(self, **wire: object) -> ChannelState:
        state = ChannelState({"position": 0, "permission_overwrites": [], "last_message_id": None} | wire)
        self.channels[state.wire["id"]] = state
        if "guild_id" in wire:
            self.sockets.dispatch("THREAD_CREATE" if "owner_id" in wire else "CHANNEL_CREATE", state.wire)
        return state

    def add_thread(self, parent: ChannelState, **wire: object) -> ChannelState:
        metadata = {"archived": False, "locked": False, "auto_archive_duration": 1440}
        return self.add_channel(
            guild_id=parent.wire["guild_id"],
            parent_id=parent.wire["id"],
            thread_metadata=metadata | {"archive_timestamp": TIMESTAMP},
            **{"message_count": 0, "member_count": 1, **wire},
        )

    def dm(self, user: Json) -> ChannelState:
        if user["id"] not in self.dms:
            self.dms[user["id"]] = self.add_channel(id=self.new_id(), type=DM, recipients=[user])
        return self.dms[user["id"]]

    def post(self, channel: ChannelState, author: Json, fields: Json) -> Json:
        wire: Json = {"id": self.new_id(), "channel_id": channel.wire["id"], "author": author, "type": 0}
        wire |= {"content": "", "timestamp": TIMESTAMP, "edited_timestamp": None, "tts": False}
        wire |= {"mention_everyone": False, "mentions": [], "mention_roles": [], "pinned": False}
        wire |= {"attachments": [], "embeds": [], "components": [], "flags": 0} | fields
        channel.history[wire["id"]] = wire
        channel.ids.append(int(wire["id"]))
        channel.wire["last_message_id"] = wire["id"]
        if metadata := channel.wire.get("thread_metadata"):
            metadata["archived"] = False
        self.announce("MESSAGE_CREATE", channel, wire)
        return wire

    def announce(self, event: str, channel: ChannelState, data: Json) -> None:
        """Only the gateway tells a message's server and its author's membership."""
        if guild_id := channel.wire.get("guild_id"):
            user = data.get("author") or data.get("user")
            member = user and self.members.get((guild_id, user["id"]))
            data = data | {"guild_id": guild_id} | ({"member": member} if member else {})
        if "view" not in channel.denied:
            self.sockets.dispatch(event, data)

    def send(self, request: Request) -> Json:
        channel, body = self._open(request, "send"), request.body
        if channel.wire.get("thread_metadata", {}).get("locked"):
            raise ApiError(403, 160005, "Thread is locked")
        if len(nonce := str(body.get("nonce", ""))) > 25:
            raise invalid("nonce: Must be 25 or fewer in length.")
        if body.get("enforce_nonce") and nonce in self.nonces and self.nonces[nonce][2] > request.time:
            return _find(*self.nonces[nonce][:2])
        if not (body.get("content", "").strip() or request.files or body.get("embeds")):
            raise ApiError(400, 50006, "Cannot send an empty message")
        if len(request.files) > 10:
            raise invalid("attachments: Must be 10 or fewer in length.")
        sizes = [len(data) for data in request.files.values()]
        if sizes and (max(sizes) > self.max_file_bytes or sum(sizes) > max(25 << 20, self.max_file_bytes)):
            raise ApiError(413, 40005, "Request entity too large")
        for embed in body.get("embeds", ()):
            url = embed.get("image", embed).get("url")
            if url and "." not in (urlsplit(url).hostname or ""):
                raise invalid("url: Not a well formed URL.")
        shown = Message("", files=request.files, silent=bool(body.get("flags", 0) & 1 << 12))
        fields = _show(shown, body) | {"embeds": body.get("embeds", [])}
        if reference := body.get("message_reference"):
            if "history" in channel.denied:
                raise ApiError(403, 160002, "Cannot reply without permission to read message history")
            if str(reference["message_id"]) in channel.history:
                shown.reply_to = str(reference["message_id"])
                fields |= {"type": 19, "message_reference": reference | {"channel_id": channel.wire["id"]}}
            elif reference.get("fail_if_not_exists", True):
                raise invalid("message_reference: Unknown message")
        files = ({"id": self.new_id(), "filename": n, "size": len(d)} for n, d in request.files.items())
        fields["attachments"] = [file | {"url": self.url, "proxy_url": self.url} for file in files]
        wire = self.post(channel, self.bot, fields)
        shown.id = wire["id"]
        channel.shown[shown.id] = shown
        if nonce:
            self.nonces[nonce] = channel, shown.id, request.time + self.nonce_seconds
        return wire

    def edit(self, request: Request) -> Json:
        channel = self._open(request)
        wire = _find(channel, request.ids["message"])
        if wire["author"] != self.bot:
            raise ApiError(403, 50005, "Cannot edit a message authored by another user")
        if channel.wire.get("thread_metadata", {}).get("archived"):
            raise ApiError(400, 50083, "Thread is archived")
        shown = channel.shown[wire["id"]]
        if not (request.body.get("content", shown.text).strip() or shown.files):
            raise ApiError(400, 50006, "Cannot send an empty message")
        wire |= _show(shown, request.body) | {"edited_timestamp": TIMESTAMP}
        self.announce("MESSAGE_UPDATE", channel, wire)
        return wire

    def delete(self, request: Request) -> None:
        channel = self._open(request)
        self.remove(channel, _find(channel, request.ids["message"])["id"])

    def remove(self, channel: ChannelState, message_id: str) -> None:
        del channel.history[message_id], channel.ids[bisect_left(channel.ids, int(message_id))]
        channel.shown.pop(message_id, None)
        self.announce("MESSAGE_DELETE", channel, {"id": message_id, "channel_id": channel.wire["id"]})

    def history(self, request: Request) -> list[Json]:
        channel, query = self._open(request), request.body
        if not 1 <= (limit := int(query.get("limit", 50))) <= 100:
            raise invalid("limit: Must be between 1 and 100.")
        if "after" in query:
            start = bisect_right(channel.ids, int(query["after"]))
            page = channel.ids[start : start + limit]
        else:
            end = bisect_left(channel.ids, int(query.get("before", 1 << 64)))
            page = channel.ids[max(0, end - limit) : end]
        found = [] if "history" in channel.denied else [channel.history[str(n)] for n in reversed(page)]
        if self.sockets.message_content or channel.wire["type"] == DM:
            return found
        return [m | {"content": self.sockets.without_content(m | {"guild_id": 1})["content"]} for m in found]

    def message(self, request: Request) -> Json:
        return _find(self._open(request, "history"), request.ids["message"])

    def thread(self, request: Request) -> Json:
        channel = self._open(request, "threads")
        if channel.wire["type"] not in (0, 5):
            raise ApiError(400, 50024, "Cannot execute action on this channel type")
        start = _find(channel, request.ids["message"])["id"] if "message" in request.ids else self.new_id()
        if not 1 <= len(name := request.body["name"]) <= 100:
            raise invalid("name: Must be between 1 and 100 in length.")
        if start in self.channels:
            raise ApiError(400, 160004, "A thread has already been created for this message")
        return self.add_thread(channel, id=start, type=PUBLIC_THREAD, name=name, owner_id=self.bot["id"]).wire

    def rename(self, request: Request) -> Json:
        wire = self._open(request).wire
        if wire.get("owner_id") != self.bot["id"]:  # the bot manages no channel, and only its own threads
            raise ApiError(403, 50013, "Missing Permissions")
        if not 1 <= len(name := request.body["name"]) <= 100:
            raise invalid("name: Must be between 1 and 100 in length.")
        wire["name"] = name
        self.sockets.dispatch("THREAD_UPDATE", wire)
        return wire

    def pin(self, request: Request) -> None:
        channel = self._open(request, "pin")
        channel.pinned.append(_find(channel, request.ids["message"])["id"])

    def react(self, request: Request) -> None:
        channel = self._open(request, "react")
        channel.reactions.append((_find(channel, request.ids["message"])["id"], request.ids["emoji"]))

    def typing(self, request: Request) -> None:
        self._open(request, "send")

    def channel(self, request: Request) -> Json:
        return self._open(request).wire

    def guild(self, request: Request) -> Json:
        if request.ids["guild"] not in self.guilds:
            raise ApiError(404, 10004, "Unknown Guild")
        return self.guilds[request.ids["guild"]]

    def guild_channels(self, request: Request) -> list[Json]:
        guild_id = self.guild(request)["id"]
        wires = (channel.wire for channel in self.channels.values())
        return [wire for wire in wires if wire.get("guild_id") == guild_id and "thread_metadata" not in wire]

    def member(self, request: Request) -> Json:
        if member := self.members.get((request.ids["guild"], request.ids["user"])):
            return member
        raise ApiError(404, 10007, "Unknown Member")

    def me(self, request: Request) -> Json:
        return self.bot

    def open_dm(self, request: Request) -> Json:
        return self.dm(user_wire(request.body["recipient_id"])).wire

    def application(self, request: Request) -> Json:
        about: Json = {"id": self.bot["id"], "name": "chatspan", "description": "", "icon": None}
        about |= {"verify_key": "0", "bot_public": False, "bot_require_code_grant": False, "owner": user_wire("1")}
        return about | {"bot": self.bot, "flags": self.sockets.message_content << 19}

    def gateway(self, request: Request) -> Json:
        left = 1000 - len(self.sockets.identifies)
        limit = {"total": 1000, "remaining": left, "reset_after": 3_600_000, "max_concurrency": 16}
        url = self.url.replace("http", "ws", 1) + "/gateway"
        return {"url": url, "shards": self.sockets.shards, "session_start_limit": limit}

    def commands(self, request: Request) -> list[Json]:
        return self.slash_commands

    def set_commands(self, request: Request) -> list[Json]:
        names = {command["name"] for command in request.body}
        if not len(names) == len(request.body) <= 100:
            raise ApiError(400, 30032, "Maximum number of application commands reached, or a name repeats")
        for command in request.body:
            if not re.fullmatch(r"[-\w]{1,32}", command["name"]) or command["name"] != command["name"].lower():
                raise invalid("name: Command name is invalid")
            if not 1 <= len(command["description"]) <= 100:
                raise invalid("description: Must be between 1 and 100 in length.")
        filled = {"application_id": self.bot["id"], "type": 1, "version": "1"}
        self.slash_commands = [filled | {"id": self.new_id()} | command for command in request.body]
        return self.slash_commands

    def acknowledge(self, request: Request) -> None:
        token, deadline, answer = self.interactions.get(request.ids["interaction"], ("", 0, None))
        if answer:
            raise ApiError(400, 40060, "Interaction has already been acknowledged.")
        if token != request.ids["token"] or time.monotonic() > deadline:
            raise ApiError(404, 10062, "Unknown interaction")
        self.interactions[request.ids["interaction"]] = token, deadline, request.body

    def _open(self, request: Request, needs: str = "view") -> ChannelState:
        channel = self.channels.get(request.ids["channel"])
        if channel is None:
            raise ApiError(404, 10003, "Unknown Channel")
        if "view" in channel.denied:
            raise ApiError(403, 50001, "Missing Access")
        if needs in channel.denied and channel.wire["type"] == DM:
            raise ApiError(403, 50007, "Cannot send messages to this user")
        if needs in channel.denied or (request.files and "files" in channel.denied):
            raise ApiError(403, 50013, "Missing Permissions")
        return channel

    def _full_guilds(self) -> list[Json]:
        full: dict[str, Json] = {key: guild | {"channels": [], "threads": []} for key, guild in self.guilds.items()}
        for channel in self.channels.values():
            guild, thread = full.get(channel.wire.get("guild_id", "")), channel.wire.get("thread_metadata")
            if guild and not (thread and thread["archived"]):
                guild["threads" if thread else "channels"].append(channel.wire)
        return list(full.values())


def user_wire(user: object) -> Json:
    fields = user if isinstance(user, dict) else {"id": user}
    plain = {"username": f"user{fields['id']}", "global_name": None, "discriminator": "0", "avatar": None}
    return plain | fields | {"id": str(fields["id"])}


def _find(channel: ChannelState, message_id: str) -> Json:
    if message_id not in channel.history:
        raise ApiError(404, 10008, "Unknown Message")
    return channel.history[message_id]


def _show(shown: Message, body: Json) -> Json:
    """Check the text and buttons of a send or an edit, and put them on show."""
    text, rows = body.get("content", shown.text), body.get("components")
    if len(text.encode("utf-16-le")) > 2 * 2000:
        raise invalid("content: Must be 2000 or fewer in length.")
    buttons = shown.buttons if rows is None else [row["components"] for row in rows]
    if len(buttons) > 5 or not all(1 <= len(row) <= 5 for row in buttons):
        raise invalid("components: Must be between 1 and 5 in length.")
    keys = [button["custom_id"] for row in buttons for button in row if "url" not in button]
    if len(set(keys)) < len(keys) or not all(1 <= len(key) <= 100 for key in keys):
        raise invalid("custom_id: Must be unique, and between 1 and 100 in length.")
    if not all(1 <= len(button["label"]) <= 80 for row in buttons for button in row):
        raise invalid("label: Must be between 1 and 80 in length.")
    for url in (button["url"] for row in buttons for button in row if "url" in button):
        if len(url) > 512 or urlsplit(url).scheme not in ("http", "https", "discord"):
            raise invalid("url: Must be 512 or fewer in length, with a scheme of http, https or discord.")
    shown.text, shown.buttons = text.strip(), buttons
    if "@" in text:
        parsed = body.get("allowed_mentions", {"parse": ["everyone", "roles", "users"]}).get("parse", ())
        kinds = {"everyone": "@everyone|@here", "roles": r"<@&\d+>", "users": r"<@!?\d+>"}
        shown.pings += [ping for kind in parsed for ping in re.findall(kinds[kind], text)]
    return {"content": shown.text, "components": [{"type": 1, "components": row} for row in buttons]}

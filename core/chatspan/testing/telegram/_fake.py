"""The fake's two sides: HTTP for the bot, and what a test does in the users' place."""

import re
import time
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web

from .._server import FakePlatform, Fault, Id, Injected, Json, Refusal
from ._api import MEDIA, BotApi
from ._rules import FloodControl, utf16_length
from ._state import ApiError, ChatState, Message, Request, Upload, bad_request, too_many_requests
from ._updates import Updates

_ENTITY = re.compile(r"(?<!\w)(?:/\w+(?:@\w+)?|@\w+)", re.ASCII)
_STRING_PARAMS = {"text", "caption", "file_id", "callback_query_id", "secret_token"}
_NEVER_STARTED = ApiError(403, "Forbidden: bot can't initiate conversation with a user")


class FakeTelegram(FakePlatform):
    """A Bot API server for one bot.

    A chat exists once someone has written in it. A positive id is a private chat, an id that starts
    with -100 a supergroup, and any other a group. Markup sent with `parse_mode` is shown as typed.
    """

    def __init__(self, *, flood_control: bool = False, privacy_mode: bool = False, bot_id: int = 7000001):
        super().__init__()
        self.bot_id = bot_id
        self.token = f"{bot_id}:AAFakeTokenForTestsOnly_0123456789abc"
        self.username = "chatspan_bot"
        self.requests: list[Request] = []
        self.updates = Updates(self.changed)
        me = {"id": bot_id, "is_bot": True, "first_name": "Bot", "username": self.username}
        me["can_read_all_group_messages"] = not privacy_mode
        self.api = BotApi(me, self.updates, FloodControl() if flood_control else None)

    def channel_settings(self) -> dict[str, Any]:
        """The keys that point an adapter at this server."""
        return {"token": self.token, "api_url": self.url}

    async def say(
        self,
        text: str,
        *,
        user: Id | Json = 42,
        chat: Id | None = None,
        thread: Id | None = None,
        reply_to: Id | None = None,
        **fields: Any,
    ) -> str:
        """Write as a user, by default in private, and return the message's id.

        `user` is an id or the fields of a Bot API user. `fields` are those of a Bot API message, such as
        `photo=[fake.file(data)]`; beside a file, the text is its caption.
        """
        sender = _user(user)
        state = self.chat(chat or sender["id"])
        if state.members.get(sender["id"], "left") == "left":
            state.members[sender["id"]] = "member"
        if state.refusal is _NEVER_STARTED:
            state.refusal = None
        topic = int(thread or 0)
        if topic and topic not in state.topics:
            self.api.open_topic(state, topic, f"Topic {topic}")
        if reply_to or (topic and state.wire["id"] < 0):
            fields["reply_to_message"] = state.history[int(reply_to)] if reply_to else state.topics[topic]
        captioned = not fields.keys().isdisjoint(("photo", "document", "audio", "video", "voice"))
        wire = self.api.post(state, sender, topic, _text_fields(text, captioned) | fields)
        for_bot = text.startswith("/") or fields.get("reply_to_message", {}).get("from") == self.api.user
        if state.wire["id"] > 0 or for_bot or self.api.me["can_read_all_group_messages"]:
            self.updates.add("message", wire)
        return str(state.last_id)

    async def edit(self, chat: Id, message_id: Id, text: str) -> None:
        history, number = self.chat(chat).history, int(message_id)
        history[number] = history[number] | _text_fields(text, False) | {"edit_date": int(time.time())}
        self.updates.add("edited_message", history[number])

    async def press(self, chat: Id, message_id: Id, label: str, *, user: Id | Json = 42) -> None:
        """Press a button of one of the bot's messages."""
        state, number = self.chat(chat), int(message_id)
        data = {b["text"]: b.get("callback_data") for row in state.shown[number].buttons for b in row}[label]
        query = {"id": f"9{self.updates.next_id}", "from": _user(user), "chat_instance": "1", "data": data}
        self.updates.add("callback_query", query | {"message": state.history[number]})

    async def react(self, chat: Id, message_id: Id, emoji: str, *, user: Id | Json = 42) -> None:
        where = {"chat": self.chat(chat).wire, "message_id": int(message_id), "date": int(time.time())}
        change = {"old_reaction": [], "new_reaction": [{"type": "emoji", "emoji": emoji}]}
        self.updates.add("message_reaction", where | change | {"user": _user(user)})

    async def migrate(self, group: Id, supergroup: Id, *, announce: bool = True) -> None:
        """Upgrade a group. Unless announced, the bot learns of it only when it sends."""
        if announce:
            await self.say("", chat=group, migrate_to_chat_id=int(supergroup))
            await self.say("", chat=supergroup, migrate_from_chat_id=int(group))
        why = "Bad Request: group chat was upgraded to a supergroup chat"
        self.chat(group).refusal = ApiError(400, why, migrate_to_chat_id=self.chat(supergroup).wire["id"])

    def file(self, data: bytes, **fields: Any) -> Json:
        """Store a file, and describe it for `say`."""
        file_id = f"file{len(self.api.files)}"
        self.api.files[file_id] = data
        return {"file_id": file_id, "file_unique_id": file_id, "file_size": len(data), **fields}

    def block(self, chat: Id) -> None:
        self.chat(chat).refusal = ApiError(403, "Forbidden: bot was blocked by the user")

    def never_started(self, user: Id) -> None:
        """Refuse what the bot sends to this user, until they write to it in private."""
        self.chat(user).refusal = _NEVER_STARTED

    def deny(self, chat: Id, *kinds: str) -> None:
        """Take the bot's right to send these kinds of file, such as "photo". "files" stands for them all."""
        if unknown := set(kinds) - {"files", *MEDIA}:
            raise ValueError(f"No kind of file is named {unknown.pop()!r}. Use one of: files, {', '.join(MEDIA)}.")
        self.chat(chat).denied.update(MEDIA if "files" in kinds else kinds)

    def join(self, chat: Id, user: Id) -> None:
        """Make a user an ordinary member. Whoever writes in a chat has joined it."""
        self.chat(chat).members[int(user)] = "member"

    def make_admin(self, chat: Id, user: Id) -> None:
        self.chat(chat).members[int(user)] = "administrator"

    def leave(self, chat: Id, user: Id) -> None:
        self.chat(chat).members[int(user)] = "left"

    def fail(
        self,
        method: str,
        fault: Fault,
        *,
        times: int = 1,
        retry_after: int = 1,
        description: str = "Injected fault",
        when: Callable[[Json], bool] | None = None,
    ) -> None:
        """Spoil the next calls of a method, or only those whose parameters `when` accepts.

        A status refuses the call. "drop" carries it out and cuts the connection, "hang" carries it out
        and never answers, and "stall" does neither.
        """
        status = fault if isinstance(fault, int) else 500
        error = too_many_requests(retry_after) if fault == 429 else ApiError(status, description)
        self._inject(Injected(method.lower(), fault, times, error, when), {"getupdates", *self.api.methods})

    def chat(self, chat: Id) -> ChatState:
        """A chat, made if it is new, with its `draft`, `pinned` messages and the bot's `reactions`."""
        number = int(chat)
        if number not in self.api.chats:
            kind = "private" if number > 0 else "supergroup" if str(chat).startswith("-100") else "group"
            name = {"first_name": f"User {chat}"} if number > 0 else {"title": f"Group {chat}"}
            self.api.chats[number] = ChatState({"id": number, "type": kind, **name})
        return self.api.chats[number]

    def messages(self, chat: Id) -> list[Message]:
        return list(self.chat(chat).shown.values())

    def texts(self, chat: Id) -> list[str]:
        """What the bot's messages in a chat show now."""
        return [message.text for message in self.messages(chat)]

    async def replies(self, chat: Id, count: int = 1) -> list[str]:
        """Wait until a chat shows this many messages of the bot, and return their texts."""
        shown = self.chat(chat).shown
        await self.until(lambda: len(shown) >= count)
        return self.texts(chat)

    def calls(self, method: str) -> list[Request]:
        return [request for request in self.requests if request.method == method]

    def add_routes(self, router: web.UrlDispatcher) -> None:
        router.add_route("*", "/bot{token}/{method}", self._serve)
        router.add_get("/file/bot{token}/{file}", self._download)

    async def __aexit__(self, *details: object) -> None:
        self.updates.stop()
        await super().__aexit__(*details)

    async def _download(self, http: web.Request) -> web.Response:
        data = self.api.files.get(http.match_info["file"])
        if data is None or http.match_info["token"] != self.token:
            raise web.HTTPNotFound
        return web.Response(body=data)

    async def _serve(self, http: web.Request) -> web.Response:
        request = Request(http.match_info["method"], await _params(http), time.monotonic())
        self.requests.append(request)
        self.changed()
        fault = self._take_fault(request.method.lower(), request.params)
        try:
            if http.match_info["token"] != self.token:
                raise ApiError(401, "Unauthorized")
            if isinstance(fault, Refusal):
                raise fault
            status, body = 200, {"ok": True, "result": fault != "stall" and await self._call(request)}
        except Refusal as error:
            status, body = error.status, error.body
        if isinstance(fault, str):
            await self._withhold(http, fault)
        else:
            request.status = status
            self.changed()
        return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")

    async def _call(self, request: Request) -> object:
        method = request.method.lower()
        if method == "getupdates":
            return await self.updates.poll(request.params)
        if method not in self.api.methods:
            raise ApiError(404, "Not Found")
        try:
            result = self.api.methods[method](request.params)
        except (KeyError, ValueError) as error:
            raise bad_request(f"a parameter is missing or malformed: {error}") from error
        return True if result is None else result


def _user(user: Id | Json) -> Json:
    fields = user if isinstance(user, dict) else {"id": int(user)}
    return {"is_bot": False, "first_name": f"User {fields['id']}", **fields}


def _text_fields(text: str, captioned: bool) -> Json:
    entities = [
        {
            "type": "bot_command" if found[0][0] == "/" else "mention",
            "offset": utf16_length(text[: found.start()]),
            "length": len(found[0]),
        }
        for found in _ENTITY.finditer(text)
    ]
    names = ("caption", "caption_entities") if captioned else ("text", "entities")
    return {name: value for name, value in zip(names, (text, entities), strict=True) if value}


async def _params(http: web.Request) -> Json:
    if http.content_type == "application/json":
        given = msgspec.json.decode(await http.read() or b"{}", type=Json)
        return {key: value for key, value in given.items() if value is not None}
    params: Json = {}
    form = await http.post()
    for key, value in (*http.query.items(), *form.items()):
        if isinstance(value, web.FileField):
            with value.file:
                params[key] = Upload(value.filename, value.file.read())
        else:
            try:
                params[key] = value if key in _STRING_PARAMS else msgspec.json.decode(value)
            except msgspec.DecodeError:
                params[key] = value
    for key, value in list(params.items()):
        if key not in _STRING_PARAMS and isinstance(value, str) and value.startswith("attach://"):
            params[key] = params.pop(value.removeprefix("attach://"), None)
    return params

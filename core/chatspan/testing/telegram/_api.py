"""The methods of the Bot API."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._server import Json
from ._rules import FloodControl, check_text, checked_buttons
from ._state import ChatState, Message, Upload, bad_request
from ._updates import Updates

MEGABYTE = 1024 * 1024
MEDIA = ("photo", "document", "audio", "video", "voice", "animation", "sticker")


class BotApi:
    def __init__(self, me: Json, updates: Updates, flood: FloodControl | None) -> None:
        self.me = me
        self.user = {key: me[key] for key in ("id", "is_bot", "first_name", "username")}
        self.chats: dict[int, ChatState] = {}
        self.files: dict[str, bytes] = {}
        self.commands: list[Json] = []
        self.sent = 0
        self._flood = flood
        self.methods: dict[str, Callable[[Json], Any]] = {
            "getme": lambda _: me,
            "getwebhookinfo": lambda _: {
                "url": updates.webhook,
                "has_custom_certificate": False,
                "pending_update_count": len(updates.pending),
            },
            "setwebhook": updates.set_webhook,
            "deletewebhook": updates.set_webhook,
            "getmycommands": lambda _: self.commands,
            "setmycommands": self._set_commands,
            "deletemycommands": self._set_commands,
            "getfile": self._get_file,
            "sendmessage": partial(self._send, "text"),
            **{f"send{kind}": partial(self._send, kind) for kind in MEDIA},
            "sendmediagroup": self._send_album,
            "createforumtopic": self._create_topic,
            "editforumtopic": self._edit_topic,
            "getchatmember": self._get_member,
            "sendmessagedraft": self._draft,
            "sendchataction": self._chat_action,
            "editmessagetext": self._edit,
            "editmessagereplymarkup": self._edit,
            "deletemessage": self._delete,
            "pinchatmessage": self._pin,
            "setmessagereaction": self._react,
            "answercallbackquery": lambda params: check_text(params.get("text", ""), [], 200),
        }

    def post(self, chat: ChatState, sender: Json, thread: int | None, fields: Json) -> Json:
        """Add anyone's message to a chat."""
        chat.last_id += 1
        wire = {"message_id": chat.last_id, "from": sender, "chat": chat.wire, "date": int(time.time())}
        if thread:
            wire |= {"message_thread_id": thread, "is_topic_message": True}
        chat.history[chat.last_id] = wire = wire | fields
        return wire

    def _chat(self, params: Json) -> ChatState:
        chat = self.chats.get(int(params["chat_id"]))
        if chat is None:
            raise bad_request("chat not found")
        if chat.refusal:
            raise chat.refusal.with_traceback(None)
        if "message_thread_id" in params and int(params["message_thread_id"]) not in chat.topics:
            raise bad_request("message thread not found")
        return chat

    def _count(self, chat: ChatState, *, draft: bool = False) -> None:
        if self._flood:
            self._flood.admit(chat.wire["id"], draft=draft)

    def _target(self, params: Json, verb: str) -> tuple[ChatState, int]:
        chat, number = self._chat(params), int(params["message_id"])
        if number not in chat.history:
            raise bad_request(f"message to {verb} not found")
        return chat, number

    def open_topic(self, chat: ChatState, number: int, name: str) -> Json:
        topic = {"name": name, "icon_color": 0}
        chat.wire["is_forum"] = True
        chat.topics[number] = {"message_id": number, "from": self.user, "chat": chat.wire, "date": 1}
        chat.topics[number]["forum_topic_created"] = topic
        return topic | {"message_thread_id": number}

    def _create_topic(self, params: Json) -> Json:
        chat = self._chat(params)
        if not chat.topics:
            raise bad_request("the chat is not a forum")
        return self.open_topic(chat, max(chat.topics) + 1, params["name"])

    def _edit_topic(self, params: Json) -> None:
        topic = self._chat(params).topics[int(params["message_thread_id"])]["forum_topic_created"]
        if params["name"] == topic["name"]:
            raise bad_request("TOPIC_NOT_MODIFIED")
        topic["name"] = params["name"]

    def _get_member(self, params: Json) -> Json:
        chat = self._chat(params)
        user_id = int(params["user_id"])
        if user_id <= 0:
            raise bad_request("invalid user_id specified")
        user = {"id": user_id, "is_bot": False, "first_name": f"User {user_id}"}
        return {"status": chat.members.get(user_id, "left"), "user": user}

    def _send_album(self, params: Json) -> list[Json]:
        items, types = params["media"], {item["type"] for item in params["media"]}
        if not 2 <= len(items) <= 10 or not (types <= {"photo", "video"} or types in ({"audio"}, {"document"})):
            raise bad_request("these media can't be sent as a group")
        self._count(self._chat(params))
        sent = []
        for item in items:
            file = params.get(item["media"].removeprefix("attach://"), item["media"])
            sent.append(self._send(item["type"], params | item | {item["type"]: file}, counted=False))
        return sent

    def _send(self, kind: str, params: Json, counted: bool = True) -> Json:
        chat, file = self._chat(params), None
        if kind == "text":
            text, entities = params.get("text", ""), params.get("entities", [])
            if not text.strip():
                raise bad_request("message text is empty")
        else:
            text, entities = params.get("caption", ""), params.get("caption_entities", [])
            if kind in chat.denied:
                raise bad_request(f"not enough rights to send {kind}s to the chat")
            file = params[kind]
            if isinstance(file, str) and file.startswith("http"):
                file = Upload(file, b"")  # a link is never fetched
            elif not isinstance(file, Upload) or not file.data:
                raise bad_request("wrong file identifier/HTTP URL specified")
            if len(file.data) > (10 if kind == "photo" else 50) * MEGABYTE:
                raise bad_request("file is too big")
        check_text(text, entities, 1024 if file else 4096)
        buttons = checked_buttons(params)
        if chat.wire.get("is_direct_messages") and "direct_messages_topic_id" not in params:
            raise bad_request("channel direct messages topic must be specified")
        quote = params.get("reply_parameters", {})
        reply_to = quote.get("message_id")
        if reply_to is not None and reply_to not in chat.history:
            if not quote.get("allow_sending_without_reply"):
                raise bad_request("message to be replied not found")
            reply_to = None
        if counted:
            self._count(chat)
        thread = params.get("message_thread_id") or params.get("direct_messages_topic_id")
        wire = self.post(chat, self.user, thread, {"caption" if file else "text": text})
        chat.shown[chat.last_id] = Message(
            id=str(chat.last_id),
            text=text,
            entities=entities,
            buttons=buttons,
            thread=thread and str(thread),
            reply_to=reply_to and str(reply_to),
            kind=kind,
            file=file,
            silent=params.get("disable_notification", False),
        )
        chat.draft = None
        self.sent += 1
        return wire

    def _draft(self, params: Json) -> None:
        chat = self._chat(params)
        if chat.wire["type"] != "private":
            raise bad_request("TEXTDRAFT_PEER_INVALID")
        if not params["draft_id"]:
            raise bad_request("RANDOM_ID_INVALID")
        check_text(params.get("text", ""), params.get("entities", []), 4096)
        self._count(chat, draft=True)
        chat.draft = params.get("text", "")

    def _chat_action(self, params: Json) -> None:
        self._chat(params)
        if not re.fullmatch(r"typing|(upload|record|choose|find)_\w+", params["action"]):
            raise bad_request("wrong parameter action in request")

    def _edit(self, params: Json) -> Json:
        chat, number = self._target(params, "edit")
        shown = chat.shown.get(number)
        if shown is None:
            raise bad_request("message can't be edited")
        text, entities = shown.text, shown.entities
        if "text" in params:
            text, entities = params["text"], params.get("entities", [])
            if shown.file:
                raise bad_request("there is no text in the message to edit")
            if not text.strip():
                raise bad_request("message text is empty")
            check_text(text, entities, 4096)
        buttons = checked_buttons(params)
        self._count(chat)
        if (text, entities, buttons) == (shown.text, shown.entities, shown.buttons):
            raise bad_request("message is not modified")
        shown.text, shown.entities, shown.buttons = text, entities, buttons
        chat.history[number] = chat.history[number] | {"text": text, "edit_date": int(time.time())}
        return chat.history[number]

    def _delete(self, params: Json) -> None:
        chat, number = self._target(params, "delete")
        del chat.history[number]
        chat.shown.pop(number, None)

    def _pin(self, params: Json) -> None:
        chat, number = self._target(params, "pin")
        chat.pinned.append(number)

    def _react(self, params: Json) -> None:
        chat, number = self._target(params, "react")
        emoji = [reaction["emoji"] for reaction in params.get("reaction", [])]
        if len(emoji) > 1 or any("\ufe0f" in one for one in emoji):
            raise bad_request("REACTION_INVALID")
        chat.reactions[number] = emoji

    def _set_commands(self, params: Json) -> None:
        commands = params.get("commands", [])
        if len(commands) > 100:
            raise bad_request("BOT_COMMANDS_TOO_MUCH")
        for entry in commands:
            if not re.fullmatch("[a-z0-9_]{1,32}", entry["command"]):
                raise bad_request("BOT_COMMAND_INVALID")
            if not 1 <= len(entry["description"]) <= 256:
                raise bad_request("BOT_COMMAND_DESCRIPTION_INVALID")
        self.commands = commands

    def _get_file(self, params: Json) -> Json:
        file_id = params["file_id"]
        if file_id not in self.files:
            raise bad_request("wrong file_id or the file is temporarily unavailable")
        size = len(self.files[file_id])
        if size > 20 * MEGABYTE:
            raise bad_request("file is too big")
        return {"file_id": file_id, "file_unique_id": file_id, "file_size": size, "file_path": file_id}

"""A part as Discord's JSON, and the way to the channel that it is for."""

import logging
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache
from discord import ButtonStyle, ComponentType, MessageFlags

from chatspan.sdk import Address, File, Key, NotSent, Part, Rejected, markdown

from ._directory import Directory
from ._rest import NETWORK_ERRORS, THREAD_EXISTS, UNKNOWN_CHANNEL, Json, Refused, Rest

log = logging.getLogger("chatspan.discord")

_NO_EMBEDS = MessageFlags.suppress_embeds.flag
_SILENT = MessageFlags.suppress_notifications.flag


def content(part: Part, link_previews: bool) -> Json:
    """What a send and an edit share. Mentions are read afresh on each, so each has to turn them off."""
    body: Json = {"content": markdown.to_markdown(part.tree), "allowed_mentions": {"parse": []}}
    if not link_previews and "://" in body["content"]:
        body["flags"] = _NO_EMBEDS
    if part.keys:
        body["components"] = [_button_row(row) for row in part.keys]
    return body


def new_message(part: Part, quote_id: str | None, link_previews: bool) -> tuple[Json, list[File]]:
    """The body of a send, and the files to upload with it."""
    body = content(part, link_previews or any(file.data is None for file in part.files))
    if part.nonce:
        body |= {"nonce": part.nonce, "enforce_nonce": True}
    if quote_id:
        body["message_reference"] = {"message_id": quote_id, "fail_if_not_exists": False}
    if part.silent:
        body["flags"] = body.get("flags", 0) | _SILENT
    if uploads := [file for file in part.files if file.data is not None]:
        body["attachments"] = [{"id": str(index), "filename": file.filename} for index, file in enumerate(uploads)]
    if links := [file for file in part.files if file.data is None]:
        body["embeds"] = [_embed(file) for file in links]
    return body, uploads


def thread_name(title: str) -> str:
    return _clip(" ".join(title.split()), 100) or "Conversation"


def _embed(file: File) -> Json:
    if file.kind == "image":
        return {"image": {"url": file.url}}
    return {"title": file.filename[:256], "url": file.url}


def _button_row(keys: Sequence[Key]) -> Json:
    return {"type": ComponentType.action_row.value, "components": [_button(key) for key in keys]}


def _button(key: Key) -> Json:
    button: Json = {"type": ComponentType.button.value, "label": _clip(key.label, 80)}
    if key.url:
        return button | {"style": ButtonStyle.link.value, "url": key.url}
    return button | {"style": ButtonStyle.secondary.value, "custom_id": key.token}


def _clip(text: str, units: int) -> str:
    """The start of the text, in the UTF-16 units that Discord counts, without half a character at its end."""
    return text.encode("utf-16-le", "ignore")[: 2 * units].decode("utf-16-le", "ignore")


class Router:
    """An address may name a thread that is yet to be made, or a user in place of the DM with them."""

    def __init__(self, rest: Rest, directory: Directory, auto_thread: bool) -> None:
        self._rest = rest
        self._directory = directory
        self._auto_thread = auto_thread
        self._substitutes: LRUCache[str, str] = LRUCache(10_000)
        """The channel to use for an id: a user's DM, or the parent of a thread that could not be started."""

    def channel(self, to: Address) -> str:
        """Where the conversation is at this moment."""
        key = to.thread_id or to.chat_id
        if not (key.isdecimal() and to.chat_id.isdecimal()):
            raise Rejected(f"{key!r} is not a Discord id; those are numbers")
        return to.chat_id if self._is_only_planned(key) else self._substitutes.get(key, key)

    async def call(self, to: Address, method: str, path: str, *payload: Any) -> Any:
        """Make a request under the address's channel. If Discord does not know it, open it and ask once more."""
        if to.thread_id in self._directory.planned_threads:
            await self._open_channel(to)
        try:
            return await self._rest.call(method, f"/channels/{self.channel(to)}{path}", *payload)
        except Refused as refusal:
            if refusal.code != UNKNOWN_CHANNEL or not await self._open_channel(to):
                raise
        return await self._rest.call(method, f"/channels/{self.channel(to)}{path}", *payload)

    async def open_dm(self, user_id: str) -> str:
        if not user_id.isdecimal():
            raise Rejected(f"{user_id!r} is not a Discord id; those are numbers")
        return str((await self._rest.call("POST", "/users/@me/channels", {"recipient_id": user_id}))["id"])

    async def set_title(self, to: Address, title: str) -> None:
        """Name a thread, whether or not a reply has created it yet."""
        thread_id = to.thread_id
        if not (thread_id and thread_id.isdecimal() and to.chat_id.isdecimal()):
            raise Rejected("only a thread can be given a title")
        if thread_id in self._substitutes:  # no thread could be started
            return
        if thread_id in self._directory.planned_threads:
            self._directory.planned_threads[thread_id] = title
        if self._is_only_planned(thread_id):
            return
        try:
            await self._rename(thread_id, title)
        except Refused as refusal:
            if refusal.code != UNKNOWN_CHANNEL or not self._auto_thread:
                raise
            # The message came before a restart, or to another node, which could not be told the title.
            if not await self._create_thread(to.chat_id, thread_id, title):
                await self._rename(thread_id, title)

    def _is_only_planned(self, thread_id: str) -> bool:
        return thread_id in self._directory.planned_threads and thread_id not in self._directory.places

    async def _open_channel(self, to: Address) -> bool:
        """Open the DM or start the thread that the address stands for. Returns whether it is worth asking again."""
        try:
            if not to.thread_id:
                self._substitutes[to.chat_id] = await self.open_dm(to.chat_id)
            elif self._auto_thread:
                await self._start_thread(to.chat_id, to.thread_id)
        except Refused:
            return False
        except NETWORK_ERRORS as error:
            raise NotSent(f"the channel could not be opened: {error}") from None
        return not to.thread_id or self._auto_thread

    async def _start_thread(self, chat_id: str, message_id: str) -> None:
        planned = self._directory.planned_threads
        if message_id not in planned:
            # This fails for a deleted private thread, whose replies must not go to its parent.
            await self._rest.call("GET", f"/channels/{chat_id}/messages/{message_id}")
        title = planned.get(message_id, "")
        try:
            created = await self._create_thread(chat_id, message_id, title)
        except Refused as refusal:
            log.warning("Answering in channel %s, as no thread could be started: %s", chat_id, refusal)
            self._substitutes[message_id] = chat_id
            planned.pop(message_id, None)
            return
        # The title may have been set during the request, or another request may have made the thread without it.
        latest = planned.pop(message_id, "")
        if latest and not (created and latest == title):
            try:
                await self._rename(message_id, latest)
            except (NotSent, Refused, *NETWORK_ERRORS) as error:
                log.warning("Thread %s could not be given its title: %s", message_id, error)

    async def _create_thread(self, chat_id: str, message_id: str, title: str) -> bool:
        """Start a thread from a message. False means that it has one already."""
        path = f"/channels/{chat_id}/messages/{message_id}/threads"
        try:
            await self._rest.call("POST", path, {"name": thread_name(title)})
        except Refused as refusal:
            if refusal.code != THREAD_EXISTS:
                raise
            return False
        return True

    async def _rename(self, thread_id: str, title: str) -> None:
        await self._rest.call("PATCH", f"/channels/{thread_id}", {"name": thread_name(title)})

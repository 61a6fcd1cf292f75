"""Handles to attachments, and their download."""

from cachetools import LRUCache
from discord import StickerFormatType

from chatspan.sdk import Attachment, AttachmentUnavailable, NotSent, net

from ._rest import NETWORK_ERRORS, Json, Rest


class Files:
    """A handle holds ids, since an attachment's link is signed and expires."""

    def __init__(self, rest: Rest, cdn_url: str) -> None:
        self._rest = rest
        self._cdn_url = cdn_url
        self._links: LRUCache[str, str] = LRUCache(1000)

    def ref(self, message: Json, file: Json) -> str:
        ref = f"{message['channel_id']}/{message['id']}/{file['id']}"
        self._links[ref] = file["url"]
        return ref

    def sticker(self, sticker: Json) -> Attachment:
        if sticker["format_type"] == StickerFormatType.lottie.value:
            return Attachment("sticker", filename=sticker["name"], unavailable="it is a vector animation")
        suffix = "gif" if sticker["format_type"] == StickerFormatType.gif.value else "png"
        ref = f"stickers/{sticker['id']}.{suffix}"
        return Attachment("sticker", ref, f"{sticker['name']}.{suffix}", f"image/{suffix}")

    async def download(self, ref: str, max_bytes: int) -> bytes:
        is_sticker = ref.startswith("stickers/")
        try:
            link = f"{self._cdn_url}/{ref}" if is_sticker else self._links.get(ref)
            data = await self._fetch(link, max_bytes)
            if data is None and not is_sticker:
                data = await self._fetch(await self._fresh_link(ref), max_bytes)
        except (NotSent, *NETWORK_ERRORS) as error:
            raise net.DownloadFailed(type(error).__name__) from None
        if data is None:
            raise AttachmentUnavailable("it is no longer on Discord, or the bot may not read the history")
        return data

    async def _fresh_link(self, ref: str) -> str | None:
        """Read the message again, which gives newly signed links. A forward holds its files in a snapshot."""
        channel, message_id, file_id = ref.split("/")
        message = await self._rest.read(f"/channels/{channel}/messages/{message_id}") or {}
        bodies = (message, *(forward["message"] for forward in message.get("message_snapshots", ())))
        for body in bodies:
            for file in body.get("attachments", ()):
                if file["id"] == file_id:
                    return str(file["url"])
        return None

    async def _fetch(self, link: str | None, max_bytes: int) -> bytes | None:
        if link is None:
            return None
        try:
            return await net.download(self._rest.session, link, max_bytes)
        except net.DownloadFailed as error:
            if error.status is None:
                raise
            return None  # the link has expired, or the file is gone

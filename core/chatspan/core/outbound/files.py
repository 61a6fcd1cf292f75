"""A reply's files and speech: which of them may leave, and their bytes."""

import asyncio
import logging
import mimetypes
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from chatspan.core.accounts.account import Account
from chatspan.core.base.redaction import Secrets
from chatspan.core.plugins.scope import Scope
from chatspan.sdk import File, Media, MediaKind, Suppression, markdown
from chatspan.sdk._layout import not_attached

from .texts import name_of

log = logging.getLogger("chatspan")

Speak = Callable[[str], Awaitable[bytes | None]]
"""Turns plain words into Ogg audio. It gives `None` if no speech model is set, or if that fails."""

MAX_FILES = 50
_KINDS: dict[str, MediaKind] = {
    "image/png": "image",
    "image/jpeg": "image",
    "image/webp": "image",
    "video/mp4": "video",
    "audio/mpeg": "audio",
    "audio/mp4": "audio",
}


async def gather(
    scope: Scope, account: Account, media: Sequence[Media], refusals: list[Suppression]
) -> tuple[list[File], list[str]]:
    """The files that can be sent, and a line of text for each that cannot."""
    files = []
    notes = []
    for item in media[:MAX_FILES]:
        name = name_of(item)
        try:
            data = await _content(scope, item, account.channel.limits.upload_bytes)
            if data is not None and not account.uploads:
                raise ValueError("this channel carries no files")
            if data and scope.secrets.masks_text:
                data = await asyncio.to_thread(_without_secrets, data, scope.secrets)
        except (ValueError, OSError, RuntimeError) as error:  # a loop of symbolic links is a RuntimeError
            log.warning("The file %r was not attached: %s", item.path or name, error)
            refusals.append(Suppression("refused_file", "", f"{item.path or name}: {error}"))
            notes.append(not_attached(name))
            continue
        if account.uploads:
            mime_type = item.mime_type or mimetypes.guess_type(name)[0] or "application/octet-stream"
            files.append(File(item.kind or _KINDS.get(mime_type, "document"), name, mime_type, data, item.url))
        else:
            notes.append(str(item.url))
    if len(media) > MAX_FILES:
        log.warning("Files were left out: a reply holds at most %d", MAX_FILES)
        refusals.append(Suppression("refused_file", "", f"a reply holds at most {MAX_FILES} files"))
        notes.append(not_attached("Further files"))
    return files, notes


def _without_secrets(data: bytes, secrets: Secrets) -> bytes:
    if not secrets.occurs_in(data):
        return data
    with suppress(UnicodeDecodeError):
        masked = secrets.scrub_text(data.decode()).encode()
        if not secrets.occurs_in(masked):
            return masked
    raise ValueError("it holds a secret, and is no UTF-8 text in which that could be masked")


async def _content(scope: Scope, item: Media, limit: int) -> bytes | None:
    """The file's bytes, or `None` for a URL, which the platform fetches by itself."""
    if [item.path, item.data, item.url].count(None) != 2:
        raise ValueError("give exactly one of `path`, `data` and `url`")
    if item.url is not None:
        if urlsplit(item.url).scheme not in ("http", "https"):
            raise ValueError("its url is not http or https")
        return None
    data = item.data
    if item.path is not None:
        registry = scope.registry
        data = await asyncio.to_thread(_read, registry.base_dir / item.path, registry.media_dirs, limit + 1)
    if not data or len(data) > limit:
        raise ValueError(f"it is empty, or past the channel's {limit:,} bytes")
    return data


def _read(path: Path, allowed: Sequence[Path], limit: int) -> bytes:
    path = path.resolve()
    if not any(path.is_relative_to(folder.resolve()) for folder in allowed):
        raise ValueError("it is outside every folder in security.media_dirs")
    if not path.is_file():
        raise ValueError("there is no such file")
    with path.open("rb") as file:
        return file.read(limit)


async def speech(speak: Speak, account: Account, text: str) -> File | None:
    """The text as a voice message, if that can be had."""
    if not account.uploads:
        return None
    audio = await speak(markdown.to_plain(markdown.parse(text)))
    return None if audio is None else File("voice", "voice.ogg", "audio/ogg", audio)

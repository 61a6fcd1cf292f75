"""What the model learns of attachments: text and speech as words, images as images, and why it cannot see others."""

import asyncio
import logging
import mimetypes
from collections.abc import Sequence

from chatspan.core.config import VoiceSettings
from chatspan.sdk import Attachment, AttachmentUnavailable, File, InboundEvent
from chatspan.sdk.models import ModelError

from .agents import Agents
from .prompt import Prompt, escape, tag

log = logging.getLogger("chatspan")

MAX_IMAGES = 10
MAX_DOCUMENT_CHARS = 100_000
_SPEECH = ("voice", "audio")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/webp", "image/gif")
_TEXT_ENDINGS = ("json", "xml", "yaml", "toml", "javascript", "x-sh", "sql", "csv")
_TEXT_SUFFIXES = (".md", ".log", ".toml", ".yaml", ".yml", ".ini", ".cfg", ".conf", ".rs", ".go", ".ts")


def type_of(attachment: Attachment) -> str:
    declared = (attachment.mime_type or "").partition(";")[0].strip().lower()
    if declared and declared != "application/octet-stream":
        return declared
    usual = {"image": "image/jpeg", "voice": "audio/ogg"}.get(attachment.kind, "application/octet-stream")
    return mimetypes.guess_type(attachment.filename or "")[0] or usual


def is_image(attachment: Attachment) -> bool:
    return type_of(attachment) in _IMAGE_TYPES and not attachment.unavailable


def need_transcription(attachments: Sequence[Attachment], voice: VoiceSettings) -> bool:
    return bool(voice.transcribe_model) and any(each.kind in _SPEECH for each in attachments)


def of(prompt: Prompt) -> tuple[Attachment, ...]:
    events = [message.source for message in prompt.own() if isinstance(message.source, InboundEvent)]
    return tuple(attachment for event in events for attachment in event.attachments)


def named(attachment: Attachment) -> str:
    """Its tag before it has been read."""
    return _tag(attachment)


async def describe(agents: Agents, attachment: Attachment, max_chars: int) -> str:
    """Its tag in the prompt. Words are read now, so that `before_agent_run` sees them; images wait until after it."""
    mime_type = type_of(attachment)
    voice = agents.voice
    is_text = mime_type.startswith("text/") or mime_type.endswith(_TEXT_ENDINGS)
    try:
        if is_image(attachment):
            return _tag(attachment)
        if is_text or (attachment.filename or "").lower().endswith(_TEXT_SUFFIXES):
            words = (await attachment.read()).decode("utf-8-sig")
        elif voice.transcribe_model and attachment.kind in _SPEECH:
            words = await agents.providers[voice.provider].transcribe(voice.transcribe_model, await _load(attachment))
        else:
            return unavailable(attachment, attachment.unavailable or f"{mime_type} cannot be given to the model")
    except AttachmentUnavailable as error:
        return unavailable(attachment, str(error))
    except UnicodeDecodeError:
        return unavailable(attachment, "it is not saved as UTF-8 text")
    except ModelError as error:
        log.warning("A voice message was not transcribed: %s", error)
        return unavailable(attachment, "it could not be transcribed")
    limit = min(max_chars, MAX_DOCUMENT_CHARS)
    cut = f"only the first {limit} of {len(words)} characters" if len(words) > limit else None
    return _tag(attachment, escape(words[:limit]), shown=cut)


async def load_images(attachments: Sequence[Attachment]) -> tuple[list[File], list[str]]:
    """The images, and a tag for each that cannot be had."""

    async def load(index: int, attachment: Attachment) -> File | str:
        try:
            if index >= MAX_IMAGES:
                raise AttachmentUnavailable(f"a turn takes at most {MAX_IMAGES} images")
            return await _load(attachment)
        except AttachmentUnavailable as error:
            return unavailable(attachment, str(error))

    loaded = await asyncio.gather(*(load(*each) for each in enumerate(filter(is_image, attachments))))
    return [each for each in loaded if isinstance(each, File)], [each for each in loaded if isinstance(each, str)]


def unavailable(attachment: Attachment, reason: str) -> str:
    return _tag(attachment, unavailable=reason)


def _tag(attachment: Attachment, inside: str | None = None, **notes: object) -> str:
    return tag("attachment", {"kind": attachment.kind, "name": attachment.filename, **notes}, inside)


async def _load(attachment: Attachment) -> File:
    mime_type = type_of(attachment)
    extension = ".ogg" if mime_type == "audio/ogg" else mimetypes.guess_extension(mime_type) or ""
    return File(attachment.kind, f"{attachment.kind}{extension}", mime_type, await attachment.read())

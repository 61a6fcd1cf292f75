"""What the gateway puts around every provider: retries, deadlines, the stall timer and safe errors."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from chatspan.core.base.checks import MALFORMED, checked
from chatspan.core.base.deadline import FAILURES, Overdue, Stalled, raise_if_cancelled, within
from chatspan.core.base.redaction import Secrets
from chatspan.sdk import File, ToolRequest, net
from chatspan.sdk._thinking import Opening, VisibleText
from chatspan.sdk.models import Completion, ModelError, ModelRequest, Provider

log = logging.getLogger("chatspan")

T = TypeVar("T")
FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 8
CLOSE_SECONDS = 5
MAX_MESSAGE_CHARS = 600


class Answer(Completion):
    """A completion whose text is free of thoughts, and whose tool calls have usable ids."""

    opening: Opening | None = None
    """What it has shown of how this model's text begins, if anything."""


class ModelClient:
    """Every call raises `ModelError`, and nothing else, when the provider fails."""

    def __init__(self, name: str, provider: Provider) -> None:
        self.name = name
        self.settings = provider.settings
        self._provider = provider

    async def complete(
        self,
        request: ModelRequest,
        on_text: Callable[[str | None], None] | None = None,
        on_raw: Callable[[str], None] | None = None,
        opening: Opening | None = None,
    ) -> Answer:
        """`on_text` gets each visible piece, and `None` when the text starts over. `on_raw` gets each event.

        `opening` is what earlier answers have shown. Text that may be a thought is not streamed, and is dropped
        if it is cut.
        """
        text: VisibleText | None = None
        life = _SignsOfLife()

        async def attempt() -> Answer:
            nonlocal text
            if text and text.pieces and on_text:
                on_text(None)
            text = VisibleText(on_text, opening)
            stream = _Stream(text, on_raw, life)
            stream.alive()
            try:
                completion = await self._provider.complete(request, stream)
            finally:
                stream.is_over = True
            if not (isinstance(completion, Completion) and isinstance(completion.text, str)):
                raise ModelError("the provider's `complete` must return a Completion whose text is a string")
            if completion.tool_calls or completion.reasoning:
                completion = _checked(completion)
            if stream.characters != len(completion.text):
                # The provider has streamed only some of the text, or none. What it returned counts.
                if text.pieces and on_text:
                    on_text(None)
                text = VisibleText(None, opening)
                if stream.has_thought:
                    text.thoughts_come_apart()
                text.feed(completion.text)
            return _as_answer(completion, text, request)

        try:
            return await self._with_retries(attempt, life.silence)
        except ModelError as error:
            if error.kind == "images" and not request.images:
                error.kind = "other"
            raise

    async def transcribe(self, model: str, file: File) -> str:
        return await self._with_retries(lambda: self._provider.transcribe(model, file))

    async def speak(self, model: str, voice: str, text: str) -> bytes:
        """The text as speech: Opus in an Ogg file."""
        audio = await self._with_retries(lambda: self._provider.speak(model, voice, text))
        if not audio.startswith(b"OggS"):
            raise self._explain(ModelError("its speech is not an Ogg file"))
        return audio

    async def list_models(self) -> list[str]:
        return await self._with_retries(self._provider.list_models)

    async def close(self) -> None:
        try:
            await within(CLOSE_SECONDS, self._provider.close())
        except Exception:
            log.exception("providers.%s: it did not close cleanly", self.name)

    async def _with_retries(
        self, attempt: Callable[[], Coroutine[Any, Any, T]], silence: Callable[[], float] | None = None
    ) -> T:
        """Without `silence`, a call has stalled when any one wait in it is too long."""
        settings = self.settings
        deadline = time.monotonic() + settings.timeout_seconds
        failures = 0
        while True:
            try:
                return await within(deadline - time.monotonic(), attempt(), settings.stall_seconds, silence)
            except ModelError as error:
                failure = error
            except Stalled:
                failure = ModelError(f"it was silent for `stall_seconds` ({settings.stall_seconds:g})", may_pass=True)
            except Overdue:
                late = f"no whole answer within `timeout_seconds` ({settings.timeout_seconds:g})"
                raise self._explain(ModelError(late, may_pass=True)) from None
            except FAILURES as error:
                raise_if_cancelled(error)
                log.exception("providers.%s has raised an unexpected error", self.name)
                failure = ModelError(f"{type(error).__name__}: {error}")
            failures += 1
            wait = failure.retry_after
            if wait is None or not wait >= 0:  # written so that it also catches NaN
                wait = net.back_off(failures, LONGEST_WAIT_SECONDS, first=FIRST_WAIT_SECONDS)
            if not failure.may_pass or failures > settings.retries or time.monotonic() + wait >= deadline:
                raise self._explain(failure)
            await asyncio.sleep(wait)

    def _explain(self, error: ModelError) -> ModelError:
        """The error as the operator gets it: naming the provider, short, and with no key."""
        known = Secrets()
        known.learn(self.settings)
        message = re.sub(r"://[^/\s]*@", "://***@", known.scrub(str(error)))  # a proxy's refusal may quote its URL
        return ModelError(
            f"providers.{self.name}: {message[:MAX_MESSAGE_CHARS]}",
            error.kind,
            may_pass=error.may_pass,
            retry_after=error.retry_after,
            status=error.status,
            window=error.window,
        )


class _SignsOfLife:
    """When the attempts of one call were last heard from."""

    last_at = 0.0

    def silence(self) -> float:
        return time.monotonic() - self.last_at


class _Stream:
    """The `AnswerStream` of one attempt."""

    def __init__(self, text: VisibleText, on_raw: Callable[[str], None] | None, life: _SignsOfLife) -> None:
        self.characters = 0
        self.has_thought = False
        self._text = text
        self._on_raw = on_raw
        self._life = life
        self.is_over = False

    def text(self, piece: str) -> None:
        if not self.is_over:  # a task that the provider has left running must not write into the next attempt
            self._life.last_at = time.monotonic()
            self.characters += len(piece)
            self._text.feed(piece)

    def thinking(self) -> None:
        self._life.last_at = time.monotonic()
        self.has_thought = True
        self._text.thoughts_come_apart()

    def alive(self) -> None:
        self._life.last_at = time.monotonic()

    def raw(self, event: bytes | str) -> None:
        if self._on_raw:
            self._on_raw(event if isinstance(event, str) else event.decode(errors="replace"))


def _checked(completion: Completion) -> Completion:
    """Its calls are about to be run and stored, so a mistake in them must show now."""
    try:
        return checked(completion)
    except MALFORMED as error:
        raise ModelError(f"the provider's Completion is malformed: {str(error).replace('`$.', '`')}") from None


def _as_answer(completion: Completion, text: VisibleText, request: ModelRequest) -> Answer:
    visible = text.finish(truncated=completion.truncated, calls_tools=bool(completion.tool_calls))
    has_calls = bool(completion.tool_calls) and not completion.truncated
    return Answer(
        text=visible,
        tool_calls=_with_unique_ids(completion.tool_calls, request) if has_calls else (),
        usage=completion.usage,
        truncated=completion.truncated,
        reasoning=completion.reasoning if has_calls else {},
        request_id=completion.request_id,
        opening=text.opening,
    )


def _with_unique_ids(calls: tuple[ToolRequest, ...], request: ModelRequest) -> tuple[ToolRequest, ...]:
    """Results and the journal go by a call's id, so one that is missing or used in this turn is replaced."""
    used = {call.id for message in request.turn for call in message.tool_calls}
    unique = []
    for call in calls:
        if not call.id or call.id in used:
            call = call.replace(id=f"call_{secrets.token_hex(12)}")
        used.add(call.id)
        unique.append(call)
    return tuple(unique)

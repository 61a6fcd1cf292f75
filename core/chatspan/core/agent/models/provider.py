"""Calls to an OpenAI-compatible server, with retries and deadlines."""

import asyncio
import random
import re
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from chatspan.core.config import ProviderSettings
from chatspan.core.deadline import Overdue, Stalled, within
from chatspan.core.telemetry.redaction import Secrets
from chatspan.sdk import File

from .encoding import chat_body
from .failures import Transient, refusal
from .request import Completion, ModelError, ModelRequest
from .stream import MAX_EVENT_BYTES, Answer
from .thinking import VisibleText

if TYPE_CHECKING:
    from .transport import Response, Transport

T = TypeVar("T")
FIRST_WAIT_SECONDS = 0.5
LINGER_SECONDS = 0.25
USAGE_SECONDS = 5
MAX_BODY_BYTES = 50 << 20
MAX_REFUSAL_BYTES = 16 << 10
MAX_MESSAGE_CHARS = 600


class _Transcript(msgspec.Struct):
    text: str


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class Provider:
    """Every method raises `ModelError`, and nothing else, when the server or the network fails."""

    def __init__(self, name: str, settings: ProviderSettings) -> None:
        self.name = name
        self.settings = settings
        self._patience = min(USAGE_SECONDS, settings.stall_seconds / 2, settings.timeout_seconds / 2)
        self._transport: Transport | None = None
        self._failures: tuple[type[Exception], ...] = ()
        self._refused_keys: set[tuple[str, str]] = set()

    async def complete(
        self,
        request: ModelRequest,
        on_text: Callable[[str | None], None] | None = None,
        on_raw: Callable[[str], None] | None = None,
    ) -> Completion:
        """`on_text` gets each visible piece, and `None` when the text starts over.
        `on_raw` gets each event's data."""
        body = chat_body(request)
        answer: Answer | None = None

        async def attempt(http: "Transport") -> Completion:
            nonlocal answer
            if answer and answer.text.pieces and on_text:
                on_text(None)
            answer = Answer(VisibleText(on_text, request.opening), on_raw)
            response = await self._open_chat(http, body)
            try:
                await self._stream(response, answer)
            finally:
                await response.close()
            return answer.completion(request, response.headers.get("x-request-id"))

        try:
            return await self._call(attempt)
        except ModelError as error:
            if error.kind == "images" and not request.images:
                error.kind = "other"
            raise

    async def transcribe(self, model: str, file: File) -> str:
        upload = (file.filename, file.data or b"", file.mime_type)
        body = await self._fetch("POST", "audio/transcriptions", data={"model": model}, files={"file": upload})
        return self._parse(body, _Transcript).text.strip()

    async def speak(self, model: str, voice: str, text: str) -> bytes:
        """The text as speech: Opus in an Ogg file."""
        body = {"model": model, "voice": voice, "input": text, "response_format": "opus"}
        audio = await self._fetch("POST", "audio/speech", json=body)
        if not audio.startswith(b"OggS"):
            raise self._explain(ModelError("its speech is not an Ogg file"))
        return audio

    async def list_models(self) -> list[str]:
        body = await self._fetch("GET", "models")
        return [model.id for model in self._parse(body, _Models).data]

    async def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            await transport.close()

    async def _open_chat(self, http: "Transport", body: dict[str, Any]) -> "Response":
        """Some servers refuse a key that others need. That is learnt once for each model."""
        model = body["model"]
        while True:
            if self._refused_keys:
                if (model, "stream_options") in self._refused_keys:
                    body.pop("stream_options", None)
                if (model, "max_tokens") in self._refused_keys and "max_tokens" in body:
                    body["max_completion_tokens"] = body.pop("max_tokens")
            try:
                response = await http.chat(_encode(body))
                if response.status == 200:
                    return response
                raise await _refusal(response)
            except ModelError as error:
                if type(error) is Transient or error.kind == "overflow":
                    raise
                if "max_tokens" in body and "max_completion_tokens" in str(error):
                    self._refused_keys.add((model, "max_tokens"))
                elif "stream_options" in body and "stream_options" in str(error):
                    self._refused_keys.add((model, "stream_options"))
                else:
                    raise

    async def _stream(self, response: "Response", answer: Answer) -> None:
        content_type = response.headers.get("content-type", "")
        if content_type.startswith("text/html"):
            raise ModelError("it answered with a web page; check `base_url`, which often ends in /v1")
        if content_type.startswith("application/json"):
            body = await _read(response, MAX_EVENT_BYTES)
            return answer.feed(body + b"\n") if body.startswith(b"data:") else answer.event(body)
        try:
            while not answer.done:
                # A finish reason may be followed by the usage, by more text, or by silence.
                data = await (within(self._patience, response.read()) if answer.finish_reason else response.read())
                answer.feed(data or b"\n")
                if not data:
                    return
            # A connection is reused only if it was read to its end, which some servers never send.
            await within(min(LINGER_SECONDS, self._patience), response.read())
        except self._failures:  # `Overdue` is among them, as an `OSError`
            if not (answer.done or answer.finish_reason):
                raise

    async def _fetch(self, method: str, path: str, **body: Any) -> bytes:
        async def attempt(http: "Transport") -> bytes:
            response = await http.request(method, path, **body)
            if response.status != 200:
                raise await _refusal(response)
            try:
                return await _read(response, MAX_BODY_BYTES)
            finally:
                await response.close()

        return await self._call(attempt)

    async def _call(self, attempt: Callable[["Transport"], Coroutine[Any, Any, T]]) -> T:
        http, settings = self._transport or self._connect(), self.settings
        deadline = time.monotonic() + settings.timeout_seconds
        tries = 0
        while True:
            try:
                return await within(deadline - time.monotonic(), attempt(http), settings.stall_seconds)
            except Transient as error:
                failure = error
            except ModelError as error:
                raise self._explain(error) from None
            except Stalled:
                failure = Transient(f"it was silent for `stall_seconds` ({settings.stall_seconds:g})")
            except Overdue:
                late = f"no whole answer within `timeout_seconds` ({settings.timeout_seconds:g})"
                raise self._explain(ModelError(late)) from None
            except self._failures as error:
                failure = Transient(f"the connection failed ({type(error).__name__}): {error}")
            wait = failure.wait
            if wait is None or not wait >= 0:
                wait = FIRST_WAIT_SECONDS * 2 ** min(tries, 4) * random.uniform(0.75, 1)
            tries += 1
            if tries > settings.retries or time.monotonic() + wait >= deadline:
                raise self._explain(failure)
            await asyncio.sleep(wait)

    def _connect(self) -> "Transport":
        from .transport import FAILURES, Transport

        self._failures = FAILURES
        try:
            self._transport = Transport(self.settings)
        except (ValueError, *FAILURES):
            problem = "`base_url`, `proxy`, `api_key` or `headers` is malformed; check for stray characters"
            problem += ", and that a proxy is http:// or https://" if self.settings.proxy else ""
            raise self._explain(ModelError(problem)) from None
        return self._transport

    def _parse(self, body: bytes, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=shape)
        except (ValueError, msgspec.DecodeError) as error:
            raise self._explain(ModelError(f"its answer cannot be read; check `base_url`: {error}")) from None

    def _explain(self, error: ModelError) -> ModelError:
        """The error as the operator gets it: naming the provider, short, and with no key."""
        secrets = Secrets()
        secrets.learn(self.settings)
        message = re.sub(r"://[^/\s]*@", "://***@", secrets.scrub(str(error)))  # a proxy's refusal quotes its URL
        told = ModelError(f"providers.{self.name}: {message[:MAX_MESSAGE_CHARS]}", error.kind, window=error.window)
        told.status = error.status
        return told


def _encode(body: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, ValueError) as error:
        raise ModelError(f"the request is not JSON: {error}") from None


async def _refusal(response: "Response") -> ModelError:
    try:
        body = await _read(response, MAX_REFUSAL_BYTES, cut=True)
    finally:
        await response.close()
    error = refusal(response.status, body, lambda name: response.headers.get(name, ""))
    error.status = response.status
    return error


async def _read(response: "Response", limit: int, *, cut: bool = False) -> bytes:
    body = bytearray()
    while data := await response.read():
        body += data
        if len(body) > limit:
            if cut:
                break
            raise ModelError("the answer is too large")
    return bytes(body)

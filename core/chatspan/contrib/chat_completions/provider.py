"""One attempt at each call to an OpenAI-compatible server."""

import asyncio
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from pydantic import Field

from chatspan.sdk import BaseUrl, File, Secret
from chatspan.sdk.models import AnswerStream, Completion, ModelError, ModelRequest, Provider, ProviderSettings

from .encoding import chat_body
from .failures import refusal
from .stream import MAX_EVENT_BYTES, AnswerReader

if TYPE_CHECKING:
    from .transport import Response, Transport

T = TypeVar("T")
LINGER_SECONDS = 0.25
USAGE_SECONDS = 5
MAX_BODY_BYTES = 50 << 20
MAX_REFUSAL_BYTES = 16 << 10


class ChatSettings(ProviderSettings):
    """A model server. These are the keys of `api = "chat"`; another provider may add its own."""

    base_url: BaseUrl = Field(default="https://api.openai.com/v1", description="The URL before `/chat/completions`.")
    api_key: Secret | None = Field(default=None, description="Sent as a bearer token.")


class _Transcript(msgspec.Struct):
    text: str


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class ChatCompletions(Provider):
    settings: ChatSettings

    def __init__(self, settings: ChatSettings) -> None:
        super().__init__(settings)
        self._wait_after_finish = min(USAGE_SECONDS, settings.stall_seconds / 2, settings.timeout_seconds / 2)
        """Shorter than the gateway's own limits, which would throw a finished answer away."""
        self._transport: Transport | None = None
        self._network_failures: tuple[type[Exception], ...] = ()
        self._refused_keys: set[tuple[str, str]] = set()

    async def complete(self, request: ModelRequest, stream: AnswerStream) -> Completion:
        http = self._transport or self._connect()
        reader = AnswerReader(stream)
        try:
            response = await self._open_chat(http, chat_body(request))
            try:
                stream.alive()
                await self._read_answer(response, reader, stream)
            finally:
                response.close()
        except self._network_failures as error:
            raise _connection_failed(error) from None
        return reader.completion(response.headers.get("x-request-id"))

    async def transcribe(self, model: str, file: File) -> str:
        http = self._transport or self._connect()
        body = await self._fetch(http.upload("audio/transcriptions", model, file))
        return _parse(body, _Transcript).text.strip()

    async def speak(self, model: str, voice: str, text: str) -> bytes:
        http = self._transport or self._connect()
        body = {"model": model, "voice": voice, "input": text, "response_format": "opus"}
        return await self._fetch(http.request("POST", "audio/speech", body))

    async def list_models(self) -> list[str]:
        http = self._transport or self._connect()
        body = await self._fetch(http.request("GET", "models"))
        return [model.id for model in _parse(body, _Models).data]

    async def close(self) -> None:
        transport = self._transport
        self._transport = None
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
            response = await http.chat(_encode(body))
            if response.status == 200:
                return response
            error = await _refusal(response)
            if error.may_pass or error.kind == "overflow":
                raise error
            if "max_tokens" in body and "max_completion_tokens" in str(error):
                self._refused_keys.add((model, "max_tokens"))
            elif "stream_options" in body and "stream_options" in str(error):
                self._refused_keys.add((model, "stream_options"))
            else:
                raise error

    async def _read_answer(self, response: "Response", reader: AnswerReader, stream: AnswerStream) -> None:
        content_type = response.headers.get("content-type", "")
        if content_type.startswith("text/html"):
            raise ModelError("it answered with a web page; check `base_url`, which often ends in /v1")
        if content_type.startswith("application/json"):
            # The server has ignored `stream`, or has given its events the wrong content type.
            body = await _read(response, MAX_EVENT_BYTES, stream=stream)
            if body.startswith(b"data:"):
                reader.feed(body + b"\n")
            else:
                reader.event(body)
            return
        try:
            while not reader.done:
                if reader.finish_reason:
                    # The usage may follow, or more text, or silence.
                    async with asyncio.timeout(self._wait_after_finish):
                        data = await response.read()
                else:
                    data = await response.read()
                stream.alive()
                reader.feed(data or b"\n")
                if not data:
                    return
            # A connection is reused only if it was read to its end, which some servers never send.
            if not response.is_read():
                async with asyncio.timeout(min(LINGER_SECONDS, self._wait_after_finish)):
                    await response.read()
        except self._network_failures:  # `TimeoutError` is among them, as an `OSError`
            if not (reader.done or reader.finish_reason):
                raise

    async def _fetch(self, request: Awaitable["Response"]) -> bytes:
        try:
            response = await request
            if response.status != 200:
                raise await _refusal(response)
            try:
                return await _read(response, MAX_BODY_BYTES)
            finally:
                response.close()
        except self._network_failures as error:
            raise _connection_failed(error) from None

    def _connect(self) -> "Transport":
        # This module is imported whenever the settings are read, and aiohttp is slow to import.
        from .transport import FAILURES, Transport

        self._network_failures = FAILURES
        try:
            self._transport = Transport(self.settings.base_url, self.settings)
        except (ValueError, *FAILURES):
            problem = "`base_url`, `proxy`, `api_key` or `headers` is malformed; check for stray characters"
            raise ModelError(problem) from None
        return self._transport


def _connection_failed(error: Exception) -> ModelError:
    return ModelError(f"the connection failed ({type(error).__name__}): {error}", may_pass=True)


def _encode(body: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, ValueError) as error:
        raise ModelError(f"the request is not JSON: {error}") from None


def _parse(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, msgspec.DecodeError) as error:
        raise ModelError(f"its answer cannot be read; check `base_url`: {error}") from None


async def _refusal(response: "Response") -> ModelError:
    try:
        body = await _read(response, MAX_REFUSAL_BYTES, cut=True)
    finally:
        response.close()
    error = refusal(response.status, body, lambda name: response.headers.get(name, ""))
    error.status = response.status
    return error


async def _read(response: "Response", limit: int, *, cut: bool = False, stream: AnswerStream | None = None) -> bytes:
    """The whole body. Past `limit` it is cut, or else refused."""
    body = bytearray()
    while data := await response.read():
        if stream:
            stream.alive()
        body += data
        if len(body) > limit:
            if cut:
                break
            raise ModelError("the answer is too large")
    return bytes(body)

"""A strict stand-in for an OpenAI-compatible server."""

import asyncio
import inspect
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import web

from ._server import FakeServer

_REQUEST_KEYS = frozenset(
    "model messages stream stream_options tools tool_choice parallel_tool_calls temperature top_p max_tokens "  # noqa: SIM905
    "max_completion_tokens stop seed user frequency_penalty presence_penalty response_format reasoning_effort".split()
)
_MESSAGE_KEYS = {
    "system": {"role", "content"},
    "user": {"role", "content"},
    "assistant": {"role", "content", "tool_calls", "reasoning", "reasoning_content"},
    "tool": {"role", "content", "tool_call_id"},
}


class ChatRequest(dict[str, Any]):
    """A request's JSON body."""

    @property
    def prompt(self) -> str:
        """The text of the last message, whether that is the user's or a tool's."""
        content = self["messages"][-1]["content"]
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.get("tools", ())]


@dataclass
class ToolUse:
    """A tool call. Text in place of `params` is sent as it is, so it may be malformed."""

    name: str
    params: Mapping[str, Any] | str = field(default_factory=dict)
    id: str | None = None


@dataclass
class Reasoning:
    text: str
    key: str = "reasoning_content"


@dataclass
class Finish:
    """Ends an answer for another reason than the natural one."""

    reason: str = "length"


@dataclass
class Cut:
    """Ends the stream with no end to the answer: `cleanly`, or by dropping the connection."""

    cleanly: bool = True


@dataclass
class Failure:
    """An HTTP error. After other pieces of an answer, it is an error inside the stream."""

    status: int = 500
    message: str = "The server had an error."
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


class Held:
    """An answer, or the rest of one, that waits for `release()`. `reached` is set once a call waits here."""

    def __init__(self, *pieces: Any) -> None:
        self.pieces = pieces
        self.reached = asyncio.Event()
        self.released = asyncio.Event()

    def release(self) -> None:
        self.released.set()


class FakeModel(FakeServer):
    """Gives the scripted answers in order, and then `answer`, which by default echoes the last message.

    An answer is a piece, a list of pieces, or a function (plain or async) from the `ChatRequest` to either.
    A piece is text (one chunk), `ToolUse`, `Reasoning`, `Finish`, `Cut`, `Failure`, `Held`, or bytes, which
    are written to the stream as they are. Four characters count as a token.
    """

    def __init__(
        self,
        answer: Callable[[ChatRequest], Any] = lambda request: request.prompt,
        *,
        api_key: str | None = None,
        delay: float = 0,
        context_window: int | None = None,
        models: Sequence[str] = ("fake-model",),
        record: bool = True,
    ) -> None:
        super().__init__()
        self.answer = answer
        self.api_key = api_key
        self.delay = delay
        self.context_window = context_window
        self.models = models
        self.requests: list[ChatRequest] = []
        """Every chat request, unless `record` is off."""
        self.violations: list[str] = []
        """Why requests were refused as invalid."""
        self.transcript = "This is a voice message."
        self.transcribed: list[bytes] = []
        self.spoken: list[str] = []
        self._record = record
        self._script: deque[Any] = deque()
        self._ids = itertools.count(1)

    @property
    def base_url(self) -> str:
        return f"{self.url}/v1"

    def script(self, *answers: Any) -> None:
        """Queue one answer for each coming request."""
        self._script.extend(answers)

    def add_routes(self, router: web.UrlDispatcher) -> None:
        router.add_post("/v1/chat/completions", self._chat)
        router.add_post("/v1/audio/transcriptions", self._transcribe)
        router.add_post("/v1/audio/speech", self._speak)
        router.add_get("/v1/models", self._list)

    def _check_key(self, http: web.Request) -> None:
        given = http.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.api_key and given != self.api_key:
            failure = Failure(401, f"Incorrect API key provided: {given}", "invalid_api_key")
            raise web.HTTPUnauthorized(text=_error(failure).decode(), content_type="application/json")

    async def _list(self, http: web.Request) -> web.Response:
        self._check_key(http)
        return web.json_response({"data": [{"id": name, "object": "model"} for name in self.models]})

    async def _transcribe(self, http: web.Request) -> web.Response:
        self._check_key(http)
        form = await http.post()
        file = form.get("file")
        if not (form.get("model") and isinstance(file, web.FileField)):
            return _refuse(Failure(400, "`model` and `file` are required."))
        with file.file:
            self.transcribed.append(file.file.read())
        self.changed()
        return web.json_response({"text": self.transcript})

    async def _speak(self, http: web.Request) -> web.Response:
        self._check_key(http)
        body = await http.json()
        if not (body.get("model") and body.get("voice") and 0 < len(body.get("input", "")) <= 4096):
            return _refuse(Failure(400, "`model`, `voice` and an `input` of 1 to 4096 characters are required."))
        self.spoken.append(body["input"])
        self.changed()
        magic = b"OggS" if body.get("response_format") == "opus" else b"ID3"
        return web.Response(body=magic + body["input"].encode(), content_type="audio/ogg")

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        self._check_key(http)
        request = ChatRequest(msgspec.json.decode(await http.read()))
        if self._record:
            self.requests.append(request)
            self.changed()
        if problem := next(_violations(request), None):
            self.violations.append(problem)
            return _refuse(Failure(400, problem))
        tokens = sum(len(m["content"] or "") // 4 + 4 for m in request["messages"])
        if self.context_window and tokens > self.context_window:
            message = f"This model's maximum context length is {self.context_window} tokens."
            return _refuse(Failure(400, message, "context_length_exceeded"))
        if self.delay:
            await asyncio.sleep(self.delay)
        return await self._respond(http, request, tokens)

    async def _respond(self, http: web.Request, request: ChatRequest, tokens: int) -> web.StreamResponse:
        streamed = request.get("stream")
        headers = {"Content-Type": "text/event-stream", "X-Request-Id": f"req_{next(self._ids)}"}
        response = web.StreamResponse(headers=headers)
        pieces = deque([self._script.popleft() if self._script else self.answer])
        out: list[bytes] = []
        text: list[str] = []
        calls: list[dict[str, Any]] = []
        finish = None

        async def flush() -> None:
            if out and streamed:
                await response.prepare(http)
                await response.write(b"".join(out))
                out.clear()

        while pieces:
            match piece := pieces.popleft():
                case str():
                    text.append(piece)
                    out.append(_chunk({"content": piece}))
                case list() | tuple():
                    pieces.extendleft(reversed(piece))
                case bytes():
                    out.append(piece)
                    await flush()
                case Reasoning():
                    out.append(_chunk({piece.key: piece.text}))
                case ToolUse():
                    calls.append(self._call(piece))
                    out += _fragments(len(calls) - 1, calls[-1])
                case Finish():
                    finish = piece.reason
                case Held():
                    await flush()
                    piece.reached.set()
                    await piece.released.wait()
                    pieces.appendleft(piece.pieces)
                case Failure() if not (streamed and (out or response.prepared)):
                    return _refuse(piece)
                case Failure():
                    out.append(b"data: %b\n\n" % _error(piece))
                    pieces.appendleft(Cut())
                case Cut():
                    out.append(b"")  # the headers go out even if nothing else has
                    await flush()
                    if not piece.cleanly and http.transport:
                        http.transport.close()
                    return response
                case _:
                    made = piece(request)
                    pieces.appendleft(await made if inspect.isawaitable(made) else made)

        finish = finish or ("tool_calls" if calls else "stop")
        written = sum(map(len, text)) // 4 + 1
        usage = {"prompt_tokens": tokens, "completion_tokens": written, "total_tokens": tokens + written}
        if not streamed:
            message = {"role": "assistant", "content": "".join(text), "tool_calls": calls or None}
            choice = {"index": 0, "message": message, "finish_reason": finish}
            return web.json_response(_envelope("chat.completion", [choice], usage))
        out.append(_chunk({}, finish))
        if request.get("stream_options", {}).get("include_usage"):
            out.append(_event([], usage))
        out.append(b"data: [DONE]\n\n")
        if not response.prepared:
            return web.Response(body=b"".join(out), headers=headers)
        await flush()
        return response

    def _call(self, use: ToolUse) -> dict[str, Any]:
        arguments = use.params if isinstance(use.params, str) else msgspec.json.encode(use.params).decode()
        function = {"name": use.name, "arguments": arguments}
        return {"id": use.id or f"call_{next(self._ids)}", "type": "function", "function": function}


def _violations(request: ChatRequest) -> Iterator[str]:
    if unknown := request.keys() - _REQUEST_KEYS:
        yield f"Unrecognized request argument: {min(unknown)}"
    if not (request.get("model") and request.get("messages")):
        yield "`model` and `messages` are required."
    if not request.get("tools") and ("tools" in request or "tool_choice" in request):
        yield "`tools` must not be empty, and `tool_choice` needs it."
    names = request.tool_names
    if len(set(names)) < len(names) or not all(re.fullmatch(r"[\w-]{1,64}", n, re.ASCII) for n in names):
        yield f"Tool names must be valid and unique: {names}"
    waiting: set[str] = set()
    for message in request["messages"]:
        role = message.get("role")
        if not message.keys() <= _MESSAGE_KEYS.get(role, set()):
            yield f"Unknown role or key in a message: {role}, {sorted(message)}"
        if message.setdefault("content", None) is None and not message.get("tool_calls"):
            yield "A message needs `content` or `tool_calls`."
        if role == "tool":
            if message.get("tool_call_id") not in waiting:
                yield "A tool message must answer a call of the assistant message before it."
            waiting.remove(message["tool_call_id"])
        elif waiting:
            break
        elif "tool_calls" in message:
            waiting = {call["id"] for call in message["tool_calls"]}
    if waiting:
        yield f"These tool calls have no result: {sorted(waiting)}"


def _fragments(index: int, call: dict[str, Any]) -> list[bytes]:
    name, arguments = call["function"].values()
    half = len(arguments) // 2
    first = {**call, "function": {"name": name, "arguments": arguments[:half]}}
    second = {"function": {"arguments": arguments[half:]}}
    return [_chunk({"tool_calls": [{"index": index, **fragment}]}) for fragment in (first, second)]


def _envelope(kind: str, choices: list[Any], usage: Any) -> dict[str, Any]:
    return {"id": "c", "object": kind, "created": 1, "model": "fake", "choices": choices, "usage": usage}


def _event(choices: list[Any], usage: Any = None) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(_envelope("chat.completion.chunk", choices, usage))


def _chunk(delta: dict[str, Any], finish: str | None = None) -> bytes:
    return _event([{"index": 0, "delta": delta, "finish_reason": finish}])


def _error(failure: Failure) -> bytes:
    return msgspec.json.encode({"error": {"message": failure.message, "code": failure.code}})


def _refuse(failure: Failure) -> web.Response:
    return web.Response(
        status=failure.status, body=_error(failure), headers=failure.headers, content_type="application/json"
    )

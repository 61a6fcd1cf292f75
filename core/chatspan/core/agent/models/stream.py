"""Reading one streamed answer."""

import secrets
from collections.abc import Callable
from typing import Any

import msgspec

from chatspan.sdk import ToolRequest, Usage

from .failures import Transient, refusal
from .request import Completion, ModelError, ModelRequest
from .thinking import VisibleText

MAX_STREAM_BYTES = 128 << 20
MAX_EVENT_BYTES = 8 << 20
MAX_ANSWER_CHARS = 4 << 20
MAX_TOOL_CALLS = 128


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Fragment(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _TextPart(msgspec.Struct, gc=False):
    text: str = ""


class _Delta(msgspec.Struct, gc=False):
    content: str | list[_TextPart] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Fragment] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None  # from a server that ignores `stream`
    finish_reason: str | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Call(msgspec.Struct):
    id: str | None
    name: str = ""
    arguments: list[str] = []


_decode = msgspec.json.Decoder(_Chunk).decode


class Answer:
    """Is fed a response's bytes, and builds the completion."""

    def __init__(self, text: VisibleText, on_raw: Callable[[str], None] | None) -> None:
        self.text = text
        self.done = False
        self.finish_reason: str | None = None
        self._on_raw = on_raw
        self._line = bytearray()
        self._bytes = self._chars = 0
        self._usage: Usage | None = None
        self._calls: list[_Call] = []
        self._call_at: dict[int | None, _Call] = {}
        self._thoughts: dict[str, list[str]] = {}
        self._signature: Any = None

    def feed(self, data: bytes) -> None:
        self._bytes += len(data)
        *lines, rest = data.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        for line in lines:
            if line.startswith(b"data:"):
                self.event(line[5:].strip())
            elif line.startswith(b"error:"):
                raise refusal(200, line[6:])
        if self._bytes > MAX_STREAM_BYTES or len(self._line) > MAX_EVENT_BYTES or self._chars > MAX_ANSWER_CHARS:
            raise ModelError("the answer is too large")

    def event(self, data: bytes) -> None:
        if not data or self.done:
            return
        if self._on_raw:
            self._on_raw(data.decode(errors="replace"))
        if data == b"[DONE]":
            self.done = True
            return
        try:
            chunk = _decode(data)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise Transient(f"the stream was cut or is malformed: {error}") from None
        if chunk.error:
            raise refusal(200, data)
        if chunk.usage:
            self._usage = Usage(chunk.usage.prompt_tokens or 0, chunk.usage.completion_tokens or 0)
        if chunk.choices:
            choice = chunk.choices[0]
            if delta := choice.delta or choice.message:
                self._take(delta)
            self.finish_reason = choice.finish_reason or self.finish_reason

    def completion(self, request: ModelRequest, request_id: str | None) -> Completion:
        reason = self.finish_reason
        if not (reason or self.done) or reason in ("error", "abort", "insufficient_system_resource"):
            raise Transient("the stream was cut before the answer's end")
        if reason == "content_filter":
            raise ModelError("the provider's content filter stopped the answer")
        truncated = reason == "length"
        text = self.text.finish(truncated=truncated, calls_tools=bool(self._calls))
        opening = self.text.opening
        if truncated or not self._calls:
            return Completion(text, (), self._usage, truncated, request_id=request_id, opening=opening)
        reasoning: dict[str, Any] = {key: "".join(pieces) for key, pieces in self._thoughts.items()}
        if self._signature:
            reasoning["extra_content"] = self._signature
        return Completion(text, self._requests(request), self._usage, False, reasoning, request_id, opening)

    def _take(self, delta: _Delta) -> None:
        if thought := delta.reasoning_content or delta.reasoning:
            self._chars += len(thought)
            key = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._thoughts.setdefault(key, []).append(thought)
            self.text.thoughts_come_apart()
        if text := delta.content or delta.refusal:
            if not isinstance(text, str):
                text = "".join(part.text for part in text)
            self._chars += len(text)
            self.text.feed(text)
        for fragment in delta.tool_calls or ():
            self._join(fragment)

    def _join(self, fragment: _Fragment) -> None:
        """Some servers omit `index` or always send 0, so a new id, or a second name, starts a new call."""
        function = fragment.function or _Function()
        call = self._call_at.get(fragment.index)
        if call is None or (
            call.id not in (None, fragment.id) if fragment.id else function.name and call.name and not call.id
        ):
            if len(self._calls) == MAX_TOOL_CALLS:
                raise ModelError(f"the answer has more than {MAX_TOOL_CALLS} tool calls")
            self._calls.append(call := _Call(None))
        self._call_at[fragment.index] = self._call_at[None] = call
        call.id = call.id or fragment.id or None
        call.name = call.name or function.name or ""
        self._signature = self._signature or fragment.extra_content
        if (piece := function.arguments) is not None:
            call.arguments.append(piece if isinstance(piece, str) else msgspec.json.encode(piece).decode())
            self._chars += len(call.arguments[-1])

    def _requests(self, request: ModelRequest) -> tuple[ToolRequest, ...]:
        """Results and the journal go by a call's id, so one that is missing or used in this turn is replaced."""
        used = {call.id for message in request.turn for call in message.tool_calls}
        requests = []
        for call in self._calls:
            call_id = call.id if call.id and call.id not in used else f"call_{secrets.token_hex(12)}"
            used.add(call_id)
            requests.append(ToolRequest(call_id, call.name, "".join(call.arguments).strip() or "{}"))
        return tuple(requests)

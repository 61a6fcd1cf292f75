"""Reading one streamed answer."""

from typing import Any

import msgspec

from chatspan.sdk import ToolRequest, Usage
from chatspan.sdk.models import AnswerStream, Completion, ModelError

from .failures import refusal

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


class AnswerReader:
    """Is fed a response's bytes, and builds the completion."""

    def __init__(self, stream: AnswerStream) -> None:
        self.done = False
        self.finish_reason: str | None = None
        self._stream = stream
        self._text: list[str] = []
        self._line = bytearray()
        self._bytes = 0
        self._chars = 0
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
        self._stream.raw(data)
        if data == b"[DONE]":
            self.done = True
            return
        try:
            chunk = _decode(data)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ModelError(f"the stream was cut or is malformed: {error}", may_pass=True) from None
        if chunk.error:
            raise refusal(200, data)
        if chunk.usage:
            self._usage = Usage(chunk.usage.prompt_tokens or 0, chunk.usage.completion_tokens or 0)
        if chunk.choices:
            choice = chunk.choices[0]
            if delta := choice.delta or choice.message:
                self._take(delta)
            self.finish_reason = choice.finish_reason or self.finish_reason

    def completion(self, request_id: str | None) -> Completion:
        reason = self.finish_reason
        if not (reason or self.done) or reason in ("error", "abort", "insufficient_system_resource"):
            raise ModelError("the stream was cut before the answer's end", may_pass=True)
        if reason == "content_filter":
            raise ModelError("the provider's content filter stopped the answer")
        text = "".join(self._text)
        truncated = reason == "length"
        if not self._calls:
            return Completion(text, (), self._usage, truncated, request_id=request_id)
        calls = tuple(
            ToolRequest(call.id or "", call.name, "".join(call.arguments).strip() or "{}") for call in self._calls
        )
        reasoning: dict[str, Any] = {key: "".join(pieces) for key, pieces in self._thoughts.items()}
        if self._signature:
            reasoning["extra_content"] = self._signature
        return Completion(text, calls, self._usage, truncated, reasoning, request_id)

    def _take(self, delta: _Delta) -> None:
        if thought := delta.reasoning_content or delta.reasoning:
            self._chars += len(thought)
            key = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._thoughts.setdefault(key, []).append(thought)
            self._stream.thinking()
        if text := delta.content or delta.refusal:
            if not isinstance(text, str):
                text = "".join(part.text for part in text)
            self._chars += len(text)
            self._text.append(text)
            self._stream.text(text)
        for fragment in delta.tool_calls or ():
            self._join(fragment)

    def _join(self, fragment: _Fragment) -> None:
        """Add a fragment to the tool call that it belongs to."""
        function = fragment.function or _Function()
        call = self._call_at.get(fragment.index)
        if call is None or _starts_another(call, fragment.id, function.name):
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


def _starts_another(call: _Call, call_id: str | None, name: str | None) -> bool:
    """Some servers omit `index` or always send 0, so a new id, or a second name, starts a new call."""
    if call_id:
        return call.id not in (None, call_id)
    return bool(name and call.name and not call.id)

"""A request as the chat completions API takes it, valid whatever happened to the history."""

import base64
import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import msgspec

from chatspan.sdk import File, Message, ToolRequest
from chatspan.sdk.models import ModelRequest

NO_RESULT = "This call was interrupted, and left no result."


class _WireMessage(msgspec.Struct, gc=False):
    role: str
    content: Any


def chat_body(request: ModelRequest) -> dict[str, Any]:
    body = {
        "stream_options": {"include_usage": True},
        **request.options,
        "model": request.model,
        "messages": _messages(request),
        "stream": True,
    }
    if request.tools:
        body["tools"] = [
            {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
            for t in request.tools
        ]
    elif request.options:  # servers refuse these without tools
        body.pop("tool_choice", None)
        body.pop("parallel_tool_calls", None)
    return body


def _messages(request: ModelRequest) -> list[Any]:
    """Roles alternate, as many chat templates demand, and every tool call has exactly one result."""
    wire: list[Any] = [_WireMessage("system", request.system_prompt)] if request.system_prompt else []
    unanswered: dict[str, dict[str, Any]] = {}
    prompt = request.turn[0] if request.images else None
    with_images: _WireMessage | None = None
    last: _WireMessage | None = None  # the latest plain message, which the next one of its role is joined to
    for message in chain(request.history, request.turn):
        role = message.role
        if role == "tool":
            if result := unanswered.pop(message.tool_call_id or "", None):
                result["content"] = message.content
            continue
        if message.tool_calls:
            calls = _calls(message, request.reasoning.get(message.tool_calls[0].id, {}))
            if last and last.role == "assistant":
                calls["content"] = f"{wire.pop().content}\n\n{message.content}".strip()
            unanswered = {
                call.id: {"role": "tool", "tool_call_id": call.id, "content": NO_RESULT} for call in message.tool_calls
            }
            wire += (calls, *unanswered.values())
            last = None
        elif last and last.role == role:
            last.content += f"\n\n{message.content}"
        elif message.content or role == "user":
            last = _WireMessage(role, message.content)
            wire.append(last)
        if message is prompt:
            with_images = last
    if with_images:
        with_images.content = [{"type": "text", "text": with_images.content}, *map(_image, request.images)]
    return wire


def _calls(message: Message, reasoning: Mapping[str, Any]) -> dict[str, Any]:
    calls = [_call(call) for call in message.tool_calls]
    wire = {**reasoning, "role": "assistant", "content": message.content or None, "tool_calls": calls}
    if signature := wire.pop("extra_content", None):
        calls[0]["extra_content"] = signature
    return wire


def _call(call: ToolRequest) -> dict[str, Any]:
    """Servers refuse a history that repeats their own model's malformed name or arguments."""
    arguments = call.arguments
    try:
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        arguments = "{}"
    name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "_"
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _image(file: File) -> dict[str, Any]:
    url = file.url or f"data:{file.mime_type};base64,{base64.b64encode(file.data or b'').decode()}"
    return {"type": "image_url", "image_url": {"url": url}}

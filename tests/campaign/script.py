"""What users write, and what the model answers. Every word of a reply is a mark that can be counted."""

import asyncio
import re
from collections import Counter

from chatspan.testing.model import Cut, Failure, Held, ToolUse

# A tag is the platform, the chat, the message's number there and its kind: "t12-7-long".
TAG = re.compile(r"\b[td]\d+-\d+-[a-z]+\b")
MARK = re.compile(rf"({TAG.pattern})/(\d+);")
KINDS = {"plain": 77, "tool": 10, "long": 4, "streamed": 4, "saga": 2, "overrun": 1, "taskgroup": 1, "anyio": 1}
"""With their shares. A saga calls a tool, and is long and streamed. The last three make a handler overrun."""
_FILLER = " word" * 60


def marks_of(tag):
    """What must show in the chat for this message, in order."""
    count = {"long": 30, "streamed": 4, "saga": 30}.get(tag.rpartition("-")[2], 1)
    return [(tag, number) for number in range(count)]


def calls_a_tool(tag):
    return tag.endswith(("-tool", "-saga"))


class Author:
    """The fake model's answers. It fails at most once for a message, which the gateway's retries must hide."""

    def __init__(self, random):
        self._random = random
        self._spoilt = set()
        self.fault_share = 0
        self.faults = Counter()
        self.on_request = lambda: None

    def __call__(self, request):
        self.on_request()
        prompt = next(each["content"] for each in reversed(request["messages"]) if each["role"] == "user")
        tags = TAG.findall(prompt)
        if request["messages"][-1]["role"] == "user" and any(map(calls_a_tool, tags)):
            pieces = [ToolUse("act", {"tag": tag}) for tag in tags if calls_a_tool(tag)]
        else:
            pieces = [piece for tag in tags for piece in _reply(tag)]
        if self._random.random() < self.fault_share and tags[0] not in self._spoilt:
            self._spoilt.add(tags[0])
            name, fault = self._random.choice(
                [("stall", Held()), ("cut stream", Cut()), ("dropped stream", Cut(False)), ("500", Failure())]
            )
            self.faults[f"model: {name}"] += 1
            return [*pieces[: len(pieces) // 2], fault]
        return pieces


def _reply(tag):
    marks = marks_of(tag)
    for _, number in marks:
        yield f"{tag}/{number};{_FILLER if len(marks) > 4 else ''}\n\n"
        if tag.endswith("-streamed") or (tag.endswith("-saga") and number % 10 == 9):
            yield from _pause(0.15 if tag.endswith("-streamed") else 0.6)


def _pause(seconds):
    async def wait(request):
        await asyncio.sleep(seconds)
        return []

    return b"", wait  # bytes make the server flush what it has

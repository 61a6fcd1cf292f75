"""Your own agent, with no model: it streams its reply, reads the history and calls a tool through the hooks."""

import re
from collections.abc import AsyncIterator

from chatspan.sdk import Turn


async def agent(turn: Turn) -> AsyncIterator[str]:
    if not any(message.role == "assistant" for message in turn.messages):
        yield "Welcome. "
    if asked := re.search(r"refund (\d+) of order (\w+)", turn.prompt, re.IGNORECASE):
        result = await turn.call_tool("refund", {"amount": float(asked[1]), "order": asked[2]})
        yield f"That did not work: {result.content}" if result.is_error else result.content
    else:
        yield 'Write, for example, "refund 20 of order A7".'

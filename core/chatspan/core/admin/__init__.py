"""What an operator sees and does: operations over a store, which the commands, the API and the page share.

An operation that cannot be done raises `ValueError`, with a sentence for the operator. Reads share the
gateway's one connection, so each query uses an index or a bounded range of ids.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import msgspec
from pydantic import Field

from chatspan.core.base.trace import Step

T = TypeVar("T")

WAIT_SECONDS = 5
MAX_LIMIT = 1000
Limit = Annotated[int, Field(ge=1, le=MAX_LIMIT)]


class NotFound(ValueError):
    """What an operation names does not exist."""


class Done(msgspec.Struct):
    """The answer of an operation that changes something: a sentence for the operator."""

    message: str


async def wait_for_gateway(look: Callable[[], Awaitable[T]]) -> T:
    """Look at the store until the answer is true, or time is up. A command hears from a gateway in no other way."""
    began = time.monotonic()
    while True:
        answer = await look()
        waited = time.monotonic() - began
        if answer or waited >= WAIT_SECONDS:
            return answer
        await asyncio.sleep(0.01 + waited / 20)


def row_id(text: str) -> int:
    """Ids pass 2^53, so they travel as text. What is no id becomes one that no row has."""
    text = text.strip()
    return int(text) if text.isdecimal() and len(text) <= 19 and int(text) < 1 << 63 else -1


def steps_of(trace: bytes | None) -> list[Step]:
    return msgspec.json.decode(trace or b"[]", type=list[Step])

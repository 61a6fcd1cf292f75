"""Calling a model of which it is not yet known whether its text begins inside a thought.

A thought reads like an answer until its closing tag comes. So where the difference matters before that, a trivial
question is put to the model as well, and its whole answer decides. That happens about once in a store's life.
"""

import asyncio
import re
from collections.abc import Callable

from chatspan.sdk import Message, Usage
from chatspan.sdk._thinking import Opening
from chatspan.sdk.models import ModelError, ModelRequest

from .client import Answer, ModelClient

PROBE_AFTER_SECONDS = 0.2
"""An answer that is finished sooner needs no preview."""
_PROBE = Message("user", "Reply with one word: ok")
_PROBE_TOKENS = 2000
_REASONING_NAME = re.compile(
    r"think|reason|deepseek|qwq|qwen-?3|glm|minimax|nemotron|exaone|(?<![a-z0-9])r1(?!\d)", re.IGNORECASE
)


class FirstAnswer:
    """In a direct chat, text streams at once, unless the model's name suggests that it reasons."""

    def __init__(
        self,
        provider: ModelClient,
        request: ModelRequest,
        on_text: Callable[[str | None], None] | None,
        *,
        direct: bool,
    ) -> None:
        self._provider = provider
        self._request = request
        self._on_text = on_text
        self._holding = not direct or bool(_REASONING_NAME.search(request.model))
        self._held: list[str] = []
        self._probe: asyncio.Task[None] | None = None
        self._probed: Opening | None = None
        self.probe_usage: Usage | None = None

    async def complete(self, on_raw: Callable[[str], None] | None) -> Answer:
        try:
            completion = await self._provider.complete(self._request, self._take if self._on_text else None, on_raw)
            if completion.opening:
                return completion
            if completion.truncated and completion.text:
                await (self._probe or self._ask(0))
                if self._probed != "answer":
                    completion = completion.replace(text="")
            elif completion.tool_calls and self._probed == "thought":
                completion = completion.replace(text="")
            return completion.replace(opening=self._probed)
        finally:
            if self._probe:
                self._probe.cancel()

    def _take(self, piece: str | None) -> None:
        assert self._on_text
        if not self._holding:
            self._on_text(piece)
        elif piece is None:
            self._held.clear()
        else:
            self._held.append(piece)
            self._probe = self._probe or asyncio.create_task(self._ask(PROBE_AFTER_SECONDS))

    async def _ask(self, delay: float) -> None:
        await asyncio.sleep(delay)
        options = self._request.options
        limits = {key: _PROBE_TOKENS for key in ("max_tokens", "max_completion_tokens") if key in options}
        probe = ModelRequest(self._request.model, "Be brief.", (), [_PROBE], options={**options, **limits})
        try:
            answer = await self._provider.complete(probe)
        except ModelError:
            return  # nothing is learnt, so the text stays held back
        self._probed = answer.opening
        self.probe_usage = answer.usage
        if answer.opening == "answer" and self._on_text and self._held:
            self._holding = False
            self._on_text("".join(self._held))

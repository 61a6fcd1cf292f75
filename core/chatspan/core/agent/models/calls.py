"""A run's model calls: which model, its budget, the fallback, the call hooks and the usage."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, Literal, Protocol

from chatspan.core.config import AgentSettings
from chatspan.core.plugins.scope import Scope
from chatspan.core.store.sessions import SessionRecord
from chatspan.sdk import Context, LlmInput, LlmOutput, ModelCallEnded, ModelCallStarted, UsageState, hooks, nearest
from chatspan.sdk.models import Completion, ModelError, ModelRequest

from .client import ModelClient
from .first_answer import FirstAnswer
from .traits import ModelTraits

log = logging.getLogger("chatspan")

DEFAULT_WINDOW = 128_000


class RawStream(Protocol):
    def writer(self, ctx: Context, call: Mapping[str, Any]) -> Callable[[str], None]:
        """What is given each event of one call's stream, as the server sent it."""


class ModelCalls:
    _calls = 0
    _input_tokens = 0
    _output_tokens = 0
    _context_tokens = 0
    """Those of the latest call, in and out."""
    _has_answered = False
    _has_fallen_back = False

    def __init__(
        self,
        scope: Scope,
        settings: AgentSettings,
        providers: Mapping[str, ModelClient],
        traits: ModelTraits,
        raw_stream: RawStream | None,
    ) -> None:
        self._scope = scope
        self._settings = settings
        self._providers = providers
        self._traits = traits
        self._raw_stream = raw_stream
        self.provider = settings.provider
        self.name = settings.model or ""
        self._set_budget()

    def choose(self, provider: str | None, model: str | None) -> None:
        if provider and provider not in self._providers:
            raise ModelError(f'there is no provider "{provider}". {nearest(provider, self._providers)}')
        self.provider = provider or self.provider
        self.name = model or self.name
        self._set_budget()

    @property
    def tokens_spent(self) -> int:
        return self._input_tokens + self._output_tokens

    def facts(self) -> dict[str, Any]:
        """What the model hooks say of the latest call."""
        facts = {"provider": self.provider, "model": self.name, "context_token_budget": self.budget}
        if self.budget < self._window:
            facts["context_window_source"] = "server" if self.budget == self._learnt else "agent"
            facts["context_window_reference_tokens"] = self._window
        return {"call_id": f"{self._scope.cause}-{self._calls}", **facts}

    def usage_state(self) -> UsageState | None:
        if not self._has_answered:
            return None
        return UsageState(
            self.provider, self.name, self._input_tokens, self._output_tokens, self._context_tokens, self.budget
        )

    def note_in(self, record: SessionRecord) -> None:
        if self._has_answered:
            record.provider = self.provider
            record.model = self.name
            record.context_tokens = self._context_tokens

    async def complete(
        self, request: ModelRequest, ctx: Context, on_text: Callable[[str | None], None] | None = None
    ) -> Completion:
        settings = self._settings
        try:
            return await self._call(request, ctx, on_text)
        except ModelError as error:
            if error.window:
                self._traits.windows[self.provider, self.name] = error.window
                self._set_budget()
            if (
                error.kind != "other"
                or self._has_fallen_back
                or not (settings.fallback_model or settings.fallback_provider)
            ):
                raise
            log.warning("%s has failed, so its fallback is called: %s", self.name, error)
        self._has_fallen_back = True
        self.choose(settings.fallback_provider or settings.provider, settings.fallback_model)
        if on_text:
            on_text(None)
        return await self.complete(request.replace(model=self.name), ctx, on_text)

    async def _call(
        self, request: ModelRequest, ctx: Context, on_text: Callable[[str | None], None] | None
    ) -> Completion:
        scope = self._scope
        self._calls += 1
        if hooks.llm_input in scope.handlers:
            prompt = request.turn[0].content
            messages = (*request.history, *request.turn[1:])
            seen = LlmInput(request.system_prompt, prompt, messages, self.provider, self.name)
            await scope.observe(hooks.llm_input, seen, ctx)
        if hooks.model_call_started in scope.handlers:
            await scope.observe(hooks.model_call_started, ModelCallStarted(**self.facts()), ctx)
        on_raw = self._raw_stream.writer(ctx, self.facts()) if self._raw_stream else None
        outcome: Literal["completed", "error", "cancelled"] = "cancelled"
        request_id = None
        verdict = None
        began = perf_counter()
        try:
            completion = await self._without_thoughts(request, ctx, on_text, on_raw)
            outcome = "completed"
            request_id = completion.request_id
            self._has_answered = True
        except ModelError as error:
            outcome = "error"
            verdict = f"error: {error.kind}"  # its message may quote the prompt
            raise
        finally:
            scope.trace.add("model", self.name, verdict or outcome, began)
            if hooks.model_call_ended in scope.handlers:
                digest = request_id and hashlib.sha256(request_id.encode()).hexdigest()[:16]
                duration_ms = (perf_counter() - began) * 1000
                ended = ModelCallEnded(
                    duration_ms=duration_ms, outcome=outcome, upstream_request_id_hash=digest, **self.facts()
                )
                await scope.observe(hooks.model_call_ended, ended, ctx)
        if usage := completion.usage:
            self._input_tokens += usage.input_tokens
            self._output_tokens += usage.output_tokens
            self._context_tokens = usage.input_tokens + usage.output_tokens
        if hooks.llm_output in scope.handlers:
            output = LlmOutput(texts=(completion.text,), usage=completion.usage, **self.facts())
            await scope.observe(hooks.llm_output, output, ctx)
        return completion

    async def _without_thoughts(
        self,
        request: ModelRequest,
        ctx: Context,
        on_text: Callable[[str | None], None] | None,
        on_raw: Callable[[str], None] | None,
    ) -> Completion:
        """Tell the provider how this model's text begins, and store what its answer shows of that."""
        opening = await self._traits.opening(self.provider, self.name)
        provider = self._providers[self.provider]
        if opening:
            completion = await provider.complete(request, on_text, on_raw, opening)
        else:
            first = FirstAnswer(provider, request, on_text, direct=ctx.chat is not None and ctx.chat.kind == "direct")
            completion = await first.complete(on_raw)
            if usage := first.probe_usage:
                self._input_tokens += usage.input_tokens
                self._output_tokens += usage.output_tokens
        if completion.opening and not (completion.opening == opening == "answer"):
            await self._traits.learn(self.provider, self.name, completion.opening)
        return completion

    def _set_budget(self) -> None:
        """The least of the provider's window, the one that its server has told of, and the agent's cap."""
        provider = self._providers.get(self.provider)
        self._window = window = provider.settings.context_window if provider else DEFAULT_WINDOW
        self._learnt = self._traits.windows.get((self.provider, self.name), window)
        self.budget = min(window, self._learnt, self._settings.context_tokens or window)

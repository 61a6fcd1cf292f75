"""A run's model calls: which model, its budget, the fallback, the call hooks and the usage."""

import hashlib
import logging
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

from chatspan.core.agent.history.recent import SessionRecord
from chatspan.core.config import AgentSettings
from chatspan.sdk import Context, LlmInput, LlmOutput, ModelCallEnded, ModelCallStarted, UsageState, hooks, nearest
from chatspan.sdk.models import Completion, ModelError, ModelRequest

from .first_answer import FirstAnswer

if TYPE_CHECKING:
    from chatspan.core.plugins.scope import Scope

log = logging.getLogger("chatspan")

DEFAULT_WINDOW = 128_000


class ModelCalls:
    def __init__(self, scope: "Scope", settings: AgentSettings) -> None:
        self._scope, self._settings = scope, settings
        self.provider, self.name = settings.provider, settings.model or ""
        self._calls = self._input = self._output = self._context = 0
        self._answered = self._fell_back = False
        self._set_budget()

    def choose(self, provider: str | None, model: str | None) -> None:
        providers = self._scope.setup.providers
        if provider and provider not in providers:
            raise ModelError(f'there is no provider "{provider}". {nearest(provider, providers)}')
        self.provider, self.name = provider or self.provider, model or self.name
        self._set_budget()

    @property
    def tokens_spent(self) -> int:
        return self._input + self._output

    def facts(self) -> dict[str, Any]:
        """What the model hooks say of the latest call."""
        facts = {"provider": self.provider, "model": self.name, "context_token_budget": self.budget}
        if self.budget < self._window:
            facts["context_window_source"] = "server" if self.budget == self._learnt else "agent"
            facts["context_window_reference_tokens"] = self._window
        return {"call_id": f"{self._scope.cause}-{self._calls}", **facts}

    def usage_state(self) -> UsageState | None:
        if not self._answered:
            return None
        return UsageState(self.provider, self.name, self._input, self._output, self._context, self.budget)

    def note_in(self, record: SessionRecord) -> None:
        if self._answered:
            record.provider, record.model, record.context_tokens = self.provider, self.name, self._context

    async def complete(
        self, request: ModelRequest, ctx: Context, on_text: Callable[[str | None], None] | None = None
    ) -> Completion:
        settings = self._settings
        try:
            return await self._call(request, ctx, on_text)
        except ModelError as error:
            if error.window:
                self._scope.runtime.learnt_windows[self.provider, self.name] = error.window
                self._set_budget()
            if error.kind != "other" or self._fell_back or not (settings.fallback_model or settings.fallback_provider):
                raise
            log.warning("%s has failed, so its fallback is called: %s", self.name, error)
        self._fell_back = True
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
            prompt, messages = request.turn[0].content, (*request.history, *request.turn[1:])
            seen = LlmInput(request.system_prompt, prompt, messages, self.provider, self.name)
            await scope.observe(hooks.llm_input, seen, ctx)
        if hooks.model_call_started in scope.handlers:
            await scope.observe(hooks.model_call_started, ModelCallStarted(**self.facts()), ctx)
        raw_stream = scope.runtime.raw_stream
        on_raw = raw_stream.writer(ctx, self.facts()) if raw_stream else None
        outcome: Literal["completed", "error", "cancelled"] = "cancelled"
        began, request_id, verdict = perf_counter(), None, None
        try:
            completion = await self._without_thoughts(request, ctx, on_text, on_raw)
            outcome, request_id, self._answered = "completed", completion.request_id, True
        except ModelError as error:
            outcome, verdict = "error", f"error: {error.kind}"  # its message may quote the prompt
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
            self._input += usage.input_tokens
            self._output += usage.output_tokens
            self._context = usage.input_tokens + usage.output_tokens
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
        traits = self._scope.runtime.model_traits
        opening = await traits.opening(self.provider, self.name)
        provider = self._scope.setup.providers[self.provider]
        if opening:
            completion = await provider.complete(request, on_text, on_raw, opening)
        else:
            first = FirstAnswer(provider, request, on_text, direct=ctx.chat is not None and ctx.chat.kind == "direct")
            completion = await first.complete(on_raw)
            if usage := first.probe_usage:
                self._input += usage.input_tokens
                self._output += usage.output_tokens
        if completion.opening:
            await traits.learn(self.provider, self.name, completion.opening)
        return completion

    def _set_budget(self) -> None:
        """The least of the provider's window, the one that its server has told of, and the agent's cap."""
        provider = self._scope.setup.config.providers.get(self.provider)
        self._window = window = provider.context_window if provider else DEFAULT_WINDOW
        self._learnt = self._scope.runtime.learnt_windows.get((self.provider, self.name), window)
        self.budget = min(window, self._learnt, self._settings.context_tokens or window)

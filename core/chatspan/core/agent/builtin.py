"""The built-in agent: call the model, run the tools that it asks for, and call it again."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from chatspan.sdk import AgentRun, File, Message
from chatspan.sdk.models import Completion, ModelError, ModelRequest

from . import attachments
from .compaction import Compactor
from .prompt import escape_output
from .state import RunState
from .steering import Steering
from .tools.calls import ToolCalls

MAX_OVERFLOWS = 3
CUT_SHORT = "\n\n[The answer was cut short by the model's length limit.]"
OUT_OF_STEPS = "I had to stop before finishing, as this took more steps than I am allowed."
_CANCELLED = "The run was stopped before this call finished. It may or may not have had its effect."


class BuiltinAgent:
    """Each step that calls tools is journalled first, so after a crash the turn goes on from its last one."""

    def __init__(
        self,
        run: RunState,
        turn: AgentRun,
        tool_calls: Callable[[], ToolCalls],
        compactor: Compactor,
        steering: Steering,
    ) -> None:
        self._run = run
        self._turn = turn
        self._tool_calls = tool_calls
        self._compactor = compactor
        self._steering = steering
        self._history = turn.messages
        self._thread = [Message("user", turn.prompt)]
        """This turn as the model sees it."""
        self._images: list[File] = []
        self._reasoning: dict[str, Mapping[str, Any]] = {}
        self._step = 0
        self._said: list[str] = []
        """What the model has written beside its tool calls. It may be the answer itself, so it opens the reply."""

    async def answer(self) -> str:
        run = self._run
        if run.attachments and not self._step:
            await self._load_images()
        while True:
            self._step += 1
            may_call = self._step <= run.agent.settings.max_steps
            completion = run.journal.get(f"step{self._step}", Completion) or await self._complete(may_call)
            text = completion.text
            if not completion.tool_calls:
                if not (text.strip() or self._said) and (completion.truncated or self._step == 1):
                    raise ModelError(f"{run.model.name} answered with no text")
                run.last_words = text
                return self._reply_ending_in(text) + (CUT_SHORT if completion.truncated else "")
            if not may_call:
                return self._reply_ending_in(text or OUT_OF_STEPS)
            if text.strip() and text.strip() not in self._said:
                self._said.append(text.strip())
            await self._use_tools(completion)
            if run.mode == "steer":
                self._thread += await self._steering.take_waiting(run)

    def revise(self, request: str) -> None:
        self._said.clear()
        self._thread += [Message("assistant", escape_output(self._run.last_words or "")), Message("user", request)]

    def _reply_ending_in(self, text: str) -> str:
        """A model often repeats at the end what it wrote beside a call. The chat gets that once."""
        earlier = [said for said in self._said if not text.lstrip().startswith(said)]
        return "\n\n".join([*earlier, text] if text.strip() else earlier) if self._said else text

    async def _complete(self, may_call: bool) -> Completion:
        run = self._run
        turn = self._turn
        # A rerun skips the steps that it finds in the journal, so what their hooks send is counted by step.
        ctx = run.scope.part(f"step{self._step}", run.ctx) if turn.tools else run.ctx
        on_text = None
        if run.preview and run.preview.streams:
            on_text = self._show if self._said else run.preview.feed
        overflows = 0
        while True:
            if on_text:
                on_text(None)
            request = ModelRequest(
                run.model.name,
                turn.system_prompt,
                self._history,
                self._thread,
                turn.tools if may_call else (),
                self._images,
                run.agent.settings.options,
                self._reasoning,
            )
            try:
                return await run.model.complete(request, ctx, on_text)
            except ModelError as error:
                overflows += error.kind == "overflow"
                if error.kind == "images" and self._images:
                    self._without_images("this model takes no images")
                elif error.kind != "overflow" or overflows > MAX_OVERFLOWS or not await self._shrink():
                    raise

    def _show(self, chunk: str | None) -> None:
        """A step that starts its text over keeps that of the steps before it in the preview."""
        assert self._run.preview
        self._run.preview.feed(chunk)
        if chunk is None:
            self._run.preview.feed("\n\n".join([*self._said, ""]))

    async def _shrink(self) -> bool:
        """After an overflow: summarise the history, or failing that, halve this turn's longest tool result."""
        if self._history:
            await self._compactor.compact(self._run, overflowed=True)
            self._history = self._run.visible_history()
            return True
        results = [(len(each.content), index) for index, each in enumerate(self._thread) if each.role == "tool"]
        size, index = max(results, default=(0, 0))
        if size > 200:
            self._thread[index] = self._thread[index].replace(
                content=f"{self._thread[index].content[: size // 4]} [cut]"
            )
        return size > 200

    async def _use_tools(self, completion: Completion) -> None:
        run = self._run
        requests = completion.tool_calls
        run.journal_members()
        await run.journal.put(f"step{self._step}", completion)
        self._reasoning[requests[0].id] = completion.reasoning
        self._thread.append(Message("assistant", escape_output(completion.text), tool_calls=requests))
        run.added.append(Message("assistant", "", tool_calls=requests))  # its text enters the history with the reply
        calls = [
            asyncio.ensure_future(self._tool_calls().call(each.name, each.arguments, each.id)) for each in requests
        ]
        try:
            await asyncio.gather(*calls)
        finally:
            # Also after a stop, since the history must have a result for every call.
            for request, call in zip(requests, calls, strict=True):
                finished = call.done() and not call.cancelled() and not call.exception()
                call.cancel()
                result = call.result() if finished else Message("tool", _CANCELLED, None, (), request.id, is_error=True)
                self._thread.append(result.replace(content=escape_output(result.content)))
                run.added.append(result)

    async def _load_images(self) -> None:
        if self._run.agent.settings.vision:
            self._images, notes = await attachments.load_images(self._run.attachments)
            self._note(notes)
        else:
            self._without_images("images are turned off for this agent")

    def _without_images(self, reason: str) -> None:
        self._images = []
        self._note(
            [attachments.unavailable(each, reason) for each in self._run.attachments if attachments.is_image(each)]
        )

    def _note(self, notes: list[str]) -> None:
        self._thread[0] = Message("user", "\n".join([self._thread[0].content, *notes]))

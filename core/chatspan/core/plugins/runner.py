"""Running a hook's handlers.

There are four kinds of chain: `observe`, `claim`, `rewrite` and `collect`. All go through `call`, which gives a
function its budget, checks its result, contains its failure and records it in the trace.
"""

import logging
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import msgspec

from chatspan.core.base.checks import MALFORMED, as_payload, checked
from chatspan.core.base.deadline import Overdue, isolated
from chatspan.core.base.isolation import Aborted
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import BackgroundTasks
from chatspan.core.base.trace import Trace
from chatspan.sdk import Block, Cancel, Context, Dispatch, Handled, Hook, PayloadSending, RequireApproval, ToolCall

from .handler import Handler
from .registry import Registry

log = logging.getLogger("chatspan")

E = TypeVar("E")
R = TypeVar("R")

MAX_METADATA_BYTES = 8 * 1024

HandledListener = Callable[[Context, str, str, float], object]
"""Told of each call of a plugin's function: its context, hook, verdict and start by `perf_counter`."""


class Failure(NamedTuple):
    """A function raised, ran out of time, or returned something that its hook does not accept."""

    reason: str


class Verdict(NamedTuple):
    """What ended a chain, and whose it was."""

    plugin_id: str
    result: Block | Cancel | Handled | Failure


class HookRunner:
    """Runs hooks for one event, on the plugins that were loaded when its handling began."""

    __slots__ = ("_background", "_on_handled", "handlers", "registry", "secrets", "trace")

    def __init__(
        self,
        registry: Registry,
        trace: Trace,
        secrets: Secrets,
        background: BackgroundTasks,
        on_handled: Sequence[HandledListener],
    ) -> None:
        self.registry = registry
        self.handlers = registry.handlers
        """On a busy path, ask `hook in handlers` before building the event."""
        self.trace = trace
        self.secrets = secrets
        self._background = background
        self._on_handled = on_handled

    def use(self, registry: Registry) -> None:
        """Run these plugins from here on."""
        self.registry = registry
        self.handlers = registry.handlers

    async def observe(self, hook: Hook[E, None], event: E, ctx: Context) -> None:
        """Tell each handler. Those marked `background` are not waited for."""
        for handler in self.handlers.get(hook, ()):
            if handler.background:
                self._background.start(self.call(handler, event, ctx, hook))
            else:
                await self.call(handler, event, ctx, hook)

    async def claim(self, hook: Hook[E, Handled], event: E, ctx: Context) -> Verdict | None:
        """The first `Handled`, or the `Failure` of a handler marked `on_error="block"`."""
        for handler in self.handlers.get(hook, ()):
            result = await self.call(handler, event, ctx, hook)
            if result is not None:
                return Verdict(handler.plugin_id, result)
        return None

    async def rewrite(self, hook: Hook[E, Any], event: E, ctx: Context) -> tuple[E, Verdict | None]:
        """The event as the handlers left it, and what ended the chain early."""
        for handler in self.handlers.get(hook, ()):
            result = await self.call(handler, event, ctx, hook)
            if isinstance(result, hook.event):
                event = result
            elif result is not None:
                return event, Verdict(handler.plugin_id, result)
        return event, None

    async def collect(self, hook: Hook[E, R], event: E, ctx: Context) -> list[R]:
        """Every contribution in order. A `Block` ends the list; a refusing failure raises `Refused`."""
        contributions = []
        for handler in self.handlers.get(hook, ()):
            result = await self.call(handler, event, ctx, hook)
            if isinstance(result, Failure):
                raise Refused(f'the {hook.name} handler of plugin "{handler.plugin_id}" failed: {result.reason}')
            if result is not None:
                contributions.append(result)
            if isinstance(result, Block):
                break
        return contributions

    async def call(
        self, handler: Handler, event: Any, ctx: Context, accepts: Hook[Any, Any] | Callable[[Any], Any]
    ) -> Any:
        """Run one function under its budget. `accepts` is the hook, or a check that returns what it accepts.

        A failure gives `None`, or a `Failure` if the handler refuses on failure.
        """
        span_id = self.trace.new_span_id()
        ctx = ctx.replace(plugin_id=handler.plugin_id, span_id=span_id, parent_span_id=ctx.span_id)
        handler.calls += 1
        verdict = ""
        began = perf_counter()
        try:
            result = await isolated(handler.seconds, handler.function(event, ctx))
            if perf_counter() - began > handler.seconds:  # It has blocked the loop, so no timer could fire.
                raise Overdue(f"not finished within {handler.seconds:g} s")
            if result is not None:
                try:
                    if type(result) is ToolCall:  # The tool needs the real value of a secret that a handler adds.
                        result = result.replace(params=self.secrets.reveal(result.params))
                    result = _accepted(accepts, event, result) if isinstance(accepts, Hook) else accepts(result)
                except MALFORMED as error:
                    raise WrongResult(str(error).replace("`$.", "`")) from None
                verdict = self._describe(handler, event, result)
        except Exception as error:
            handler.failures += 1
            reason = self.secrets.describe(error)
            traceback = not isinstance(error, Overdue | WrongResult)
            log.error('Plugin "%s" failed in %s: %s', handler.plugin_id, handler.name, reason, exc_info=traceback)
            verdict = "timed out" if isinstance(error, Overdue) else f"failed: {_kind_of(error)}"
            result = Failure(reason) if handler.refuses_on_failure else None
        if not getattr(event, "partial", False):  # The calls for a streamed reply would flood the trace.
            self.trace.add(handler.name, handler.plugin_id, verdict, began, span_id)
            for listener in self._on_handled:
                listener(ctx, handler.name, verdict, began)
        return result

    def _describe(self, handler: Handler, event: object, result: object) -> str:
        if type(result) is type(event):
            return "changed"
        verdict = type(result).__name__
        # Why a run was blocked is a secret: it may quote the blocked text.
        if isinstance(result, Block | Cancel) and handler.name != "before_agent_run":
            verdict += f": {self.secrets.scrub(result.reason)}"
        return verdict


class Refused(Exception):
    """A handler that must not be skipped has failed in a collecting chain."""


class WrongResult(TypeError):
    """A result that is not accepted. Its traceback is not logged, since it shows none of the plugin's code."""


def _kind_of(error: Exception) -> str:
    return type(error.__cause__ if isinstance(error, Aborted) else error).__name__


def _accepted(hook: Hook[Any, Any], event: Any, result: Any) -> Any:
    """A checked copy of a result that the hook accepts. Any other raises one of `MALFORMED`."""
    if hook.changeable and type(result) is hook.event:
        for field in event.__struct_fields__:
            if field not in hook.changeable and getattr(result, field) != getattr(event, field):
                raise TypeError(f"it changed `{field}`; only {', '.join(hook.changeable)} may change")
        if isinstance(result, PayloadSending):
            result = result.replace(payload=as_payload(result.payload))
        elif isinstance(result, Dispatch) and isinstance(result.payloads, list | tuple):
            result = result.replace(payloads=tuple(map(as_payload, result.payloads)))
        return checked(result)
    if not isinstance(result, hook.verdicts):
        takes = [f"{kind.__name__}(...)" for kind in hook.verdicts]
        takes += [f"event.replace({field}=...)" for field in hook.changeable]
        given = f"the class {result.__name__}" if isinstance(result, type) else type(result).__name__
        raise TypeError(f"it returned {given}; this hook takes {' or '.join([*takes, 'None'])}")
    if isinstance(result, Handled):
        return result if result.reply is None else Handled(as_payload(result.reply))
    if isinstance(result, RequireApproval):
        return checked(result.replace(on_resolution=None)).replace(on_resolution=result.on_resolution)
    if isinstance(result, dict):
        return msgspec.convert(result, dict[str, str])
    if isinstance(result, Cancel) and len(msgspec.json.encode(result.metadata)) > MAX_METADATA_BYTES:
        result = result.replace(metadata={"truncated": True})  # The cancellation itself must stand.
    return checked(result)

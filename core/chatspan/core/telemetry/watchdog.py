"""A thread that times the event loop's answers, and names whoever keeps it from answering."""

import asyncio
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from types import FrameType

from chatspan.core.agent.turn import AgentTurn
from chatspan.core.base.isolation import IsolatedTask
from chatspan.core.plugins.runner import HookRunner
from chatspan.sdk import Plugin

log = logging.getLogger("chatspan")

PROBE_SECONDS = 0.5
STALL_SECONDS = 1.0
_LOG_SECONDS = 60


class Watchdog:
    """Its thread posts a callback to the loop now and then. If that runs late, it reads the loop thread's stack."""

    def __init__(self) -> None:
        self.worst_lag = 0.0
        """The most seconds that the loop has taken to answer a probe."""
        self.stalls = 0
        self.culprit: str | None = None
        """Who caused the latest stall, and at which line."""
        self._quiet_until = 0.0

    def summary(self) -> str | None:
        if self.culprit is None:
            return None
        return f"{self.stalls:,}, up to {self.worst_lag:.1f} s; the latest by {self.culprit}"

    @contextmanager
    def watching(self) -> Iterator[None]:
        ended = threading.Event()
        watched = (asyncio.get_running_loop(), threading.get_ident(), ended)
        threading.Thread(target=self._watch, args=watched, name="chatspan-watchdog", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _watch(self, loop: asyncio.AbstractEventLoop, thread_id: int, ended: threading.Event) -> None:
        while not ended.wait(PROBE_SECONDS):
            answered = threading.Event()
            began = perf_counter()
            with suppress(RuntimeError):  # the loop has just been closed
                loop.call_soon_threadsafe(answered.set)
            if not (answered.wait(STALL_SECONDS) or ended.is_set()):
                self._report(blame(sys._current_frames().get(thread_id)))
                while not (answered.wait(STALL_SECONDS) or ended.is_set()):
                    pass
            self.worst_lag = max(self.worst_lag, perf_counter() - began)

    def _report(self, culprit: str) -> None:
        """It is logged while the stall lasts, since it may never end."""
        if culprit != self.culprit or perf_counter() > self._quiet_until:
            self._quiet_until = perf_counter() + _LOG_SECONDS
            log.warning(
                "Every chat is waiting: the event loop has been held for over %g s by %s. "
                "Slow work belongs in `await asyncio.to_thread(...)`.",
                STALL_SECONDS,
                culprit,
            )
        self.stalls += 1
        self.culprit = culprit


def blame(frame: FrameType | None) -> str:
    """The innermost code that is known to be a plugin's or an agent's."""
    stack = list(_callers(frame))
    foreign = None
    for each in stack:
        if not each.f_globals.get("__name__", "").startswith(("chatspan.core", "chatspan.sdk")):
            foreign = each  # in the end, the function that the core called
            plugin = each.f_globals.get("plugin")
            if isinstance(plugin, Plugin):
                return f'plugin "{plugin.id}" ({_line(each)})'
        elif foreign and (who := _called_from(each)):
            return f"{who} ({_line(foreign)})"
    return f"code outside any plugin ({_line(stack[0]) if stack else 'unknown'})"


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost frame outwards. Isolated work that has waited is not on the stack of whoever awaits it."""
    while frame:
        yield frame
        if frame.f_code is IsolatedTask.drive.__code__ and (origin := frame.f_locals["self"].origin):
            yield origin
        frame = frame.f_back


def _called_from(frame: FrameType) -> str | None:
    """Whose code this frame of the core calls, if it is one of the places where the core calls out.

    It relies on the local names there: `handler` in `HookRunner.call`, and `tool` in agent/tools/calls.py.
    """
    if frame.f_code is HookRunner.call.__code__:
        return f'plugin "{frame.f_locals["handler"].plugin_id}"'
    if plugin_id := getattr(frame.f_locals.get("tool"), "plugin_id", None):
        return f'plugin "{plugin_id}"'
    return "the agent" if frame.f_code is AgentTurn._ask.__code__ else None


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_name}, {frame.f_code.co_filename}:{frame.f_lineno}"

"""The record of what happened to one event or delivery, step by step. A trace holds no message text."""

import random
from itertools import count
from math import trunc
from time import perf_counter

MAX_STEPS = 200
_MAX_VERDICT = 300
_64_BITS = (1 << 64) - 1
_SCATTER = 0x9E3779B97F4A7C15
"""Multiplying by it spreads neighbouring ids apart. Collectors sample traces by the low bits of their ids."""
_as_span_id = "%016x".__mod__

Step = tuple[int, int, str, str, str, str | None]
"""Start and duration in microseconds, kind, name, verdict, and the span id that `ctx` showed in it."""


class Trace:
    """Collects steps in memory. They are stored with the row's outcome, and `chatspan why` shows them."""

    __slots__ = ("began", "new_span_id", "root_span_id", "steps", "trace_id")

    def __init__(self, id: int, trace_id: str | None = None) -> None:
        # Derived from the row's id, so that a rerun or another node continues the same trace.
        self.trace_id = trace_id or f"{id:016x}{id * _SCATTER & _64_BITS:016x}"
        # Span ids count up from a random start. Built from `map` and `count`, making one runs no Python code.
        self.new_span_id = map(_as_span_id, count(random.getrandbits(63))).__next__
        self.root_span_id = self.new_span_id()
        self.began = perf_counter()
        self.steps: list[Step] = []

    def add(
        self, kind: str, name: str, verdict: str = "", since: float | None = None, span_id: str | None = None
    ) -> None:
        """Record a step that ends now. `since` is its start by `perf_counter`, if it took time."""
        now = perf_counter()
        steps = self.steps
        start = since or now
        if len(steps) >= MAX_STEPS:
            del steps[MAX_STEPS // 2]  # The beginning and the end say most.
        at = trunc((start - self.began) * 1e6)
        duration = trunc((now - start) * 1e6)
        steps.append((at, duration, kind, name, verdict and verdict[:_MAX_VERDICT], span_id))

"""Reading a trace for export."""

from collections.abc import Iterator
from typing import NamedTuple

from chatspan.core.base.trace import Trace


class OwnStep(NamedTuple):
    began: float
    """By `perf_counter`."""
    seconds: float
    kind: str
    name: str
    verdict: str


def own_steps(trace: Trace) -> Iterator[OwnStep]:
    """The gateway's steps. A plugin's are reported as they end, since they may outlast their event."""
    for start_microseconds, microseconds, kind, name, verdict, plugin_span_id in trace.steps:
        if plugin_span_id is None:
            yield OwnStep(trace.began + start_microseconds / 1e6, microseconds / 1e6, kind, name, verdict)

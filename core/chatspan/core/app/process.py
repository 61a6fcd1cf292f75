"""Setting up a process whose whole job is one gateway."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from typing import Any

from .signals import StopSignals

log = logging.getLogger("chatspan")

_OPEN_FILES = 16_384


def run_as_program(
    serve: Callable[[], Coroutine[Any, Any, None]],
    *,
    on_stop: Callable[[], None],
    on_hang_up: Callable[[], None],
    stop_seconds: Callable[[], float],
) -> None:
    """Unlike `asyncio.run`, this does not wait for a task that ignores cancellation."""
    loop = _own_the_process(on_hang_up)
    with closing(loop), StopSignals(loop, on_stop, stop_seconds) as signals:
        serving = loop.create_task(serve())
        while not serving.done():
            loop.call_soon(signals.listen)
            try:
                loop.run_until_complete(serving)
            except SystemExit:
                if serving.done():
                    raise
                # asyncio lets this out of the loop from any task, such as one that a plugin has started.
                log.exception("A task has called exit(). The gateway goes on.")
        serving.result()


def _own_the_process(on_hang_up: Callable[[], None]) -> asyncio.AbstractEventLoop:
    # Turns leave few cycles, while a collection walks every message in flight.
    gc.freeze()
    gc.set_threshold(200_000, 10, 10)
    # The store's thread needs the interpreter back after every statement, and would wait 5 ms each time.
    sys.setswitchinterval(0.0002)
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import resource

    import uvloop

    # Each turn has a connection to its model, and the usual limit is 1,024 files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard >= 0 else _OPEN_FILES, hard))
    # libuv aborts if it is given the number of a standard stream that the parent left closed.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)

    loop = uvloop.new_event_loop()
    loop.add_signal_handler(signal.SIGHUP, on_hang_up)
    return loop

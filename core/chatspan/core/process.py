"""Setting up a process whose whole job is one gateway."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

_OPEN_FILES = 16_384


def own_the_process(on_stop: Callable[[], None], on_hang_up: Callable[[], None]) -> asyncio.AbstractEventLoop:
    # Turns leave few cycles, while a full collection walks every message in flight.
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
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
    for number, handler in ((signal.SIGINT, on_stop), (signal.SIGTERM, on_stop), (signal.SIGHUP, on_hang_up)):
        loop.add_signal_handler(number, handler)
    return loop

"""SIGINT and SIGTERM end the process in a bounded time, whatever the event loop and other threads are doing."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Self

from chatspan.core.telemetry.watchdog import blame

log = logging.getLogger("chatspan")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LAST_SECONDS = 0.5


class StopSignals:
    """Asks for a clean stop, and ends the process if that takes more than `patience()` seconds.

    That is as safe as a crash: the next start takes up what was unfinished. The loop's own signal handlers
    would not do, since they need the loop. A blocked loop is one of two kinds, so a signal is heard in two ways:

    - Code that holds the interpreter's lock, such as a slow regular expression, keeps every thread from running,
      but lets Python's handler run. That sets `faulthandler`'s timer, which needs no lock.
    - A call into C that waits keeps Python's handler from running, but not a thread that reads the wake-up socket.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, stop: Callable[[], None], patience: Callable[[], float]):
        self._loop = loop
        self._stop = stop
        self._patience = patience
        self._deadline: float | None = None
        self._loops_socket: socket.socket | None = None
        self._stopped = threading.Event()
        self._exiting = threading.Event()
        self._exit_code = 0

    def __enter__(self) -> Self:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._handlers = {number: signal.signal(number, self._handle) for number in _STOP_SIGNALS}
        threading.Thread(target=self._watch, name="chatspan-signals", daemon=True).start()
        return self

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._exit_code = int(error_type is not None)
        self._stopped.set()
        if (current := signal.set_wakeup_fd(-1)) != self._writer.fileno():
            signal.set_wakeup_fd(current)
        self._writer.close()
        if self._deadline is not None:
            faulthandler.cancel_dump_traceback_later()
            # Unlike `atexit`, this runs before Python waits for the threads that are left.
            threading._register_atexit(self._exiting.set)  # type: ignore[attr-defined]

    def listen(self) -> None:
        """Call this whenever the loop has begun to run, since it then installs a wake-up socket of its own."""
        replaced = signal.set_wakeup_fd(self._writer.fileno())
        if self._loops_socket:
            self._loops_socket.close()
        is_the_loops = replaced not in (-1, self._writer.fileno())
        self._loops_socket = socket.socket(fileno=socket.dup(replaced)) if is_the_loops else None

    def _handle(self, number: int, frame: object) -> None:
        self._begin_stop()
        with suppress(OSError):  # for a signal that came before `listen`
            self._writer.send(bytes([number]))

    def _begin_stop(self) -> None:
        if self._deadline is None and not self._stopped.is_set():
            seconds = self._patience()
            self._deadline = time.monotonic() + seconds
            faulthandler.dump_traceback_later(seconds + _LAST_SECONDS, exit=True, file=2)
            with suppress(RuntimeError):  # the loop has just been closed
                self._loop.call_soon_threadsafe(self._stop)

    def _watch(self) -> None:
        with self._reader:
            while self._deadline is None and (numbers := self._reader.recv(64)):
                if any(number in _STOP_SIGNALS for number in numbers):
                    self._begin_stop()
                elif self._loops_socket:  # SIGHUP, or a signal that a plugin handles
                    with suppress(OSError):
                        self._loops_socket.send(numbers)
            if self._deadline is not None:
                self._enforce(self._deadline)
        if self._loops_socket:
            self._loops_socket.close()

    def _enforce(self, deadline: float) -> None:
        if not self._stopped.wait(deadline - time.monotonic()):
            culprit = blame(sys._current_frames().get(threading.main_thread().ident or 0))
            log.error("The stop is taking too long, so the process ends here. It was running %s.", culprit)
            _exit(1)
        # The program may go on after its gateway for as long as it likes. Only its exit must not hang.
        self._exiting.wait()
        time.sleep(max(_LAST_SECONDS, deadline - time.monotonic()))
        others = [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]
        if others:
            log.warning("The process ends without waiting for: %s.", ", ".join(each.name for each in others))
            _exit(self._exit_code)


def _exit(code: int) -> NoReturn:
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(code)

"""The task and the context variables that other people's code runs with. `deadline.isolated` is the way in.

A plugin, a tool or an adapter must not run in one of the gateway's own tasks. It could cancel
`asyncio.current_task()`, leave a timeout or a cancel scope open, set context variables that then reach another
event, or refuse to end. So each call gets an `IsolatedTask` and a clean context. This guards against mistakes;
it is no sandbox.

Most handlers return without ever waiting, and a trip through the event loop would cost many times what they
do. So the work's first step runs at once, on the caller's stack, while asyncio is told that another task is
the current one. That task carries on with the work only if it waits. Python 3.12's eager tasks do the same,
but Python 3.11 lacks them, and one way for every version is one way to test.

A call goes through these stages:

1. `start` runs the first step. If the work ends there, the task is kept for the next call.
2. Otherwise `take_over` gives the work to the task, whose `drive` steps through the rest.
3. `stop` cancels the work, when its time is up or its caller is cancelled.
4. If it does not end in time, `_abandon` cancels it again and lets the caller go on without it.
5. If it still runs much later, or when the gateway stops, `close_work` ends its coroutine by force.

Three private parts of asyncio are used: `_enter_task`, `_leave_task` and a future's `_asyncio_future_blocking`.
After any change, run tests/core/plugins/test_isolation.py on the oldest and the newest supported Python.
"""

import asyncio
import logging
import signal
import sys
import types
from asyncio.tasks import _enter_task, _leave_task
from collections.abc import Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any
from weakref import getweakrefcount

log = logging.getLogger("chatspan")

_ABANDONED_SECONDS = 30
"""How long abandoned work may go on before its coroutine is closed."""
_MAX_INTERRUPTIONS = 100
"""How many waits `_unwind` interrupts before it gives up on work that catches everything."""

_baseline: ContextVar[Context] = ContextVar("chatspan_baseline")
"""The context that isolated work starts from. It is a variable so that each gateway in a process has its own."""
_EMPTY = Context()
_unused: dict[asyncio.AbstractEventLoop, "IsolatedTask"] = {}
"""Each loop's spare task, which has had no work that waited. It lasts until the loop's next round."""
_running: set["IsolatedTask"] = set()
"""The event loop holds tasks only weakly, and nobody waits for one that was abandoned."""


class Aborted(RuntimeError):
    """The work raised what is not an `Exception`, such as `SystemExit` or a stray cancellation. That is the cause."""


def new_baseline() -> Context:
    """The context variables as they are at this call. In a copy of the result, `clean_context` gives them back."""
    baseline = copy_context()
    baseline.run(_baseline.set, baseline)  # It refers to itself, so every copy of it leads back to it.
    return baseline


@contextmanager
def using_baseline(baseline: Context) -> Iterator[None]:
    """Set the baseline during a call into the gateway from one of the host program's tasks, which have none."""
    token = _baseline.set(baseline)
    try:
        yield
    finally:
        _baseline.reset(token)


def clean_context() -> Context:
    """The host program's variables from when the gateway started, with nothing that a plugin has set since."""
    return _baseline.get(_EMPTY).copy()


def start(work: Coroutine[Any, Any, Any]) -> "tuple[IsolatedTask | None, Any]":
    """Run the work until it first waits. Give the task that carries on with it, or else its result."""
    loop = asyncio.get_running_loop()
    caller: Any = asyncio.current_task(loop)
    # The spare task is taken out while in use, so an isolated call within the work gets another.
    task = _unused.pop(loop, None)
    if task is None or task.touched:
        task = IsolatedTask(loop)
    context = _baseline.get(_EMPTY).copy()
    # From here to the `finally`, `asyncio.current_task()` is `task`, though the caller's stack is still running.
    _leave_task(loop, caller)
    _enter_task(loop, task)
    references = sys.getrefcount(task) + getweakrefcount(task)
    try:
        awaited = context.run(work.send, None)
    except StopIteration as finished:
        # The task can serve the next call, unless this work has kept hold of it and so could cancel that one.
        # Keeping hold shows in the reference counts. No local variable may gain the task between the two readings.
        if sys.getrefcount(task) + getweakrefcount(task) == references:
            _unused[loop] = task
        return None, finished.value
    except Exception:
        raise
    except BaseException as error:
        raise _as_exception(error) from error
    finally:
        _leave_task(loop, task)
        _enter_task(loop, caller)
    task.take_over(work, context, awaited)
    return task, None


def close_abandoned() -> None:
    """End this loop's abandoned work, which `asyncio.run` would otherwise wait for."""
    loop = asyncio.get_running_loop()
    for task in list(_running):
        if task.abandoned and task.get_loop() is loop:
            task.close_work()


class IsolatedTask(asyncio.Task[None]):
    """The task that isolated work sees as its own.

    It is made before it has work. If it has been given none by the loop's next round, it just ends. It never
    fails and never ends as cancelled: the work's result or error is kept for `outcome`, and `ended` tells when.
    """

    touched = False
    """Someone has cancelled it or waits for its end, so it must not be given other work."""
    stopping = False
    """`stop` has been called. Whatever the work returns or raises after that is ignored."""
    abandoned = False
    """The work has outlived its time to clean up, and nobody waits for it."""
    origin: types.FrameType | None = None
    """The frame that awaits the work. The watchdog finds out from it whose work this is."""
    ended: asyncio.Future[None]
    """Done when the work has ended or was abandoned. A waiter that was cancelled may put a new one here."""
    _work: Coroutine[Any, Any, Any] | None = None
    """It is set from `take_over` until the work has ended."""
    _value: Any = None
    _error: BaseException | None = None
    _timer: asyncio.TimerHandle | None = None
    """Brings on the next stage: `stop`, then `_abandon`, then `close_work`."""
    _closing = False

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        main = self._main()
        # A coroutine that has not begun cannot catch a cancellation, and so could not pass it on to the work.
        main.send(None)
        super().__init__(main, loop=loop, name="chatspan-isolated", context=clean_context())

    def cancel(self, msg: Any = None) -> bool:
        self.touched = True
        return super().cancel(msg)

    def add_done_callback(self, fn: Any, /, *, context: Context | None = None) -> None:
        self.touched = True
        super().add_done_callback(fn, context=context or copy_context())

    def take_over(self, work: Coroutine[Any, Any, Any], context: Context, awaited: Any) -> None:
        """Adopt work whose first step has yielded `awaited`. The task goes on with it in the loop's next round."""
        self._work = work
        self._work_context = context
        self._awaited = awaited
        self.ended = self.get_loop().create_future()
        if asyncio.isfuture(awaited):
            # `await` sets this flag and a task clears it. While it is set, nobody else can await that future.
            awaited._asyncio_future_blocking = False
        _running.add(self)

    def stop_after(self, seconds: float, cleanup_seconds: float) -> None:
        self._timer = self.get_loop().call_later(seconds, self.stop, cleanup_seconds)

    def stop(self, cleanup_seconds: float) -> None:
        """Cancel the work, and abandon it if it has not ended in that time."""
        if self._work and not self.stopping:
            self.stopping = True
            if self._timer:
                self._timer.cancel()
            self._timer = self.get_loop().call_later(cleanup_seconds, self._abandon, cleanup_seconds)
            self.cancel()

    def is_awaitable(self) -> bool:
        """The work has neither ended nor been abandoned."""
        return self._work is not None and not self.abandoned

    def outcome(self) -> Any:
        """Return or raise what the work did."""
        try:
            if self._error:
                raise self._error
            return self._value
        finally:
            self._error = None  # Its traceback refers to this task, which would make a cycle.

    def close_work(self) -> None:
        """End the work by force. The cancellation only wakes `drive`, which then unwinds the work in this task."""
        self._closing = True
        self.cancel()

    def _abandon(self, cleanup_seconds: float) -> None:
        name = getattr(self._work, "__qualname__", self._work)
        log.warning("%s has not ended %g s after it was cancelled, so it is abandoned.", name, cleanup_seconds)
        self.abandoned = True
        self._timer = self.get_loop().call_later(_ABANDONED_SECONDS, self.close_work)
        self.cancel()
        if not self.ended.done():
            self.ended.set_result(None)

    async def _main(self) -> None:
        cancellation = None
        try:
            await asyncio.sleep(0)  # `__init__` runs it up to here.
        except asyncio.CancelledError as error:
            # It was cancelled before this task first ran, perhaps by the work itself. `drive` passes that on.
            cancellation = error.with_traceback(None)
        if _unused.get(self.get_loop()) is self:
            del _unused[self.get_loop()]
        if self._work is None:
            return
        try:
            self._value = await self.drive(self._work, cancellation)
        except Exception as error:
            self._error = error
        except BaseException as error:
            self._error = _as_exception(error)
        finally:
            self._finish()

    def _finish(self) -> None:
        _running.discard(self)
        self._work = None
        self._awaited = None
        self.origin = None
        if self.stopping:
            self._error = None
        if self._timer:
            self._timer.cancel()
        if not (self.ended.done() or self.get_loop().is_closed()):
            self.ended.set_result(None)

    @types.coroutine
    def drive(self, work: Coroutine[Any, Any, Any], cancellation: BaseException | None) -> Generator[Any, Any, Any]:
        """What `await work` would do, for work that has begun, and with each step in the work's context.

        A task's own context is fixed when it is made, which was before this work was known. A coroutine talks to
        its task by yielding the future that it waits for, or `None` to skip one round. This relays those values.
        """
        run = self._work_context.run
        awaited = self._awaited
        is_future = asyncio.isfuture(awaited)
        try:
            # First catch up with the wait that began in `start`, one round of the loop ago.
            # As in any task, a cancellation goes to the awaited future if that takes it, and else to the coroutine.
            if cancellation and not (is_future and awaited.cancel(*cancellation.args)):
                awaited = run(work.throw, cancellation)
            elif is_future and not awaited.done():
                awaited._asyncio_future_blocking = True  # A task refuses a yielded future without this flag.
            elif is_future or awaited is None:  # That wait is already over.
                awaited = run(work.send, None)
            while True:
                try:
                    yield awaited
                except BaseException as error:
                    if self._closing or isinstance(error, GeneratorExit):
                        return run(_unwind, work)
                    awaited = run(work.throw, error)
                else:
                    awaited = run(work.send, None)
        except StopIteration as finished:
            return finished.value


class _Unwind(BaseException):
    """Ends abandoned work that catches `CancelledError`."""


def _unwind(work: Coroutine[Any, Any, Any]) -> None:
    """Interrupt each wait of its clean-up in turn. `close` alone would give up at the first, with scopes still open."""
    with suppress(BaseException):
        for _ in range(_MAX_INTERRUPTIONS):
            if asyncio.isfuture(awaited := work.throw(_Unwind())):
                awaited._asyncio_future_blocking = False  # As in `take_over`, others may await this future.
        work.close()


def _as_exception(error: BaseException) -> Aborted:
    """Wrap an error that would stop the event loop, or that the caller would take for its own cancellation."""
    if isinstance(error, KeyboardInterrupt) and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        raise error  # It may be a real Ctrl-C, which is meant for the whole program.
    if isinstance(error, SystemExit):
        aborted = Aborted(f"it called exit({error.code!r})")
    else:
        aborted = Aborted(f"it raised {type(error).__name__}")
    aborted.__cause__ = error
    return aborted

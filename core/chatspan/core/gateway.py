"""`Gateway`: what a program builds, runs and stops."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import anyio
from anyio.abc import TaskStatus

from chatspan.sdk import Address, Agent, Channel, Plugin, Reply, SendResult, SettingsError, net

from .admin.retention import keep_sweeping
from .app.process import run_as_program
from .app.serving import ServingRuntime
from .app.setup import InCode, Setup
from .base.isolation import new_baseline, using_baseline
from .base.redaction import Secrets
from .base.tasks import on_each
from .config.file import ConfigFile
from .config.parsing import parse_config
from .store import store_at
from .telemetry.logs import show_logs
from .telemetry.raw_stream import RawStreamFile

log = logging.getLogger("chatspan")

_START_SECONDS = 2
"""How long a start may go on after a stop was asked for, before it is cancelled."""


class Gateway:
    """An agent, its accounts and its plugins. Whatever is wrong with them raises `SettingsError` here.

    `config` is a settings file, or a mapping with the same keys. What is passed in code is added to it:
    `agent` becomes the default agent, and `store` replaces that setting.
    """

    runtime: ServingRuntime
    """Its inner parts, while it runs. They are not a public interface."""

    def __init__(
        self,
        agent: Agent | None = None,
        channels: Sequence[Channel] = (),
        plugins: Sequence[Plugin[Any]] = (),
        *,
        config: str | Path | Mapping[str, Any] | ConfigFile | None = None,
        store: str | Path | None = None,
        raw_stream: Path | None = None,
    ) -> None:
        if isinstance(channels, Channel) or isinstance(plugins, Plugin):
            raise SettingsError("Give channels and plugins as lists: channels=[one], plugins=[one].")
        self._source = ConfigFile.find(config) if isinstance(config, str | Path) else config or {}
        self._in_code = InCode(agent, tuple(channels), tuple(plugins))
        self._store = store
        self._raw_stream = raw_stream
        self._secrets = Secrets()
        self._first_setup = self.load()
        self._stop_asked = asyncio.Event()
        self._reload_asked = asyncio.Event()
        self._life: asyncio.Task[None] | None = None

    @property
    def setup(self) -> Setup:
        """The settings and plugins in force."""
        return self.runtime.setup if hasattr(self, "runtime") else self._first_setup

    def load(self) -> Setup:
        """Read the settings and the code that they name, afresh."""
        source = self._source
        if not isinstance(source, ConfigFile):
            with self._secrets.kept_from_errors():
                return Setup(parse_config(source), Path.cwd(), self._in_code, self._secrets)
        config = source.read(self._secrets)
        if not (config.channels or self._in_code.channels):
            config = config.model_copy(update={"channels": {"terminal": {}}})
        try:
            return Setup(config, source.base_dir, self._in_code, self._secrets, source)
        except SettingsError as error:
            raise source.blame(self._secrets.scrub(str(error))) from None

    def run(self) -> None:
        """Be the program: serve until SIGINT or SIGTERM, and exit with one message if that cannot be done."""
        if asyncio._get_running_loop():
            raise RuntimeError("An event loop is already running here. Use `await gateway.serve()`.")
        show_logs()
        try:
            run_as_program(
                self.serve, on_stop=self.stop, on_hang_up=self._reload_asked.set, stop_seconds=self._longest_stop
            )
        except SettingsError as error:
            raise SystemExit(str(error)) from None

    def _longest_stop(self) -> float:
        """Nine seconds by default, since service managers commonly kill a process after ten."""
        return max(3, self.setup.config.limits.shutdown_seconds) + 6

    async def serve(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Serve until `stop`, until cancelled, or until every account has finished or failed.

        With anyio, `await group.start(gateway.serve)` returns once it has started.
        """
        life = self._begin()
        waits: list[asyncio.Future[Any]] = [life, asyncio.create_task(self._stop_asked.wait())]
        try:
            await asyncio.wait([*waits, self._ready], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([life, self._ready], timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if self._ready.done():
                task_status.started()
                waits.append(asyncio.create_task(self._accounts_ended()))
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits[1:]:
                wait.cancel()
            await self._end()
        self._stop_asked.clear()
        if not self._ready.done():
            return
        if self.runtime.store.lost.is_set():
            raise SettingsError(f"store: {self.runtime.store.problem}.")
        accounts = self.runtime.accounts.values()
        if accounts and all(account.state == "failed" for account in accounts):
            raise SettingsError(
                f"No account is working, so the gateway has stopped: {', '.join(self.runtime.accounts)}."
            )

    def stop(self) -> None:
        self._stop_asked.set()

    async def reload(self) -> None:
        """Read the settings and plugins again and swap them in. After a `SettingsError`, nothing has changed."""
        await self._started().reload()

    async def _reload_on_signal(self) -> None:
        with suppress(SettingsError):  # it is in the log
            await self.reload()

    async def send(self, to: Address, reply: Reply) -> SendResult:
        """Send from the surrounding program, through the hooks and the outbox, while the gateway runs."""
        runtime = self._started()
        if self._life is None or self._life.done():
            cause = f": {runtime.store.problem}" if runtime.store.lost.is_set() else ""
            raise RuntimeError(f"The gateway has stopped, so nothing was sent{cause}.")
        with using_baseline(self._baseline):
            return await runtime.scopes.new().context().send(to, reply)

    def _started(self) -> ServingRuntime:
        if not hasattr(self, "runtime"):
            raise RuntimeError("The gateway has not started. Call this inside `async with gateway:`.")
        return self.runtime

    async def __aenter__(self) -> Self:
        """Run in the background for the length of an `async with`."""
        life = self._begin()
        try:
            await asyncio.wait([life, self._ready], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            await self._end()
            raise
        if not self._ready.done():
            await self._end()
            raise RuntimeError("The gateway was stopped while it started.")
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._end()

    def _begin(self) -> asyncio.Task[None]:
        """It starts, runs and stops in a task of its own, which the host's cancel scopes do not reach."""
        if self._life and not self._life.done():
            raise RuntimeError("This gateway is already running.")
        self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._leaving = asyncio.Event()
        self._is_starting = True
        self._baseline = new_baseline()
        self._life = asyncio.create_task(self._live(), name="chatspan", context=self._baseline.copy())
        return self._life

    async def _end(self) -> None:
        """Wait for the whole stop, however the caller is cancelled meanwhile. Raise what the start or stop raised."""
        life = self._life
        if life is None:
            return
        if self._is_starting and not self._leaving.is_set():
            life.cancel()
        self._leaving.set()
        cancellation = None
        # A cancelled anyio scope would cancel every wait anew, and this loop would spin.
        with anyio.CancelScope(shield=True):
            while not life.done():
                try:
                    await asyncio.wait([life])
                except asyncio.CancelledError as error:
                    cancellation = error
        self._life = None
        if not life.cancelled():
            life.result()
        if cancellation:
            raise cancellation

    async def _live(self) -> None:
        """All that a node has in memory is stale once others have taken over, so it then starts again as a new one."""
        await self._run_once()
        failures = 0
        while not self._leaving.is_set():
            try:
                await self._run_once()
                failures = 0
            except Exception as error:
                if not self._is_starting:
                    raise
                log.error("It cannot join yet: %s", self._secrets.describe(error))
                failures += 1
                await asyncio.sleep(net.back_off(failures, longest=5))

    async def _run_once(self) -> None:
        self._is_starting = True
        with ExitStack() as stack:
            stack.enter_context(self._secrets.kept_from_logs())
            raw_stream = None
            if self._raw_stream:
                raw_stream = RawStreamFile(self._raw_stream, self._secrets.scrub)
                stack.callback(raw_stream.close)
            setup = self.setup
            location = str(self._store or setup.config.store)
            self._secrets.learn(location)
            store = store_at(location, setup.base_dir, serving=True, lease_seconds=setup.config.limits.lease_seconds)
            earlier = getattr(self, "runtime", None)
            self.runtime = ServingRuntime(setup, store, self._secrets, self.load, raw_stream)
            if earlier:
                earlier.receivers.account_ended.set()  # `_accounts_ended` goes on with the new one
            async with self.runtime.running():
                store.supervised = True
                self._is_starting = False
                if not self._ready.done():
                    self._ready.set_result(None)
                await self._supervise(self.runtime)

    async def _supervise(self, runtime: ServingRuntime) -> None:
        """Return when the gateway is to stop, or this runtime cannot go on."""
        store = runtime.store
        async with anyio.create_task_group() as group:

            async def end_at(event: asyncio.Event) -> None:
                await event.wait()
                group.cancel_scope.cancel()

            for event in (self._leaving, store.fenced, store.lost):
                group.start_soon(end_at, event)
            group.start_soon(on_each, self._reload_asked, self._reload_on_signal)
            group.start_soon(keep_sweeping, store, runtime.config)
        if store.lost.is_set():
            log.error("The gateway stops, because %s.", store.problem)
            self._leaving.set()
        elif not self._leaving.is_set():
            log.error("Other nodes have taken over from this one, which drops its work and joins again.")

    async def _accounts_ended(self) -> None:
        while True:
            runtime = self.runtime
            runtime.receivers.account_ended.clear()
            states = [account.state for account in runtime.accounts.values()]
            if states and all(state in ("finished", "failed") for state in states):
                break
            await runtime.receivers.account_ended.wait()
        if "finished" in states:
            await runtime.settled()

"""`Gateway`: what a program builds, runs and stops."""

import asyncio
import itertools
import logging
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, Self

from chatspan.sdk import Address, Agent, Channel, Plugin, Reply, SendResult, SettingsError, validate_settings

from .config import Config
from .loading.config_file import ConfigFile
from .loading.setup import InCode, Setup
from .process import own_the_process
from .runtime import Runtime
from .store import store_at
from .tasks import Tasks, back_off, on_each
from .telemetry.logs import show_logs
from .telemetry.redaction import Secrets

log = logging.getLogger("chatspan")


class Gateway:
    """An agent, its accounts and its plugins. Whatever is wrong with them raises `SettingsError` here.

    `config` is a settings file, or a mapping with the same keys. What is passed in code is added to it:
    `agent` becomes the default agent, and `store` replaces that setting.
    """

    runtime: Runtime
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
        self._store, self._raw_stream = store, raw_stream
        self._secrets = Secrets()
        self._first_setup = self.load()
        self._stop_asked, self._reload_asked = asyncio.Event(), asyncio.Event()

    @property
    def setup(self) -> Setup:
        """The settings and plugins in force."""
        return self.runtime.setup if hasattr(self, "runtime") else self._first_setup

    def load(self) -> Setup:
        """Read the settings and the code that they name, afresh."""
        source = self._source
        if not isinstance(source, ConfigFile):
            return Setup(validate_settings(Config, source), Path.cwd(), self._in_code, self._secrets)
        config = source.read(self._secrets)
        if not (config.channels or self._in_code.channels):
            config = config.model_copy(update={"channels": {"terminal": {}}})
        try:
            return Setup(config, source.base_dir, self._in_code, self._secrets)
        except SettingsError as error:
            raise source.blame(self._secrets.scrub(str(error))) from None

    def run(self) -> None:
        """Be the program: serve until SIGINT or SIGTERM, and exit with one message if that cannot be done."""
        if asyncio._get_running_loop():
            raise RuntimeError("An event loop is already running here. Use `await gateway.serve()`.")
        show_logs()
        loop = own_the_process(on_stop=self.stop, on_hang_up=self._reload_asked.set)
        try:
            # `asyncio.run` would wait for a task that ignores cancellation.
            loop.run_until_complete(self.serve())
        except SettingsError as error:
            raise SystemExit(str(error)) from None
        finally:
            loop.close()

    async def serve(self) -> None:
        """Serve until `stop`, until cancelled, or until every account has finished or failed."""
        async with self:
            ended = asyncio.create_task(self._accounts_ended())
            stopped = asyncio.create_task(self._stop_asked.wait())
            try:
                await asyncio.wait([ended, stopped], return_when=asyncio.FIRST_COMPLETED)
            finally:
                ended.cancel()
                stopped.cancel()
        self._stop_asked.clear()
        accounts = self.runtime.accounts.values()
        if accounts and all(account.state == "failed" for account in accounts):
            raise SettingsError(
                f"No account is working, so the gateway has stopped: {', '.join(self.runtime.accounts)}."
            )

    def stop(self) -> None:
        self._stop_asked.set()

    async def reload(self) -> None:
        """Read the settings and plugins again and swap them in. After a `SettingsError`, nothing has changed."""
        await self._started().reloader.reload()

    async def _reload_on_signal(self) -> None:
        with suppress(SettingsError):  # it is in the log
            await self.reload()

    async def send(self, to: Address, reply: Reply) -> SendResult:
        """Send from the surrounding program, through the hooks and the outbox, while the gateway runs."""
        return await self._started().scope().context().send(to, reply)

    def _started(self) -> Runtime:
        if not hasattr(self, "runtime"):
            raise RuntimeError("The gateway has not started. Call this inside `async with gateway:`.")
        return self.runtime

    async def __aenter__(self) -> Self:
        """Run in the background for the length of an `async with`."""
        await self._start()
        self._rejoining = Tasks()
        if self.runtime.store.shared:
            self._rejoining.spawn(self._rejoin_when_fenced())
        return self

    async def _start(self) -> None:
        async with AsyncExitStack() as stack:
            stack.enter_context(self._secrets.kept_from_logs())
            raw_stream = None
            if self._raw_stream:
                from .agent.models.raw_stream import RawStream

                raw_stream = RawStream(self._raw_stream, self._secrets.scrub)
                stack.callback(raw_stream.close)
            self._secrets.learn(location := str(self._store or self.setup.config.store))
            lease_seconds = self.setup.config.limits.lease_seconds
            store = store_at(location, self.setup.base_dir, serving=True, lease_seconds=lease_seconds)
            self.runtime = Runtime(self.setup, store, self._secrets, raw_stream)
            self.runtime.reloader.load = self.load
            if isinstance(self._source, ConfigFile) and self._source.path:
                self.runtime.source = self._source
            await stack.enter_async_context(self.runtime.running())
            self.runtime.receivers.spawn(on_each(self._reload_asked, self._reload_on_signal))
            self._running, store.supervised = stack.pop_all(), True

    async def __aexit__(self, *exc_info: object) -> None:
        await self._rejoining.close()
        await self._running.aclose()

    async def _rejoin_when_fenced(self) -> None:
        """All that a node has in memory is stale once others have taken over, so it starts again as a new one."""
        while True:
            fenced = self.runtime
            await fenced.store.fenced.wait()
            log.error("Other nodes have taken over from this one, which drops its work and joins again.")
            await self._running.aclose()
            for failures in itertools.count(1):
                try:
                    await self._start()
                    break
                except Exception as error:
                    log.error("It cannot join yet: %s", self._secrets.describe(error))
                    await asyncio.sleep(back_off(failures, longest=5))
            fenced.account_ended.set()

    async def _accounts_ended(self) -> None:
        while True:
            runtime = self.runtime
            runtime.account_ended.clear()
            states = [account.state for account in runtime.accounts.values()]
            if states and all(state in ("finished", "failed") for state in states):
                break
            await runtime.account_ended.wait()
        if "finished" in states:
            await runtime.settled()

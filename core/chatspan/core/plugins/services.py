"""A plugin's life in a running gateway: its services, and the cleanup when it leaves."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from chatspan.core.base.deadline import isolated
from chatspan.core.base.tasks import back_off
from chatspan.core.store import Store
from chatspan.sdk import Context, SettingsError

from .registry import Registry
from .state import clean_up

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.app.setup import Setup

log = logging.getLogger("chatspan")

STOP_SECONDS = 1
_STEADY_SECONDS = 60
_RECORD = """INSERT INTO plugins (plugin_id, cleanups, removed) VALUES (?, ?, ?)
    ON CONFLICT (plugin_id) DO UPDATE SET cleanups = excluded.cleanups, removed = 0"""
_STRIKE = "UPDATE plugins SET cleanups = 0 WHERE plugin_id = ? AND cleanups > 0 RETURNING plugin_id"
_FORGET = "DELETE FROM plugins WHERE plugin_id = ?"
MARK_REMOVED = "UPDATE plugins SET removed = 1 WHERE plugin_id = ? RETURNING plugin_id"


class Services:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._running: list[asyncio.Task[None]] = []

    def start(self) -> None:
        runtime = self._runtime
        if not runtime.one_shot:
            self._running = [
                runtime.chores.spawn(self._keep_running(plugin_id, service))
                for plugin_id, loaded in runtime.setup.registry.plugins.items()
                for service in loaded.plugin.declared.services
            ]

    async def stop(self) -> None:
        """Cancel each. One that is slow to tidy up is cancelled again, and abandoned."""
        running, self._running = self._running, []
        for task in running:
            task.cancel()
        if running:
            _, late = await asyncio.wait(running, timeout=STOP_SECONDS)
            for task in late:
                log.warning("The service %s has not stopped within %d s.", task.get_name(), STOP_SECONDS)

    async def _keep_running(self, plugin_id: str, service: Callable[[Context], Awaitable[None]]) -> None:
        task = asyncio.current_task()
        assert task
        task.set_name(f'{getattr(service, "__name__", "")} of plugin "{plugin_id}"')

        async def serve() -> None:
            try:
                await service(self._runtime.scope().context(plugin_id=plugin_id))
            except Exception:
                if not task.cancelling():
                    raise
                log.exception("The service %s has failed while it was being stopped.", task.get_name())

        failures = 0
        while True:
            began = time.monotonic()
            try:
                return await isolated(None, serve(), STOP_SECONDS)
            except Exception:
                log.exception("The service %s has failed.", task.get_name())
            failures = 1 if time.monotonic() - began > _STEADY_SECONDS else failures + 1
            await asyncio.sleep(back_off(failures))


async def disabled_or_removed(store: Store, setup: "Setup") -> set[str]:
    """The plugins whose state is to be erased.

    One that is merely absent keeps its state: these may be the wrong settings, or only this node's.
    """
    removed = {plugin_id for (plugin_id,) in await store.query("SELECT plugin_id FROM plugins WHERE removed = 1")}
    return (removed | setup.config.plugins.keys()) - setup.registry.plugins.keys()


async def take_attendance(runtime: "Runtime") -> None:
    """Record the loaded plugins, and clean up after those that were disabled or removed meanwhile."""
    setup, store = runtime.setup, runtime.store
    rows = await store.query("SELECT plugin_id, cleanups, removed FROM plugins")
    for plugin_id, loaded in setup.registry.plugins.items():
        if (row := (plugin_id, len(loaded.plugin.declared.cleanups), 0)) not in rows:
            await store.write(_RECORD, *row)
    leaving = await disabled_or_removed(store, setup)
    for plugin_id, _, _ in rows:
        if plugin_id in leaving:
            await dismiss(runtime, plugin_id)


async def dismiss(runtime: "Runtime", plugin_id: str) -> None:
    """Remove all that is stored for a plugin, and tell it so, once. One without a table is never loaded."""
    scope, setup, commit = runtime.scope(), runtime.setup, runtime.store.commit()
    # Struck out first, so that a plugin which kills the process cannot do so at every start.
    untold = await runtime.store.write(_STRIKE, plugin_id)
    is_disabled = plugin_id in setup.config.plugins and plugin_id not in setup.registry.plugins
    if untold and is_disabled:
        try:
            alone = Registry.of_one(plugin_id, setup.config, setup.base_dir, setup.in_code.plugins)
        except SettingsError as error:
            log.warning("A disabled plugin's cleanup did not run, though its state is removed. %s", error)
        else:
            runtime.secrets.learn(alone.plugins[plugin_id].config)
            scope.use(setup.with_plugin(alone.plugins[plugin_id]))
    await clean_up(scope, scope.context(), commit, "disable", plugin_id)
    await commit.add(_FORGET, plugin_id).apply()
    await runtime.store.purge_deleted()

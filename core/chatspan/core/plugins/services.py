"""Plugins' services: functions that run for as long as the gateway does."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from chatspan.core.base.deadline import isolated
from chatspan.core.base.tasks import Tasks
from chatspan.sdk import Context
from chatspan.sdk.net import back_off

from .scope import Scopes

log = logging.getLogger("chatspan")

STOP_SECONDS = 1
_STEADY_SECONDS = 60
"""A service that has run for this long before it fails starts its back-off afresh."""


class Services:
    """Runs the services of the plugins in force. One that fails is started again; one that returns is not."""

    def __init__(self, scopes: Scopes, tasks: Tasks) -> None:
        self._scopes = scopes
        self._tasks = tasks
        self._running: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._running = [
            self._tasks.spawn(self._keep_running(plugin_id, service))
            for plugin_id, loaded in self._scopes.plugins.value.plugins.items()
            for service in loaded.plugin.declared.services
        ]

    async def stop(self) -> None:
        """Cancel each service. One that is slow to tidy up is cancelled again, and abandoned."""
        running = self._running
        self._running = []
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
                await service(self._scopes.new().context(plugin_id=plugin_id))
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

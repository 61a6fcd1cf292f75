"""The operations by name, with their parameters checked. The JSON API and the page both call them here."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from pydantic import create_model

from chatspan.core.base.current import Current
from chatspan.core.config import Config
from chatspan.core.plugins.registry import Registry
from chatspan.core.schedule.jobs import Jobs
from chatspan.core.store import Store, StoreUnavailable
from chatspan.sdk import Settings, SettingsError, nearest, validate_settings

from . import NotFound, approvals, cron, dead_letters, pairing, sessions, status, why
from .health import Health
from .plugins import PluginControl

Operation = Callable[..., Awaitable[object]]

_READ_SECONDS = 10
_CHANGE_SECONDS = 60


class Api:
    """An operation's parameters are those of its function that `partial` leaves open, checked by their annotations."""

    def __init__(
        self,
        store: Store,
        health: Health,
        config: Current[Config],
        plugins: Current[Registry],
        plugin_control: PluginControl,
        jobs: Callable[[], Jobs],
    ) -> None:
        self._store = store
        self._health = health
        self._plugins = plugins
        self.reads: dict[str, Operation] = {
            "status": self._status,
            "traffic": partial(status.traffic, store),
            "why": partial(why.why, store),
            "pairing.list": partial(pairing.listing, store),
            "approvals.list": partial(approvals.listing, store),
            "sessions.list": partial(sessions.listing, store),
            "sessions.show": partial(sessions.show, store),
            "sessions.export": partial(sessions.export, store),
            "outbox.list": partial(dead_letters.listing, store),
            "outbox.show": partial(dead_letters.show, store),
            "cron.list": partial(cron.listing, store),
            "plugins.list": plugin_control.listing,
        }
        self.changes: dict[str, Operation] = {
            "pairing.approve": partial(pairing.approve, store),
            "pairing.revoke": partial(pairing.revoke, store),
            "approvals.decide": partial(approvals.decide, store, "admin"),
            "approvals.revoke": partial(approvals.revoke, store),
            "sessions.reset": partial(sessions.end, store, None, "reset"),
            "sessions.delete": partial(sessions.end, store, None, "delete"),
            "sessions.plugin_patch": self._plugin_patch,
            "outbox.retry": partial(dead_letters.retry, store),
            "outbox.drop": partial(dead_letters.drop, store),
            "cron.add": partial(cron.save, jobs, config, True),
            "cron.edit": partial(cron.save, jobs, config, False),
            "cron.run": partial(cron.run, store),
            "cron.remove": partial(cron.remove, store),
            "plugins.enable": partial(plugin_control.switch, True),
            "plugins.disable": partial(plugin_control.switch, False),
            "reload": plugin_control.reload,
        }
        self._parameters: dict[str, type[Settings]] = {}

    async def call(self, name: str, params: Mapping[str, Any]) -> Any:
        """Raises `ValueError`, or `StoreUnavailable`."""
        operation = self.reads.get(name) or self.changes.get(name)
        if operation is None:
            raise NotFound(f'There is no method "{name}". {nearest(name, [*self.reads, *self.changes])}')
        if any(isinstance(value, str) and "\0" in value for value in params.values()):
            raise ValueError("A parameter holds a NUL character.")
        if name not in self._parameters:
            self._parameters[name] = _parameters_of(operation)
        if name != "status" and (problem := self._health.now().store_problem):
            raise StoreUnavailable(f"The store cannot be written: {problem}")
        try:
            checked = validate_settings(self._parameters[name], params)
            async with asyncio.timeout(_READ_SECONDS if name in self.reads else _CHANGE_SECONDS):
                return await operation(**dict(checked))
        except SettingsError as error:
            raise ValueError(str(error)) from None
        except TimeoutError:
            raise StoreUnavailable("The store has not answered. A change may still be made.") from None

    async def _status(self) -> status.Status:
        here = self._health.now()
        if here.store_problem:  # reads would wait behind the write that is stuck
            return status.Status(True, here.problems(), [here], {}, 0, 0)
        return await status.status(self._store, here)

    async def _plugin_patch(self, key: str, plugin_id: str, name: str, patch: sessions.Patch) -> sessions.Session:
        return await sessions.plugin_patch(self._store, self._plugins.value, key, plugin_id, name, patch)


def _parameters_of(operation: Operation) -> type[Settings]:
    fields: dict[str, Any] = {
        name: (each.annotation, ... if each.default is each.empty else each.default)
        for name, each in inspect.signature(operation).parameters.items()
    }
    return create_model("Parameters", __base__=Settings, **fields)

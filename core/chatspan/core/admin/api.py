"""The operations by name, with their parameters checked. The JSON API and the page both call them here."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import create_model

from chatspan.core.store import StoreUnavailable
from chatspan.sdk import Settings, SettingsError, nearest, validate_settings

from . import NotFound, approvals, cron, dead_letters, pairing, plugins, sessions, status, why

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime

Operation = Callable[..., Awaitable[object]]

_READ_SECONDS = 10
_CHANGE_SECONDS = 60


class Api:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, store = runtime, runtime.store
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
            "plugins.list": partial(plugins.listing, runtime),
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
            "cron.add": partial(cron.save, runtime, True),
            "cron.edit": partial(cron.save, runtime, False),
            "cron.run": partial(cron.run, store),
            "cron.remove": partial(cron.remove, store),
            "plugins.enable": partial(plugins.switch, runtime, True),
            "plugins.disable": partial(plugins.switch, runtime, False),
            "reload": partial(plugins.reload, runtime),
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
        if name != "status" and (problem := self._runtime.health.now().store_problem):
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
        here = self._runtime.health.now()
        if here.store_problem:  # reads would wait behind the write that is stuck
            return status.Status(True, here.problems(), [here], {}, 0, 0)
        return await status.status(self._runtime.store, here)

    async def _plugin_patch(self, key: str, plugin_id: str, name: str, patch: sessions.Patch) -> sessions.Session:
        registry = self._runtime.setup.registry
        return await sessions.plugin_patch(self._runtime.store, registry, key, plugin_id, name, patch)


def _parameters_of(operation: Operation) -> type[Settings]:
    fields: dict[str, Any] = {
        name: (each.annotation, ... if each.default is each.empty else each.default)
        for name, each in inspect.signature(operation).parameters.items()
    }
    return create_model("Parameters", __base__=Settings, **fields)

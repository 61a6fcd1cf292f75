"""Swapping the settings and plugins of a running gateway, whole or not at all."""

import asyncio
import importlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from chatspan.core.accounts.access import ALL_GRANTS
from chatspan.core.accounts.account import Account
from chatspan.core.agent.history import lifecycle
from chatspan.core.base.deadline import Overdue, isolated, within
from chatspan.core.config.importing import file_of, forget_files, imported_files, modules_of
from chatspan.core.outbound.send_job import SEND_SECONDS
from chatspan.core.plugins.services import disabled_or_removed, dismiss, take_attendance
from chatspan.core.plugins.state import clean_up
from chatspan.sdk import Channel, ChannelSettings, Checks, Connects, GatewayEvent, SettingsError, hooks

from .setup import Setup

if TYPE_CHECKING:
    from chatspan.core.inbound.session import Session

    from .runtime import Runtime

log = logging.getLogger("chatspan")

FIXED_SETTINGS = ("store", "http", "admin", "telemetry")
"""What a process reads once, when it starts."""
_LIVE_KEYS = ChannelSettings.model_fields.keys() - {"rate_limit"}  # an adapter may build its client by that
_OPEN_SECONDS = 30


class Reloader:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.load: Callable[[], Setup] | None = None
        self._loaded_at = time.time()
        self._lock = asyncio.Lock()
        self.unclosed: list[Setup | Connects] = []
        """What is open but not in force. The runtime closes it, should it stop first."""

    async def reload(self) -> None:
        """Raises `SettingsError`, and then nothing has changed."""
        if self.load is None or self._runtime.closing:
            raise SettingsError("Only a gateway that is serving can be reloaded.")
        # In a task of its own, which a stop cancels but a caller who gives up does not.
        task = self._runtime.receivers.spawn(self._attempt(self.load))
        await asyncio.wait([task])
        if task.cancelled():
            raise SettingsError("The gateway is stopping.")
        if problem := task.result():
            raise SettingsError(problem)

    async def _attempt(self, load: Callable[[], Setup]) -> str | None:
        runtime = self._runtime
        async with self._lock:
            began, imported_before = time.time(), imported_files()
            try:
                importlib.invalidate_caches()  # a plugin may have been installed since the start
                new = load()
                self._check(runtime.setup, new)
                kept = {id: each for id, each in runtime.accounts.items() if self._stays(each, new)}
                await self._open(new, [each for id, each in new.channels.items() if id not in kept])
            except Exception as error:
                forget_files(imported_files() - imported_before)
                known = isinstance(error, SettingsError)
                problem = runtime.secrets.scrub(str(error)) if known else runtime.secrets.describe(error)
                log.error("Not reloaded, so the old settings stay in force. %s", problem, exc_info=not known)
                return problem
            self._loaded_at = began
            try:
                with runtime.sessions.turnstile.pause():
                    dismissed = await self._take_leave(new)
                    await lifecycle.follow_links(runtime, new)
                    await self._swap(new, kept, dismissed)
            finally:
                runtime.progressed()
        log.info("Reloaded.")
        return None

    def _check(self, old: Setup, new: Setup) -> None:
        for key in FIXED_SETTINGS:
            if getattr(old.config, key) != getattr(new.config, key):
                raise SettingsError(
                    f"{key}: this cannot change while the gateway runs. Put it back, or stop and start the process."
                )
        only_terminal: dict[str, Any] = {"terminal": {}}  # what settings with no account are given
        if new.config.channels == only_terminal and old.config.channels != only_terminal:
            raise SettingsError("channels: no account is left. To run without one, stop and start the process.")

    def _stays(self, account: Account, new: Setup) -> bool:
        """Its adapter and the adapter's own settings are the same, so it can keep its connection."""
        channel = new.channels.get(account.id)
        if channel is None or channel is account.channel:
            return channel is not None
        old_keys, new_keys = (
            {key: value for key, value in setup.config.channels[account.id].items() if key not in _LIVE_KEYS}
            for setup in (self._runtime.setup, new)
        )
        return old_keys == new_keys and not ("path" in new_keys and _is_edited(channel, self._loaded_at))

    async def _open(self, new: Setup, channels: list[Channel]) -> None:
        opened: list[Setup | Connects] = []
        try:
            for each in (*_connecting(channels), new):
                opened.append(each)
                self.unclosed.append(each)
                await isolated(_OPEN_SECONDS, each.open())
            for channel in channels:
                await _refuse_faults(channel)
        except Exception:
            await self._close(opened)
            raise

    async def _take_leave(self, new: Setup) -> set[str]:
        """Tell the old plugins, and give the ids of those whose state was erased."""
        runtime = self._runtime
        await lifecycle.end_active_sessions(runtime, "restart")
        await runtime.services.stop()
        scope = runtime.scope()
        await scope.observe(hooks.gateway_stop, GatewayEvent("restart"), scope.context())
        dismissed = await disabled_or_removed(runtime.store, new) & scope.setup.registry.plugins.keys()
        for plugin_id in scope.setup.registry.plugins:
            if plugin_id in dismissed:
                await dismiss(runtime, plugin_id)
            else:
                await clean_up(scope, scope.context(), runtime.store.commit(), "restart", plugin_id)
        return dismissed

    async def _swap(self, new: Setup, kept: dict[str, Account], dismissed: set[str]) -> None:
        runtime = self._runtime
        grants = await runtime.store.query(ALL_GRANTS)

        # Nothing is awaited in this block, so no event meets a mixture of old and new.
        old, gone = runtime.setup, [each for id, each in runtime.accounts.items() if id not in kept]
        for account in kept.values():
            # In place, since the adapter's parts hold this object too.
            vars(account.settings).update({key: getattr(new.channels[account.id].settings, key) for key in _LIVE_KEYS})
            new.channels[account.id] = account.channel
            still_used = old.files & {file_of(account.channel)}
            old.files, new.files = old.files - still_used, new.files | still_used
        runtime.accounts = {id: kept.get(id) or Account(runtime, each) for id, each in new.channels.items()}
        for account in runtime.accounts.values():
            account.access.load(grants)
        runtime.setup, runtime.resumed_at = new, time.time()
        in_force = {id(each) for each in (new, *new.channels.values())}
        retired = [old, *_connecting(account.channel for account in gone)]
        self.unclosed = [each for each in self.unclosed if id(each) not in in_force] + retired

        runtime.chores.spawn(self._retire(old, retired, dismissed))
        await take_attendance(runtime)
        await runtime.schedule.reloaded()
        await runtime.announce_start("restart")
        failed = [account for account in kept.values() if account.state == "failed"]
        added = [account for id, account in runtime.accounts.items() if id not in kept]
        await runtime.placement.accounts_changed([*gone, *failed], [*added, *failed])
        runtime.account_ended.set()
        for account in kept.values():
            if account.state == "receiving":
                runtime.chores.spawn(account.sync_menu())

    async def _retire(self, old: Setup, resources: list[Setup | Connects], dismissed: set[str]) -> None:
        """Close what the old set had open, once the work that began on it has ended."""
        runtime = self._runtime
        for session in list(runtime.sessions.busy.values()):
            await runtime.until(partial(_is_past, session, old))
        async with self._lock:  # the accounts that left have stopped receiving
            for plugin_id in dismissed - runtime.setup.registry.plugins.keys():
                await dismiss(runtime, plugin_id)  # a turn may have written to its state meanwhile
        with suppress(Overdue):  # sends that are on their way, and background handlers
            await within(SEND_SECONDS, runtime.until(lambda: not (runtime.outbox.open or runtime.background)))
        await self._close(resources)
        forget_files(old.files)

    async def _close(self, resources: list[Setup | Connects]) -> None:
        for each in resources:
            try:
                await isolated(_OPEN_SECONDS, each.close())
            except Exception as error:
                log.warning("Could not close %s: %s", type(each).__name__, self._runtime.secrets.describe(error))
            self.unclosed = [other for other in self.unclosed if other is not each]


async def _refuse_faults(channel: Channel) -> None:
    """A bad token would otherwise show only after the swap, when the working connection is gone."""
    for finding in await isolated(_OPEN_SECONDS, channel.check()) if isinstance(channel, Checks) else ():
        if finding.level == "fault":
            raise SettingsError(f"channels.{channel.account_id}: {finding.message} {finding.fix or ''}")


def _is_edited(channel: Channel, since: float) -> bool:
    """Its file, or a neighbour that it imports. One that is moved or synced into place has only a new ctime."""
    files = [each.__file__ for each in modules_of({file_of(channel)}).values()]
    try:
        return any(max(stat.st_mtime, stat.st_ctime) > since for stat in map(os.stat, filter(None, files)))
    except FileNotFoundError:
        return True


def _connecting(channels: Iterable[Channel]) -> list[Connects]:
    return [channel for channel in channels if isinstance(channel, Connects)]


def _is_past(session: "Session", old: Setup) -> bool:
    works = [*session.arrivals[:1], *([session.run.work] if session.run else [])]
    return all(work.scope.setup is not old for work in works)

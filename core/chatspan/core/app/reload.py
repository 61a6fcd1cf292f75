"""Swapping the settings and plugins of a running gateway, whole or not at all.

A reload has two halves. The first builds and opens the new setup beside the old, and may fail with nothing changed. The
second cannot fail: it holds back new turns, stops the old plugins, and puts the new setup in force. Turns that are
running keep the old one, which is closed once they have ended.
"""

import asyncio
import importlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from chatspan.core.accounts.access import ALL_GRANTS
from chatspan.core.accounts.account import Account
from chatspan.core.admin.session_tasks.links import Links
from chatspan.core.base.deadline import Overdue, isolated, within
from chatspan.core.config.importing import file_of, forget_files, imported_files, modules_of
from chatspan.core.inbound.session import Session
from chatspan.core.outbound.send_job import SEND_SECONDS
from chatspan.core.plugins.cleanup import clean_up
from chatspan.core.schedule.service import Schedule
from chatspan.sdk import Channel, ChannelSettings, Checks, Connects, SettingsError

from .runtime import Runtime
from .setup import Setup

log = logging.getLogger("chatspan")

FIXED_SETTINGS = ("store", "http", "admin", "telemetry")
"""What a process reads once, when it starts."""
_LIVE_KEYS = ChannelSettings.model_fields.keys() - {"rate_limit"}  # an adapter may build its client by that one
"""The keys of an account that can change while it stays connected."""
_OPEN_SECONDS = 30


class Reloader:
    def __init__(self, runtime: Runtime, load: Callable[[], Setup], schedule: Schedule, links: Links) -> None:
        self._runtime = runtime
        self._load = load
        self._schedule = schedule
        self._links = links
        self._loaded_at = time.time()
        self._lock = asyncio.Lock()

    async def reload(self) -> None:
        """Raises `SettingsError`, and then nothing has changed."""
        # In a task of its own, which a stop cancels but a caller who gives up does not.
        task = self._runtime.receiving.spawn(self._attempt())
        await asyncio.wait([task])
        if task.cancelled():
            raise SettingsError("The gateway is stopping.")
        if problem := task.result():
            raise SettingsError(problem)

    async def _attempt(self) -> str | None:
        """Gives what is wrong with the new settings, if anything."""
        runtime = self._runtime
        async with self._lock:
            began = time.time()
            imported_before = imported_files()
            try:
                importlib.invalidate_caches()  # a plugin may have been installed since the start
                new = self._load()
                _check_changes(runtime.setup, new)
                kept = {id: each for id, each in runtime.accounts.items() if self._stays_connected(each, new)}
                await self._open(new, [each for id, each in new.channels.items() if id not in kept])
            except Exception as error:
                forget_files(imported_files() - imported_before)
                is_known = isinstance(error, SettingsError)
                problem = runtime.secrets.scrub(str(error)) if is_known else runtime.secrets.describe(error)
                log.error("Not reloaded, so the old settings stay in force. %s", problem, exc_info=not is_known)
                return problem
            self._loaded_at = began
            try:
                with runtime.sessions.limiter.pause():
                    dismissed = await self._stop_old_plugins(new)
                    if await self._links.follow_settings(new.config):
                        await runtime.placement.claim_inbox()  # the moves go before any message under the new links
                    await self._swap(new, kept, dismissed)
            finally:
                runtime.progress.notify()
        log.info("Reloaded.")
        return None

    def _stays_connected(self, account: Account, new: Setup) -> bool:
        """Its adapter and the adapter's own settings are the same, so it can keep its connection."""
        channel = new.channels.get(account.id)
        if channel is None or channel is account.channel:  # the latter was passed in code
            return channel is not None
        new_keys = _connection_keys(new, account.id)
        if _connection_keys(self._runtime.setup, account.id) != new_keys:
            return False
        return not ("path" in new_keys and _is_edited(channel, self._loaded_at))

    async def _open(self, new: Setup, channels: list[Channel]) -> None:
        opened: list[Setup | Connects] = []
        try:
            for resource in (*_with_clients(channels), new):
                opened.append(resource)
                self._runtime.unclosed.append(resource)
                await isolated(_OPEN_SECONDS, resource.open())
            for channel in channels:
                await _refuse_faults(channel)
        except Exception:
            await self._close(opened)
            raise

    async def _stop_old_plugins(self, new: Setup) -> set[str]:
        """Gives the ids of those whose state was erased."""
        runtime = self._runtime
        await runtime.stop_plugins("restart")
        scope = runtime.scopes.new()
        leaving = await runtime.plugin_records.disabled_or_removed(new.registry)
        for plugin_id in scope.registry.plugins:
            if plugin_id in leaving:
                await runtime.plugin_records.dismiss(plugin_id)
            else:
                await clean_up(scope, scope.context(), runtime.store.commit(), "restart", plugin_id)
        return leaving & scope.registry.plugins.keys()

    async def _swap(self, new: Setup, kept: dict[str, Account], dismissed: set[str]) -> None:
        runtime = self._runtime
        grants = await runtime.store.query(ALL_GRANTS)

        # Nothing is awaited in this block, so no event meets a mixture of old and new.
        old = runtime.setup
        gone = [account for id, account in runtime.accounts.items() if id not in kept]
        for account in kept.values():
            _carry_over(account, old, new)
        added = [runtime.new_account(channel) for id, channel in new.channels.items() if id not in kept]
        by_id = kept | {account.id: account for account in added}
        runtime.accounts.clear()
        runtime.accounts.update({id: by_id[id] for id in new.channels})
        for account in runtime.accounts.values():
            account.access.load(grants)
        for account in added:
            runtime.receivers.attach(account)
        runtime.put_in_force(new)
        in_force = {id(each) for each in (new, *new.channels.values())}
        retired = [old, *_with_clients(account.channel for account in gone)]
        runtime.unclosed = [each for each in runtime.unclosed if id(each) not in in_force] + retired

        runtime.housekeeping.spawn(self._retire(old, retired, dismissed))
        await runtime.plugin_records.sync()
        await self._schedule.reloaded()
        await runtime.start_plugins("restart")
        failed = [account for account in kept.values() if account.state == "failed"]  # they get another try
        await runtime.placement.accounts_changed([*gone, *failed], [*added, *failed])
        runtime.receivers.account_ended.set()
        for account in kept.values():
            if account.state == "receiving":
                runtime.receivers.sync_menu(account)

    async def _retire(self, old: Setup, resources: list[Setup | Connects], dismissed: set[str]) -> None:
        """Close what the old setup had open, once the work that began on it has ended."""
        runtime = self._runtime
        for session in list(runtime.sessions.busy.values()):
            await runtime.until(partial(_is_done_with, session, old))
        async with self._lock:  # once it is free, the accounts that left have stopped receiving
            for plugin_id in dismissed - runtime.setup.registry.plugins.keys():
                await runtime.plugin_records.dismiss(plugin_id)  # a turn may have written to its state meanwhile
        with suppress(Overdue):  # sends that are on their way, and background handlers
            await within(SEND_SECONDS, runtime.until(lambda: not (runtime.outbox.open or runtime.background)))
        await self._close(resources)
        forget_files(old.files)

    async def _close(self, resources: list[Setup | Connects]) -> None:
        runtime = self._runtime
        for resource in resources:
            try:
                await isolated(_OPEN_SECONDS, resource.close())
            except Exception as error:
                log.warning("Could not close %s: %s", type(resource).__name__, runtime.secrets.describe(error))
            runtime.unclosed = [other for other in runtime.unclosed if other is not resource]


def _check_changes(old: Setup, new: Setup) -> None:
    for key in FIXED_SETTINGS:
        if getattr(old.config, key) != getattr(new.config, key):
            raise SettingsError(
                f"{key}: this cannot change while the gateway runs. Put it back, or stop and start the process."
            )
    only_terminal: dict[str, Any] = {"terminal": {}}  # what settings with no account are given
    if new.config.channels == only_terminal and old.config.channels != only_terminal:
        raise SettingsError("channels: no account is left. To run without one, stop and start the process.")


def _connection_keys(setup: Setup, account_id: str) -> dict[str, Any]:
    return {key: value for key, value in setup.config.channels[account_id].items() if key not in _LIVE_KEYS}


def _carry_over(account: Account, old: Setup, new: Setup) -> None:
    """The connected adapter takes the place of the one that the new setup has built, and gets its live settings."""
    new_settings = new.channels[account.id].settings
    # In place, since the adapter's parts hold this object too.
    vars(account.settings).update({key: getattr(new_settings, key) for key in _LIVE_KEYS})
    new.channels[account.id] = account.channel
    still_used = old.files & {file_of(account.channel)}
    old.files -= still_used
    new.files |= still_used


async def _refuse_faults(channel: Channel) -> None:
    """A bad token would otherwise show only after the swap, when the working connection is gone."""
    if not isinstance(channel, Checks):
        return
    for finding in await isolated(_OPEN_SECONDS, channel.check()):
        if finding.level == "fault":
            raise SettingsError(f"channels.{channel.account_id}: {finding.message} {finding.fix or ''}")


def _is_edited(channel: Channel, since: float) -> bool:
    """Its file, or a neighbour that it imports. One that is moved or synced into place has only a new ctime."""
    files = [module.__file__ for module in modules_of({file_of(channel)}).values() if module.__file__]
    try:
        return any(max(stat.st_mtime, stat.st_ctime) > since for stat in map(os.stat, files))
    except FileNotFoundError:
        return True


def _with_clients(channels: Iterable[Channel]) -> list[Connects]:
    return [channel for channel in channels if isinstance(channel, Connects)]


def _is_done_with(session: Session, old: Setup) -> bool:
    """Only the row being taken in and the running turn can be using it. The others switch when their turn comes."""
    items = [*session.arrivals[:1], *([session.run.item] if session.run else [])]
    return all(item.scope.registry is not old.registry for item in items)

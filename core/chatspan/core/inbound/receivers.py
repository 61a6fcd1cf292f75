"""Running the adapters: their receive loops, which reconnect until an account ends, and their command menus."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakSet

import msgspec

from chatspan.core.accounts.account import Account
from chatspan.core.base import clock
from chatspan.core.base.current import Current
from chatspan.core.base.deadline import isolated
from chatspan.core.base.progress import Progress
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import Tasks
from chatspan.core.plugins.registry import Registry
from chatspan.core.store import Commit, Store
from chatspan.sdk import ChannelFatal, InboundEvent, Inbox, MenuEntry, Menus, RouteHandler, SettingsError
from chatspan.sdk.net import back_off

from . import account_state
from .commands import Commands
from .inbox import Supervisor
from .pairing import Pairing

if TYPE_CHECKING:
    from .server import Server

log = logging.getLogger("chatspan")

MAX_MENU = 100
_SET_MENU_SECONDS = 60
_STEADY_SECONDS = 60
"""After a connection that has lasted this long, the back-off begins again."""
_DISCONNECT_SECONDS = 4
_STOP_SECONDS = 5


@dataclass(eq=False, repr=False)
class Receivers:
    """Runs the accounts' adapters. It is the `Supervisor` of their inboxes."""

    _: KW_ONLY
    store: Store
    plugins: Current[Registry]
    secrets: Secrets
    progress: Progress
    receiving: Tasks
    housekeeping: Tasks
    pairing: Pairing
    commands: Commands
    new_inbox: Callable[[Account, Supervisor], Inbox]

    def __post_init__(self) -> None:
        self._loops: dict[Account, asyncio.Task[None]] = {}
        self._have_connected: WeakSet[Account] = WeakSet()
        self.account_ended = asyncio.Event()
        self.on_seen: list[Callable[[str, InboundEvent, Commit], object]] = []
        """Told of each event of an account, admitted or not, before the commit that stores it."""

    @cached_property
    def server(self) -> "Server":
        """Made at its first use, since aiohttp's server is slow to import and most adapters need none."""
        from .server import Server

        return Server(self.plugins.value.config.http)

    def attach(self, account: Account) -> None:
        """Give a new account its inbox."""
        account.inbox = self.new_inbox(account, self)

    def start(self, account: Account) -> None:
        account.state = "starting"
        self.receiving.spawn(clock.settled())  # so that rows are dated well from the first one on
        self._loops[account] = self.receiving.spawn(self._keep_receiving(account))

    async def stop(self, accounts: Iterable[Account]) -> None:
        """End these accounts' loops. An adapter that will not end is left behind."""
        loops = [self._loops.pop(account) for account in accounts if account in self._loops]
        ending = [loop for loop in loops if loop.cancel()]
        if ending:
            await asyncio.wait(ending, timeout=_STOP_SECONDS)

    def sync_menu(self, account: Account) -> None:
        self.housekeeping.spawn(self._sync_menu(account))

    def heard_from(self, account: Account) -> None:
        account.alive_at = time.time()
        account.problem = None
        if account.state == "starting":
            account.state = "receiving"
            log.info("%s: connected.%s", account.id, f" {account.link}" if account.link else "")
            self.progress.notify()
        if account not in self._have_connected:
            self._have_connected.add(account)
            self.sync_menu(account)

    def has_ended(self, account: Account) -> None:
        self.account_ended.set()
        self.progress.notify()

    def route(self, path: str, handler: RouteHandler, max_bytes: int) -> AbstractAsyncContextManager[None]:
        return self.server.route(path, handler, max_bytes)

    async def _sync_menu(self, account: Account) -> None:
        """Give the platform the commands, if they differ from those it was last given."""
        if not isinstance(account.channel, Menus):
            return
        commands = self.commands.listed(self.plugins.value)[:MAX_MENU]
        menu = [MenuEntry(command.name, command.description) for command in commands]
        digest = hashlib.sha256(msgspec.json.encode((account.bot_id, menu))).hexdigest()
        if await account_state.get(self.store, account.id, "menu") == digest:
            return
        try:
            await isolated(_SET_MENU_SECONDS, account.channel.set_commands(menu))
        except Exception as error:
            log.warning("%s: the command menu was not updated: %s", account.id, self.secrets.describe(error))
        else:
            await account_state.put(self.store.commit(), account.id, "menu", digest).apply()

    async def _keep_receiving(self, account: Account) -> None:
        await self.pairing.offer_ownership(account)
        failures = 0
        while True:
            began = time.monotonic()
            problem = "its connection ended"
            try:
                await isolated(None, account.channel.receive(account.inbox), _DISCONNECT_SECONDS)
            except (ChannelFatal, SettingsError) as error:
                account.state = "failed"
                account.problem = self.secrets.storable(error)
                log.error("%s has stopped: %s", account.id, account.problem)
            except Exception as error:
                problem = self.secrets.describe(error)
                is_bug = not failures and isinstance(error, TypeError | AttributeError | NameError | KeyError)
                log.log(logging.ERROR if is_bug else logging.DEBUG, "%s: receiving failed", account.id, exc_info=True)
            if account.state in ("finished", "failed"):
                self.has_ended(account)
                return
            failures = 1 if time.monotonic() - began > _STEADY_SECONDS else failures + 1
            account.state = "starting"
            account.inbox.trouble(f"{problem}; reconnecting")
            await asyncio.sleep(back_off(failures))

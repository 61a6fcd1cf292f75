"""Keeping the command menu that a platform shows in line with the commands in force."""

import hashlib
import logging

import msgspec

from chatspan import sdk
from chatspan.core.accounts.account import Account
from chatspan.core.base.current import Current
from chatspan.core.base.deadline import isolated
from chatspan.core.base.redaction import Secrets
from chatspan.core.plugins.registry import Registry
from chatspan.core.store import Store

from . import account_state
from .commands import Commands

log = logging.getLogger("chatspan")

MAX_MENU = 100
_SET_SECONDS = 60


class CommandMenus:
    def __init__(self, store: Store, secrets: Secrets, plugins: Current[Registry], commands: Commands) -> None:
        self._store = store
        self._secrets = secrets
        self._plugins = plugins
        self._commands = commands

    async def sync(self, account: Account) -> None:
        """Give the platform the commands, if they differ from those it was last given."""
        if not isinstance(account.channel, sdk.Menus):
            return
        commands = self._commands.listed(self._plugins.value)[:MAX_MENU]
        menu = [sdk.MenuEntry(command.name, command.description) for command in commands]
        digest = hashlib.sha256(msgspec.json.encode((account.bot_id, menu))).hexdigest()
        if await account_state.get(self._store, account.id, "menu") == digest:
            return
        try:
            await isolated(_SET_SECONDS, account.channel.set_commands(menu))
        except Exception as error:
            log.warning("%s: the command menu was not updated: %s", account.id, self._secrets.describe(error))
        else:
            await account_state.put(self._store.commit(), account.id, "menu", digest).apply()

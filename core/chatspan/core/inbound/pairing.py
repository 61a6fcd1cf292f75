"""How a stranger gets in: with a pairing code that an owner approves, or with the code that makes the first owner."""

import hashlib
import logging
import secrets
import sys
import time

from cachetools import TTLCache

from chatspan.core.accounts.access import grant
from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.base import clock
from chatspan.core.base.caches import expiring
from chatspan.core.base.tasks import BackgroundTasks
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.plugins.scope import Scope, Scopes
from chatspan.core.store import Commit, Store
from chatspan.sdk import Context, InboundEvent, PairingRequested, Sender, hooks

from .item import context_of

log = logging.getLogger("chatspan")

CODE_SECONDS = 3600
OWNER_CODE_SECONDS = 24 * 3600
MAX_PENDING = 20
_ALPHABET = "ABCDEFGHJKLMNPQRSTUVWXYZ23456789"

_EXPIRE = "DELETE FROM pairing WHERE expires_at < ?"
_REQUEST = f"""INSERT INTO pairing (code, account_id, sender_id, sender_name, expires_at)
    SELECT ?, ?, ?, ?, CAST(? AS DOUBLE PRECISION)
    WHERE (SELECT count(*) FROM pairing WHERE account_id = ?) < {MAX_PENDING} ON CONFLICT DO NOTHING RETURNING code"""
_DROP_OWNER_CODES = "DELETE FROM grants WHERE account_id = ? AND kind = 'owner_code'"
_DROP_OLD_OWNER_CODES = f"{_DROP_OWNER_CODES} AND CAST(value AS DOUBLE PRECISION) < ?"


def new_code(length: int) -> str:
    return "".join(secrets.choice(_ALPHABET) for _ in range(length))


async def issue_owner_code(store: Store, account_id: str) -> str:
    """A code that makes whoever sends it the account's first owner. Only its hash is stored."""
    code = new_code(12)
    commit = store.commit().add(_DROP_OLD_OWNER_CODES, account_id, clock.earliest())
    await grant(store, commit, account_id, "owner_code", _digest(code), str(time.time() + OWNER_CODE_SECONDS)).apply()
    return code


def _digest(code: str) -> str:
    return hashlib.sha256(code.upper().encode()).hexdigest()


class Pairing:
    def __init__(
        self, store: Store, accounts: Accounts, scopes: Scopes, dispatcher: Dispatcher, background: BackgroundTasks
    ) -> None:
        self._store = store
        self._accounts = accounts
        self._scopes = scopes
        self._dispatcher = dispatcher
        self._background = background
        self._asked: TTLCache[tuple[str, str], bool] = expiring(MAX_PENDING * 10, 60)
        """Who has asked lately. Once it is full, a flood causes no more writes or log lines until entries expire."""

    async def offer_ownership(self, account: Account) -> None:
        if not account.access.owners:
            code = await issue_owner_code(self._store, account.id)
            await self._accounts.load_grants(self._store)
            # Not logged: a log travels further than the terminal does.
            print(
                f"{account.id} has no owner yet. To become it, send the bot this one-time code "
                f"in a direct message: {code}",
                file=sys.stderr,
                flush=True,
            )

    def claims_ownership(self, account: Account, event: InboundEvent, commit: Commit) -> bool:
        """If the event holds a valid owner code, make its sender the owner. The event then goes no further."""
        access = account.access
        words = event.content[:64].split()  # a link's "/start CODE" counts too
        if access.owners or event.chat.kind != "direct" or event.sender.is_bot or not words:
            return False
        if float(access.owner_codes.get(_digest(words[-1]), 0)) < clock.earliest():
            return False
        access.owner_codes.clear()
        access.add("owner", event.sender.id)
        commit.add(_DROP_OWNER_CODES, account.id)
        grant(self._store, commit, account.id, "owner", event.sender.id)
        grant(self._store, commit, account.id, "direct", event.sender.id, event.chat.id)
        log.info("%s: %s is now the owner.", account.id, event.sender.id)
        welcome = "You are now this bot's owner. Say something, or send /help."
        self._background.start(self._dispatcher.notify(self._context(account, event), welcome))
        return True

    def request(self, account: Account, event: InboundEvent) -> None:
        """Answer a stranger's direct message with a pairing code."""
        key = (account.id, event.sender.id)
        if event.kind == "message" and key not in self._asked and len(self._asked) < self._asked.maxsize:
            self._asked[key] = True
            self._background.start(self._issue(event.sender, self._context(account, event)))

    async def _issue(self, sender: Sender, ctx: Context) -> None:
        """A sender who has a code already, or who finds too many pending, is told nothing."""
        code = new_code(8)
        expires_at = clock.stamp() + CODE_SECONDS
        name = (sender.name or sender.username or "")[:64].replace("\0", "")
        commit = self._store.commit().add(_EXPIRE, clock.earliest())
        commit.add(_REQUEST, code, ctx.account_id, sender.id, name, expires_at, ctx.account_id)
        if await commit.apply():
            log.info("%s: %s asks to be paired; see `chatspan pairing list`.", ctx.account_id, sender.id)
            await Scope.of(ctx).observe(hooks.channel_pairing_requested, PairingRequested(sender, code), ctx)
            await self._dispatcher.notify(
                ctx,
                f"I don't know you yet. Your pairing code is `{code}`. Within an hour, ask my owner to run:\n"
                f"`chatspan pairing approve {code}`",
            )

    def _context(self, account: Account, event: InboundEvent) -> Context:
        return context_of(account, event.replace(reply_to=None), self._scopes.new())

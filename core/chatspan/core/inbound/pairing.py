"""All that a stranger can cause: a pairing code, becoming the first owner, and a line in a bounded record."""

import hashlib
import logging
import secrets
import sys
import time
import zlib
from typing import TYPE_CHECKING

from cachetools import TTLCache

from chatspan.core.accounts.access import grant
from chatspan.core.base import clock
from chatspan.core.base.caches import expiring
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit, Store
from chatspan.sdk import Context, InboundEvent, PairingRequested, Sender, hooks

from .item import context_of

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account
    from chatspan.core.app.runtime import Runtime

log = logging.getLogger("chatspan")

CODE_SECONDS = 3600
OWNER_CODE_SECONDS = 24 * 3600
MAX_PENDING = 20
REFUSAL_SLOTS = 512
_ALPHABET = "ABCDEFGHJKLMNPQRSTUVWXYZ23456789"

_EXPIRE = "DELETE FROM pairing WHERE expires_at < ?"
_REQUEST = f"""INSERT INTO pairing (code, account_id, sender_id, sender_name, expires_at)
    SELECT ?, ?, ?, ?, CAST(? AS DOUBLE PRECISION)
    WHERE (SELECT count(*) FROM pairing WHERE account_id = ?) < {MAX_PENDING} ON CONFLICT DO NOTHING RETURNING code"""
_DROP_OWNER_CODES = "DELETE FROM grants WHERE account_id = ? AND kind = 'owner_code'"
_DROP_OLD_OWNER_CODES = f"{_DROP_OWNER_CODES} AND CAST(value AS DOUBLE PRECISION) < ?"
_REFUSAL = """INSERT INTO refusals (slot, at, account_id, chat_id, sender_id, message_id, reason)
    VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (slot) DO UPDATE SET at = excluded.at,
    account_id = excluded.account_id, chat_id = excluded.chat_id, sender_id = excluded.sender_id,
    message_id = excluded.message_id, reason = excluded.reason"""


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
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        # Both are brakes: once one is full, a flood causes no more writes or log lines until entries expire.
        self._asked: TTLCache[tuple[str, str], bool] = expiring(MAX_PENDING * 10, 60)
        self._recorded: TTLCache[int, str] = expiring(64, 1)

    async def offer_ownership(self, account: "Account") -> None:
        if not account.access.owners:
            code = await issue_owner_code(self._runtime.store, account.id)
            await self._runtime.load_grants()
            # Not logged: a log travels further than the terminal does.
            print(
                f"{account.id} has no owner yet. To become it, send the bot this one-time code "
                f"in a direct message: {code}",
                file=sys.stderr,
                flush=True,
            )

    def claims_ownership(self, account: "Account", event: InboundEvent, commit: Commit) -> bool:
        access = account.access
        words = event.content[:64].split()  # a link's "/start CODE" counts too
        if access.owners or event.chat.kind != "direct" or event.sender.is_bot or not words:
            return False
        if float(access.owner_codes.get(_digest(words[-1]), 0)) < clock.earliest():
            return False
        access.owner_codes.clear()
        access.add("owner", event.sender.id)
        commit.add(_DROP_OWNER_CODES, account.id)
        grant(self._runtime.store, commit, account.id, "owner", event.sender.id)
        grant(self._runtime.store, commit, account.id, "direct", event.sender.id, event.chat.id)
        log.info("%s: %s is now the owner.", account.id, event.sender.id)
        welcome = "You are now this bot's owner. Say something, or send /help."
        self._runtime.in_background(self._runtime.notify(self._context(account, event), welcome))
        return True

    def request(self, account: "Account", event: InboundEvent) -> None:
        key = (account.id, event.sender.id)
        if event.kind == "message" and key not in self._asked and len(self._asked) < self._asked.maxsize:
            self._asked[key] = True
            self._runtime.in_background(self._issue(event.sender, self._context(account, event)))

    def record_refusal(
        self,
        account_id: str,
        reason: str,
        chat_id: str | None,
        sender_id: str | None,
        message_id: str | None,
        *,
        each: bool = False,
    ) -> None:
        """Keep ids and the reason, never text, in a table of fixed size.

        A sender's latest refusal takes the place of the one before, unless `each` message is to have its own.
        """
        subject = (account_id, chat_id, sender_id, reason, message_id if each else None)
        slot = zlib.crc32(repr(subject).encode()) % REFUSAL_SLOTS
        if self._recorded.get(slot) == reason or len(self._recorded) >= self._recorded.maxsize:
            return
        if self._runtime.store.problem:
            return  # they would pile up in memory for as long as the outage lasts
        self._recorded[slot] = reason
        log.debug("%s: not admitted (chat %s, sender %s): %s", account_id, chat_id, sender_id, reason)
        self._runtime.store.write(_REFUSAL, slot, clock.stamp(), account_id, chat_id, sender_id, message_id, reason)

    async def _issue(self, sender: Sender, ctx: Context) -> None:
        code, now = new_code(8), clock.stamp()
        name = (sender.name or sender.username or "")[:64].replace("\0", "")
        commit = self._runtime.store.commit().add(_EXPIRE, clock.earliest())
        commit.add(_REQUEST, code, ctx.account_id, sender.id, name, now + CODE_SECONDS, ctx.account_id)
        if await commit.apply():
            log.info("%s: %s asks to be paired; see `chatspan pairing list`.", ctx.account_id, sender.id)
            await Scope.of(ctx).observe(hooks.channel_pairing_requested, PairingRequested(sender, code), ctx)
            await self._runtime.notify(
                ctx,
                f"I don't know you yet. Your pairing code is `{code}`. Within an hour, ask my owner to run:\n"
                f"`chatspan pairing approve {code}`",
            )

    def _context(self, account: "Account", event: InboundEvent) -> Context:
        return context_of(account, event.replace(reply_to=None), self._runtime.scope())

"""The one access check, which every kind of event passes before it is stored, and the record of those refused."""

import logging
import zlib

from cachetools import TTLCache

from chatspan.core.accounts.access import grant
from chatspan.core.accounts.account import Account
from chatspan.core.accounts.approvers import may_approve
from chatspan.core.base import clock
from chatspan.core.base.caches import expiring
from chatspan.core.base.current import Current
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import Config
from chatspan.core.store import Commit, Store
from chatspan.sdk import InboundEvent

from .pairing import Pairing

log = logging.getLogger("chatspan")

REFUSAL_SLOTS = 512
_WRITES_PER_SECOND = 64

_PUT_REFUSAL = """INSERT INTO refusals (slot, at, account_id, chat_id, sender_id, message_id, reason, code)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (slot) DO UPDATE SET at = excluded.at,
    account_id = excluded.account_id, chat_id = excluded.chat_id, sender_id = excluded.sender_id,
    message_id = excluded.message_id, reason = excluded.reason, code = excluded.code"""


class Admission:
    def __init__(self, store: Store, config: Current[Config], secrets: Secrets, pairing: Pairing) -> None:
        self._store = store
        self._config = config
        self._secrets = secrets
        self._pairing = pairing
        self._recent: TTLCache[int, str] = expiring(_WRITES_PER_SECOND, 1)

    def admit(self, account: Account, event: InboundEvent, commit: Commit) -> InboundEvent | None:
        """The event as it may be stored, with no secret and nothing of a stranger's; `None` if it is not admitted."""
        access = account.access
        sender = event.sender
        chat = event.chat
        if sender.id == account.bot_id:
            return None
        if access.owner_codes and self._pairing.claims_ownership(account, event, commit):
            return None
        if refusal := access.refusal(event):
            self.record_refusal(account.id, refusal, chat.id, sender.id, event.message_id)
            if refusal.code is Code.NOT_PAIRED:
                self._pairing.request(account, event)
            return None
        if chat.kind == "direct" and access.direct_chats.get(sender.id) != chat.id:
            self._remember_direct_chat(account, sender.id, chat.id, commit)
        if event.reply_to:
            event = _without_excluded_quote(account, event)
        if self._secrets.masks_text:
            event = self._without_secrets(event)
        return event

    def record_refusal(
        self,
        account_id: str,
        outcome: Outcome,
        chat_id: str | None,
        sender_id: str | None,
        message_id: str | None,
        *,
        each: bool = False,
    ) -> None:
        """Keep ids and the reason, never text, for `chatspan why`.

        Strangers cause these writes, so both the table's size and the rate of writing are fixed. A sender's latest
        refusal replaces the one before, unless `each` message is to have its own.
        """
        reason = str(outcome)
        subject = (account_id, chat_id, sender_id, reason, message_id if each else None)
        slot = zlib.crc32(repr(subject).encode()) % REFUSAL_SLOTS
        if self._recent.get(slot) == reason or len(self._recent) >= self._recent.maxsize:
            return
        if self._store.problem:
            return  # they would pile up in memory for as long as the outage lasts
        self._recent[slot] = reason
        log.debug("%s: not admitted (chat %s, sender %s): %s", account_id, chat_id, sender_id, reason)
        code = outcome.code.value
        self._store.write(_PUT_REFUSAL, slot, clock.stamp(), account_id, chat_id, sender_id, message_id, reason, code)

    def _remember_direct_chat(self, account: Account, sender_id: str, chat_id: str, commit: Commit) -> None:
        """The gateway must be able to find the direct chats of approvers and of linked people."""
        config = self._config.value
        if may_approve(config, account, sender_id) or f"{account.id}:{sender_id}" in config.sessions.linked:
            account.access.add("direct", sender_id, chat_id)
            grant(self._store, commit, account.id, "direct", sender_id, chat_id)

    def _without_secrets(self, event: InboundEvent) -> InboundEvent:
        """Someone may paste the bot's own token, which must not reach the store."""
        content = self._secrets.scrub_text(event.content)
        if content != event.content:
            event = event.replace(content=content)
        quoted = event.reply_to
        if quoted and quoted.body:
            body = self._secrets.scrub_text(quoted.body)
            if body != quoted.body:
                event = event.replace(reply_to=quoted.replace(body=body))
        return event


def _without_excluded_quote(account: Account, event: InboundEvent) -> InboundEvent:
    """Quoting must not carry in the words of someone who is not admitted."""
    quoted = event.reply_to
    if quoted is None or quoted.sender is None or quoted.sender.id in (account.bot_id, event.sender.id):
        return event
    if quoted.sender.is_bot and event.chat.kind == "direct":
        return event
    if account.access.excludes(quoted.sender, event.chat, event.thread_id):
        return event.replace(reply_to=quoted.replace(body=None, sender=None))
    return event

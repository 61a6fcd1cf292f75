"""The one access check, which every kind of event passes before it is stored."""

from chatspan.core.accounts.access import grant
from chatspan.core.accounts.account import Account
from chatspan.core.accounts.approvers import may_approve
from chatspan.core.base.current import Current
from chatspan.core.base.outcomes import Code
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import Config
from chatspan.core.store import Commit, Store
from chatspan.sdk import InboundEvent

from .pairing import Pairing
from .refusals import RefusalLog


class Admission:
    def __init__(
        self, store: Store, config: Current[Config], secrets: Secrets, pairing: Pairing, refusals: RefusalLog
    ) -> None:
        self._store = store
        self._config = config
        self._secrets = secrets
        self._pairing = pairing
        self._refusals = refusals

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
            self._refusals.record(account.id, refusal, chat.id, sender.id, event.message_id)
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

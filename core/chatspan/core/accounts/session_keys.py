"""Which session a chat or an event belongs to.

A chat's session has the key "account:chat", or "account:chat:thread". The direct chats of a person who is named in
`sessions.links` share the session "@name".
"""

from urllib.parse import quote

from chatspan.core.base.current import Current
from chatspan.core.config import Config
from chatspan.sdk import Address, InboundEvent

from .account import Account, Accounts


def session_key(account_id: str, chat_id: str, thread_id: str | None = None) -> str:
    """Ids are opaque, so a colon in one is escaped: two chats can never come to share a key."""
    if ":" in chat_id or "%" in chat_id:
        chat_id = quote(chat_id, safe="")
    return f"{account_id}:{chat_id}:{thread_id}" if thread_id else f"{account_id}:{chat_id}"


class SessionKeys:
    """Finds session keys under the links that are in force, and follows chats whose id has changed."""

    def __init__(self, accounts: Accounts, config: Current[Config]) -> None:
        self._accounts = accounts
        self._config = config

    def of_event(self, account: Account, event: InboundEvent) -> str:
        linked = self._config.value.sessions.linked
        if linked and event.chat.kind == "direct" and (person := linked.get(f"{account.id}:{event.sender.id}")):
            return f"@{person}"
        return self.of_chat(account, event.chat.id, event.thread_id)

    def of_chat(self, account: Account, chat_id: str, thread_id: str | None = None) -> str:
        """The chat's own session, whether or not it is linked. A chat that has moved keeps its first key."""
        return session_key(account.id, account.access.first_id.get(chat_id, chat_id), thread_id)

    def at(self, to: Address) -> str:
        """The session that an answer from this address would join."""
        account = self._accounts.get(to.account_id)
        if account is None:
            return session_key(to.account_id, to.chat_id, to.thread_id)
        for member, person in self._config.value.sessions.linked.items():
            account_id, _, sender_id = member.partition(":")
            if account_id == account.id and account.access.direct_chats.get(sender_id, sender_id) == to.chat_id:
                return f"@{person}"
        return self.of_chat(account, to.chat_id, to.thread_id)

"""Who is admitted. It goes by permanent ids alone, and denies by default."""

from collections.abc import Iterable
from typing import Any, Literal

from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.store import Commit, Store
from chatspan.sdk import ChannelSettings, Chat, InboundEvent, Rule, Sender

GrantKind = Literal["owner", "sender", "chat", "moved", "direct", "owner_code"]
"""`moved` maps a chat's old id to its new one, and `direct` an approver or linked person to their direct chat."""

ALL_GRANTS = "SELECT account_id, kind, subject, value FROM grants"
_GRANT = """INSERT INTO grants (account_id, kind, subject, value) VALUES (?, ?, ?, ?)
    ON CONFLICT (account_id, kind, subject) DO UPDATE SET value = excluded.value"""

_OWNER_COMMANDS = ("/allow", "/whoami")
"""An owner may send these in a chat that is not admitted, since they are how it gets admitted."""

_NOT_PAIRED = Outcome(Code.NOT_PAIRED)
_IS_BOT = Outcome(Code.NOT_ADMITTED, detail="the sender is a bot, and allow_bots is off")
_UNKNOWN_SENDER = Outcome(Code.NOT_ADMITTED, detail="the sender is not in allow_senders")
_CLOSED_BY_RULE = Outcome(Code.NOT_ADMITTED, detail="group not allowed: a rule shuts it")
_UNKNOWN_GROUP = Outcome(
    Code.NOT_ADMITTED, detail="group not allowed: add it to allow_chats, or have an owner send /allow there"
)
_EXCLUDED_BY_RULE = Outcome(
    Code.NOT_ADMITTED, detail="the sender is in neither allow_senders nor allow_roles of this place's rule"
)


def grant(store: Store, commit: Commit, account_id: str, kind: GrantKind, subject: str, value: str = "") -> Commit:
    """Store a grant with `commit`. Every gateway on the store then loads its grants again."""
    store.announce(commit.add(_GRANT, account_id, kind, subject, value), "grants")
    return commit


class Access:
    """One account's rules: its settings, and what has been granted since."""

    def __init__(self, account_id: str, settings: ChannelSettings) -> None:
        self._account_id = account_id
        self.settings = settings
        self.load(())

    def load(self, grants: Iterable[tuple[str, GrantKind, str, str]]) -> None:
        """Start again from the settings, with these rows of `ALL_GRANTS`."""
        self.owners = set(self.settings.owners)
        self.senders = set(self.settings.allow_senders)
        self.chats = set(self.settings.allow_chats)
        self.moved_to: dict[str, str] = {}
        """The new id of each chat that has moved, by its old one."""
        self.first_id: dict[str, str] = {}
        """The id that a moved chat began with, by its new one. Its session and its rules go by that."""
        self.direct_chats: dict[str, str] = {}
        self.owner_codes: dict[str, str] = {}
        for account_id, kind, subject, value in grants:
            if account_id == self._account_id:
                self.add(kind, subject, value)

    def add(self, kind: GrantKind, subject: str, value: str = "") -> None:
        """Put a grant into force in memory. It is `grant` that stores one."""
        match kind:
            case "owner":
                self.owners.add(subject)
            case "sender":
                self.senders.add(subject)
            case "chat":
                self.chats.add(subject)
            case "moved":
                self.moved_to[subject] = value
                self.first_id[value] = self.first_id.get(subject, subject)
            case "direct":
                self.direct_chats[subject] = value
            case "owner_code":
                self.owner_codes[subject] = value

    def refusal(self, event: InboundEvent) -> Outcome | None:
        """Why the event is not admitted, if it is not."""
        if event.sender.is_bot and not self.settings.allow_bots:
            return _IS_BOT
        refusal = self.excludes(event.sender, event.chat, event.thread_id)
        if refusal and self._is_owners_command(event):
            return None
        return refusal

    def excludes(self, sender: Sender, chat: Chat, thread_id: str | None) -> Outcome | None:
        """Why this sender may not write here, if they may not."""
        settings = self.settings
        if chat.kind == "direct":
            if settings.dm_policy == "open" or sender.id in self.owners or sender.id in self.senders:
                return None
            return _NOT_PAIRED if settings.dm_policy == "pairing" else _UNKNOWN_SENDER
        ids = self._enclosing_ids(chat, thread_id)
        rules = self._rules(ids)
        allowed = _nearest(rules, "allow")
        if allowed is False:
            return _CLOSED_BY_RULE
        if not allowed and settings.group_policy != "open" and self.chats.isdisjoint(ids):
            return _UNKNOWN_GROUP
        senders = _nearest(rules, "allow_senders")
        roles = _nearest(rules, "allow_roles")
        if (senders is None and roles is None) or sender.id in self.owners:
            return None
        if sender.id in (senders or ()) or not set(roles or ()).isdisjoint(sender.roles):
            return None
        return _EXCLUDED_BY_RULE

    def needs_mention(self, chat: Chat, thread_id: str | None) -> bool:
        if chat.kind == "direct":
            return False
        ruled: bool | None = _nearest(self._rules(self._enclosing_ids(chat, thread_id)), "require_mention")
        return self.settings.require_mention if ruled is None else ruled

    def members_may_reset(self, chat: Chat, thread_id: str | None) -> bool:
        ruled: bool | None = _nearest(self._rules(self._enclosing_ids(chat, thread_id)), "members_may_reset")
        return self.settings.members_may_reset if ruled is None else ruled

    def _is_owners_command(self, event: InboundEvent) -> bool:
        return event.sender.id in self.owners and event.content.strip() in _OWNER_COMMANDS and not event.forwarded_from

    def _enclosing_ids(self, chat: Chat, thread_id: str | None) -> list[str]:
        """The ids that a rule may name, nearest first: the thread, the chat, and what holds the chat."""
        chats = [chat.id, self.first_id[chat.id]] if chat.id in self.first_id else [chat.id]
        threads = [f"{id}/{thread_id}" for id in chats] if thread_id else []
        return [*threads, *chats, *chat.parent_ids]

    def _rules(self, ids: list[str]) -> list[Rule]:
        rules = self.settings.rules
        return [rules[id] for id in ids if id in rules] if rules else []


def _nearest(rules: list[Rule], key: str) -> Any:
    """The value of the first rule that sets this key."""
    for rule in rules:
        if (value := getattr(rule, key)) is not None:
            return value
    return None

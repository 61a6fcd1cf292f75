"""Who is admitted. It goes by permanent ids alone, and denies by default."""

from collections.abc import Iterable
from typing import Any, Literal

from chatspan.core.store import Commit, Store
from chatspan.sdk import ChannelSettings, Chat, InboundEvent, Rule, Sender

GrantKind = Literal["owner", "sender", "chat", "moved", "direct", "owner_code"]
"""`moved` maps a chat's old id to its new one, and `direct` an approver or linked person to their direct chat."""

NOT_PAIRED = "not paired"
ALL_GRANTS = "SELECT account_id, kind, subject, value FROM grants"
_GRANT = """INSERT INTO grants (account_id, kind, subject, value) VALUES (?, ?, ?, ?)
    ON CONFLICT (account_id, kind, subject) DO UPDATE SET value = excluded.value"""
_OWNER_ANYWHERE = ("/allow", "/whoami")


def grant(store: Store, commit: Commit, account_id: str, kind: GrantKind, subject: str, value: str = "") -> Commit:
    store.announce(commit.add(_GRANT, account_id, kind, subject, value), "grants")
    return commit


class Access:
    """One account's rules: its settings, and what has been granted since."""

    def __init__(self, account_id: str, settings: ChannelSettings) -> None:
        self._account_id, self.settings = account_id, settings
        self.load(())

    def load(self, grants: Iterable[tuple[str, GrantKind, str, str]]) -> None:
        """Start again from the settings, with these rows of `ALL_GRANTS`."""
        self.owners = set(self.settings.owners)
        self.senders = set(self.settings.allow_senders)
        self.chats = set(self.settings.allow_chats)
        self.moved_to: dict[str, str] = {}
        self.first_id: dict[str, str] = {}
        self.direct_chats: dict[str, str] = {}
        self.owner_codes: dict[str, str] = {}
        for account_id, kind, subject, value in grants:
            if account_id == self._account_id:
                self.add(kind, subject, value)

    def add(self, kind: GrantKind, subject: str, value: str = "") -> None:
        if kind == "moved":
            self.moved_to[subject], self.first_id[value] = value, self.first_id.get(subject, subject)
        elif kind in ("direct", "owner_code"):
            (self.direct_chats if kind == "direct" else self.owner_codes)[subject] = value
        else:
            {"owner": self.owners, "sender": self.senders, "chat": self.chats}[kind].add(subject)

    def refusal(self, event: InboundEvent) -> str | None:
        """Why the event is not admitted, if it is not."""
        if event.sender.is_bot and not self.settings.allow_bots:
            return "the sender is a bot, and allow_bots is off"
        reason = self.excludes(event.sender, event.chat, event.thread_id)
        if reason and event.sender.id in self.owners and event.content.strip() in _OWNER_ANYWHERE:
            return reason if event.forwarded_from else None
        return reason

    def excludes(self, sender: Sender, chat: Chat, thread_id: str | None) -> str | None:
        settings = self.settings
        if chat.kind == "direct":
            if settings.dm_policy == "open" or sender.id in self.owners or sender.id in self.senders:
                return None
            return NOT_PAIRED if settings.dm_policy == "pairing" else "the sender is not in allow_senders"
        places = self._places(chat, thread_id)
        rules = self._rules(places)
        allowed = _nearest(rules, "allow")
        if allowed is False:
            return "group not allowed: a rule shuts it"
        if not (allowed or settings.group_policy == "open" or not self.chats.isdisjoint(places)):
            return "group not allowed: add it to allow_chats, or have an owner send /allow there"
        senders, roles = _nearest(rules, "allow_senders"), _nearest(rules, "allow_roles")
        if (senders is None and roles is None) or sender.id in self.owners:
            return None
        if sender.id in (senders or ()) or not set(roles or ()).isdisjoint(sender.roles):
            return None
        return "the sender is in neither allow_senders nor allow_roles of this place's rule"

    def needs_mention(self, chat: Chat, thread_id: str | None) -> bool:
        if chat.kind == "direct":
            return False
        ruled: bool | None = _nearest(self._rules(self._places(chat, thread_id)), "require_mention")
        return self.settings.require_mention if ruled is None else ruled

    def members_may_reset(self, chat: Chat, thread_id: str | None) -> bool:
        ruled: bool | None = _nearest(self._rules(self._places(chat, thread_id)), "members_may_reset")
        return self.settings.members_may_reset if ruled is None else ruled

    def _places(self, chat: Chat, thread_id: str | None) -> list[str]:
        """The ids that a rule may name, nearest first."""
        chats = [chat.id, self.first_id[chat.id]] if chat.id in self.first_id else [chat.id]
        threads = [f"{id}/{thread_id}" for id in chats] if thread_id else []
        return [*threads, *chats, *chat.parent_ids]

    def _rules(self, places: list[str]) -> list[Rule]:
        rules = self.settings.rules
        return [rules[place] for place in places if place in rules] if rules else []


def _nearest(rules: list[Rule], key: str) -> Any:
    for rule in rules:
        if (value := getattr(rule, key)) is not None:
            return value
    return None

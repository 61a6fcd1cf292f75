"""Keeping up with the roles of those who have made jobs, so that a job loses a role when its maker does."""

import msgspec

from chatspan.core.base.caches import expiring
from chatspan.core.store import Commit
from chatspan.sdk import InboundEvent

from .job_table import member_key

_REMEMBERED_SENDERS = 10_000
_REMEMBERED_SECONDS = 60
_STORE_ROLES = "UPDATE jobs SET roles = ? WHERE maker = ?"


class MakerRoles:
    """Stores each sender's roles with their jobs, and remembers what it stored, to spare most messages that write."""

    def __init__(self) -> None:
        self._stored = expiring(_REMEMBERED_SENDERS, _REMEMBERED_SECONDS)

    def on_seen(self, account_id: str, event: InboundEvent, commit: Commit) -> None:
        if event.kind != "message":
            return  # other kinds of event may come without roles
        key = member_key(account_id, event.chat, event.sender)
        roles = event.sender.roles
        if self._stored.get(key) != roles:
            self._stored[key] = roles
            commit.add(_STORE_ROLES, msgspec.json.encode(roles), key)

    def forget(self) -> None:
        self._stored.clear()

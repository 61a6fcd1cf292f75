"""Who may decide an approval."""

from chatspan.core.config import Config

from .account import Account


def may_approve(config: Config, account: Account, sender_id: str) -> bool:
    """The people in `security.approvers` may. If it names nobody, the account's owners may."""
    if approvers := config.security.approvers:
        return f"{account.id}:{sender_id}" in approvers
    return sender_id in account.access.owners

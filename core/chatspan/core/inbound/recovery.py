"""What an attempt that a crash cut short has left behind."""

from typing import TYPE_CHECKING, TypeVar

from chatspan.core.base.checks import MALFORMED
from chatspan.core.outbound.preview import Preview
from chatspan.core.store import Commit
from chatspan.core.store.journal import Journal

from .item import InboxItem

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account

T = TypeVar("T")


class Unreadable(Exception):
    """Something stored cannot be decoded, as after a downgrade. The message becomes the dead letter's reason."""


class RecoveredJournal(Journal):
    """One that an earlier attempt wrote. It notes a bad entry, since a run makes a mere notice of any error."""

    unreadable: Unreadable | None = None

    def get(self, name: str, kind: type[T]) -> T | None:
        try:
            return super().get(name, kind)
        except MALFORMED:
            self.unreadable = Unreadable(f'its journal cannot be read from the store (entry "{name}")')
            raise self.unreadable from None


async def take_rest_of_turn(work: InboxItem, arrivals: list[InboxItem]) -> tuple[InboxItem, ...]:
    """Once a turn has called tools its messages stay together: apart, each would have them called again."""
    members = (await _journal_of(work)).get("members", list[int]) or ()
    rest = tuple(other for other in arrivals[1:] if other.id in members)
    arrivals[:] = [other for other in arrivals if other not in rest]
    return rest


async def withdraw_preview(work: InboxItem, account: "Account", commit: Commit) -> None:
    """Half a reply may be showing in the chat."""
    ctx = work.context()
    assert ctx.address
    preview = Preview(work.scope, ctx, ctx.address, account, await _journal_of(work))
    await preview.end()
    preview.withdraw(commit)


async def _journal_of(work: InboxItem) -> Journal:
    journal = RecoveredJournal(work.scope.runtime.store, work.id)
    await journal.load()
    return journal

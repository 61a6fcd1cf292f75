"""Reading what an attempt that a crash cut short has left behind."""

from typing import TypeVar

from chatspan.core.base.checks import MALFORMED
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.store import Store
from chatspan.core.store.journal import Journal

from .item import InboxItem

T = TypeVar("T")


class Unreadable(Exception):
    """Something stored cannot be decoded, as after a downgrade. The message becomes the dead letter's reason."""

    def __init__(self, reason: str, code: Code = Code.UNREADABLE) -> None:
        super().__init__(reason)
        self.outcome = Outcome(code, detail=reason)


class RecoveredJournal(Journal):
    """One that an earlier attempt wrote. It remembers a bad entry, since a run makes a mere notice of any error."""

    unreadable: Unreadable | None = None

    def get(self, name: str, kind: type[T]) -> T | None:
        try:
            return super().get(name, kind)
        except MALFORMED:
            self.unreadable = Unreadable(f'its journal cannot be read from the store (entry "{name}")')
            raise self.unreadable from None


async def load_journal(store: Store, item: InboxItem) -> RecoveredJournal:
    journal = RecoveredJournal(store, item.id)
    await journal.load()
    return journal


async def take_rest_of_turn(store: Store, item: InboxItem, arrivals: list[InboxItem]) -> tuple[InboxItem, ...]:
    """Remove from `arrivals` the other rows that were being answered together with this one, and return them.

    Once a turn has called tools its messages stay together. Apart, each would have those tools called again.
    """
    journal = await load_journal(store, item)
    members = journal.get("members", list[int]) or ()
    rest = tuple(other for other in arrivals[1:] if other.id in members)
    arrivals[:] = [other for other in arrivals if other not in rest]
    return rest

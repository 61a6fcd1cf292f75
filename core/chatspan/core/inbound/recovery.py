"""What an attempt that a crash cut short has left behind."""

from typing import TYPE_CHECKING

from chatspan.core.agent.journal import Journal
from chatspan.core.outbound.preview import Preview
from chatspan.core.store import Commit

from .work import Work

if TYPE_CHECKING:
    from chatspan.core.account import Account


async def take_rest_of_turn(work: Work, arrivals: list[Work]) -> tuple[Work, ...]:
    """Once a turn has called tools its messages stay together: apart, each would have them called again."""
    members = (await _journal_of(work)).get("members", list[int]) or ()
    rest = tuple(other for other in arrivals[1:] if other.id in members)
    arrivals[:] = [other for other in arrivals if other not in rest]
    return rest


async def withdraw_preview(work: Work, account: "Account", commit: Commit) -> None:
    """Half a reply may be showing in the chat."""
    ctx = work.context()
    assert ctx.address
    preview = Preview(work.scope, ctx, ctx.address, account, await _journal_of(work))
    await preview.end()
    preview.withdraw(commit)


async def _journal_of(work: Work) -> Journal:
    journal = Journal(work.scope.runtime.store, work.id)
    await journal.load()
    return journal

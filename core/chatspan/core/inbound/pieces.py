"""Messages that arrive in pieces: albums, and pastes that the sender's client split."""

import asyncio
import time
from typing import TYPE_CHECKING

from chatspan.sdk import InboundEvent

from .item import InboxItem

if TYPE_CHECKING:
    from chatspan.core.accounts.account import Account

    from .session import Session

ALBUM_QUIET_SECONDS = 0.8
PASTE_QUIET_SECONDS = 2.0
MAX_PIECES = 50


def quiet_needed(piece: InboundEvent, account: "Account") -> float:
    """How long to wait for a further piece after this one."""
    if piece.kind != "message":
        return 0
    if piece.group_id:
        return ALBUM_QUIET_SECONDS
    paste = account.channel.limits.paste
    return PASTE_QUIET_SECONDS if paste and len(piece.content) >= paste else 0


async def merge(session: "Session", work: InboxItem, first: InboundEvent, account: "Account") -> InboundEvent:
    """Each piece stays stored until all are done."""
    pieces, last = [first], work
    while len(pieces) < MAX_PIECES and (quiet := quiet_needed(pieces[-1], account)):
        theirs = (other for other in session.arrivals[1:] if _same_sender(other, first))
        following = next(theirs, None)
        if following is None:
            if time.monotonic() >= last.arrived + quiet:
                break
            await asyncio.sleep(0.05)
        elif isinstance(piece := following.body, InboundEvent) and piece.group_id == first.group_id:
            session.arrivals.remove(following)
            work.merged += (following,)
            pieces.append(piece)
            last = following
        else:
            break
    return first.replace(
        content="\n".join(piece.content for piece in pieces if piece.content),
        attachments=tuple(attachment for piece in pieces for attachment in piece.attachments),
        addressed=any(piece.addressed for piece in pieces),
    )


def _same_sender(work: InboxItem, first: InboundEvent) -> bool:
    event = work.body
    if not isinstance(event, InboundEvent) or work.control or event.kind != "message":
        return False
    return (event.sender.id, event.chat.id, event.forwarded_from) == (
        first.sender.id,
        first.chat.id,
        first.forwarded_from,
    )

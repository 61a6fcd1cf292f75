"""Messages that arrive in pieces: albums, and pastes that the sender's client split."""

import asyncio
import time

from chatspan.core.accounts.account import Account
from chatspan.sdk import InboundEvent

from .item import InboxItem

ALBUM_QUIET_SECONDS = 0.8
PASTE_QUIET_SECONDS = 2.0
MAX_PIECES = 50
_POLL_SECONDS = 0.05


def quiet_needed(piece: InboundEvent, account: Account) -> float:
    """How long to wait for a further piece after this one."""
    if piece.kind != "message":
        return 0
    if piece.group_id:
        return ALBUM_QUIET_SECONDS
    paste = account.channel.limits.paste
    return PASTE_QUIET_SECONDS if paste and len(piece.content) >= paste else 0


async def merge(arrivals: list[InboxItem], item: InboxItem, first: InboundEvent, account: Account) -> InboundEvent:
    """Move the further pieces from `arrivals` to `item.merged`, and give the whole message.

    Each piece keeps its own row in the store until all are done, so after a crash they are merged again.
    """
    pieces = [first]
    last = item
    while len(pieces) < MAX_PIECES:
        quiet = quiet_needed(pieces[-1], account)
        if not quiet:
            break
        following = next((other for other in arrivals[1:] if _same_sender(other, first)), None)
        if following is None:
            if time.monotonic() >= last.arrived + quiet:
                break
            await asyncio.sleep(_POLL_SECONDS)
            continue
        piece = following.body
        if not isinstance(piece, InboundEvent) or piece.group_id != first.group_id:
            break
        if item.stopped and not following.stopped and not piece.group_id:
            break  # it was written after the stop, so it is a new message and wants an answer
        arrivals.remove(following)
        item.merged += (following,)
        pieces.append(piece)
        last = following
    return first.replace(
        content="\n".join(piece.content for piece in pieces if piece.content),
        attachments=tuple(attachment for piece in pieces for attachment in piece.attachments),
        addressed=any(piece.addressed for piece in pieces),
    )


def _same_sender(item: InboxItem, first: InboundEvent) -> bool:
    event = item.body
    if not isinstance(event, InboundEvent) or item.control or event.kind != "message":
        return False
    return (
        event.sender.id == first.sender.id
        and event.chat.id == first.chat.id
        and event.forwarded_from == first.forwarded_from
    )

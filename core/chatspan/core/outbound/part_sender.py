"""Sending what one outbox item holds: its reaction, its parts in order, and its pin."""

import logging
from collections.abc import Callable, Coroutine
from typing import Any

from chatspan.core.accounts.account import Account
from chatspan.core.store import Store
from chatspan.core.store import outbox as outbox_table
from chatspan.sdk import Address, MarkupRejected, Part, Rejected
from chatspan.sdk._layout import without_extras, without_markup

from . import buttons
from .dropping import ReplyDropped
from .retries import GivenUp, Retrier
from .send_job import SendJob

log = logging.getLogger("chatspan")


class PartSender:
    """Each step is stored before the next begins, so `send` can be called again for a job at any point.

    That happens after a crash, after a reload that replaces the account, and when a dead letter is retried.
    """

    def __init__(self, store: Store, retrier: Retrier) -> None:
        self._store = store
        self._retrier = retrier

    async def send(self, job: SendJob, account: Account) -> None:
        """Send all that has no receipt yet. Raises what `Retrier.call` does."""
        if job.item.to.chat_id in account.access.moved_to:
            job.item = job.item.without_message_ids()
        try:
            if job.item.unanswered:
                await self._find_unanswered_preview(job, account, job.item.unanswered)
            if job.item.reaction and account.reactions and not job.receipts:
                await self._call_optional(job, account, "react", account.reactions.react, *job.item.reaction)
            while len(job.receipts) < len(job.item.parts):
                await self._send_next_part(job, account)
        except ReplyDropped:
            await self._delete_previews(job, account)
            raise
        if job.item.previews:
            await self._delete_previews(job, account)
        if job.item.pin and account.pins and job.receipts:
            await self._call_optional(job, account, "pin", account.pins.pin, job.receipts[0])

    async def _send_next_part(self, job: SendJob, account: Account) -> None:
        """Either the part gets its receipt, or something simpler takes its place in the item."""
        item = job.item
        index = len(job.receipts)
        # The nonce is the same on every try, so that a platform which knows nonces shows the part once.
        part = item.parts[index].replace(nonce=f"{job.id:x}-{index:x}")
        try:
            if item.previews and await self._edit_preview(job, account, part):
                receipt = item.previews[index]
            else:
                if part.files and account.uploads:
                    part = await self._with_file_data(job, part)
                receipt = str(await self._retrier.call(job, account, "send", _send_once, job, account, part))
        except GivenUp:
            raise
        except Rejected as rejection:
            await self._fall_back(job, account, rejection)
            return
        job.receipts.append(receipt)
        job.doubt_since = None
        job.before_fallback = None
        # With nothing left to do, the commit that ends the row stores the last receipt. That saves a write.
        if index + 1 < len(item.parts) or item.pin or item.previews:
            await job.save_receipts()

    async def _edit_preview(self, job: SendJob, account: Account, part: Part) -> bool:
        """Turn the preview in the next part's place into that part. Says whether that could be done."""
        previews = job.item.previews
        index = len(job.receipts)
        if index >= len(previews) or not account.edits or part.files:
            return False
        if list(previews[:index]) != job.receipts:
            return False  # an earlier part was sent anew, so editing this preview would put the text out of order
        try:
            await self._retrier.call(job, account, "edit", account.edits.edit, previews[index], part)
        except MarkupRejected:
            raise
        except Rejected:
            return False  # the preview is gone
        return True

    async def _find_unanswered_preview(self, job: SendJob, account: Account, preview: Part) -> None:
        message_id = str(await self._retrier.call(job, account, "send", account.channel.send, preview))
        await job.save_item(job.item.replace(previews=(*job.item.previews, message_id), unanswered=None))

    async def _delete_previews(self, job: SendJob, account: Account) -> None:
        """Delete those that no part has replaced."""
        if account.edits:
            for message_id in job.item.previews:
                if message_id not in job.receipts:
                    await self._call_optional(job, account, "delete", account.edits.delete, message_id)

    async def _call_optional(
        self, job: SendJob, account: Account, action: str, call: Callable[..., Coroutine[Any, Any, None]], *args: object
    ) -> None:
        """For a call whose refusal should not cost the reply."""
        try:
            await self._retrier.call(job, account, action, call, *args)
        except Rejected as error:
            log.warning("%s: could not %s in %s: %s", account.id, action, job.item.to.chat_id, error)

    async def _fall_back(self, job: SendJob, account: Account, rejection: Rejected) -> None:
        """Put something simpler in place of the refused part, or raise if there is nothing simpler."""
        item = job.item
        index = len(job.receipts)
        refused = item.parts[index]
        is_markup = isinstance(rejection, MarkupRejected)
        simpler = without_markup(refused, account.channel.limits) if is_markup else []
        if not simpler:
            simpler = without_extras(refused, account.channel.limits, buttons.as_text)
            if not simpler:
                raise Rejected("the platform refused the text even without formatting") if is_markup else rejection
            job.before_fallback = job.before_fallback or item
            what = "a file" if refused.files else "a button"
            log.warning("%s: a message with %s to %s was refused: %s", account.id, what, item.to.chat_id, rejection)
        parts = (*item.parts[:index], *simpler, *item.parts[index + 1 :])
        files_left_out = len(refused.files) - sum(len(part.files) for part in simpler)
        await job.save_item(item.replace(parts=parts, files_refused=item.files_refused + files_left_out))

    async def _with_file_data(self, job: SendJob, part: Part) -> Part:
        """Read the bytes of the next part's files. The store numbers an item's files across all its parts."""
        earlier_parts = job.item.parts[: len(job.receipts)]
        first = job.item.files_refused + sum(len(earlier.files) for earlier in earlier_parts)
        files = []
        for ordinal, file in enumerate(part.files, first):
            data = await outbox_table.read_file(self._store, job.id, ordinal)
            files.append(file if data is None else file.replace(data=data))
        return part.replace(files=tuple(files))


def _send_once(to: Address, job: SendJob, account: Account, part: Part) -> Coroutine[Any, Any, str]:
    """One try at a part. If an earlier try is in doubt, the adapter gets what it needs to look for that one."""
    if job.doubt_since is not None:
        if not (account.settings.resend_unknown or account.channel.limits.idempotent):
            raise GivenUp("it may have arrived, and `resend_unknown` is off")
        follows = job.receipts[-1] if job.receipts else part.follows
        part = part.replace(maybe_sent_since=job.doubt_since, follows=follows)
    if part.files and account.uploads:
        return account.uploads.send_files(to, part)
    if part.keys and account.buttons:
        return account.buttons.send_buttons(to, part)
    return account.channel.send(to, part)

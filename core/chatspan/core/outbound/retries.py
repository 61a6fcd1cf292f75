"""Repeating one call to a platform until it works. This is the only retry layer: adapters try once.

How a try fails decides what follows:

| The adapter raises | It means | What follows |
|---|---|---|
| `Rejected` | It will never work. | No retry. |
| `NotSent` | It has certainly not arrived. | Retries, until the reply is older than `limits.max_age_hours`. |
| Anything else | Unknown: it may have arrived. | Retries, but few and far apart, since each may show a double. |
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

from chatspan.core.accounts.account import Account, Accounts
from chatspan.core.base import clock
from chatspan.core.base.current import Current
from chatspan.core.base.deadline import isolated, within
from chatspan.core.base.redaction import Secrets
from chatspan.core.config import Config
from chatspan.sdk import NotSent, Rejected
from chatspan.sdk.net import back_off

from .dropping import Drops, ReplyDropped
from .send_job import SEND_SECONDS, SendJob

log = logging.getLogger("chatspan")

T = TypeVar("T")

MAX_UNKNOWN_SENDS = 12
_QUICK_UNKNOWN_SENDS = 5
_STRETCH = 1.5
"""After the quick tries each wait is three times the last, so that the twelve together outlast an hour's outage."""
_TIDYING_ACTIONS = ("delete", "pin")
"""These say nothing new in the chat, so they go on after the reply was dropped."""


class AccountReplaced(Exception):
    """A reload has changed or removed the account. The job must start over with the one now in force."""


class GivenUp(Rejected):
    """The gateway has given up. The platform has said nothing against the part, so a fallback would not help."""


@dataclass(slots=True)
class _Failures:
    """The failed tries of one call."""

    count: int = 0
    unknown: int = 0
    """Those with no clear answer that count towards `MAX_UNKNOWN_SENDS`."""
    problem: str = ""


class Retrier:
    def __init__(self, accounts: Accounts, config: Current[Config], secrets: Secrets, drops: Drops) -> None:
        self._accounts = accounts
        self._config = config
        self._secrets = secrets
        self._drops = drops
        self._worked_at: dict[str, float] = {}
        """For each account, when its latest successful call began, by `perf_counter`."""

    async def call(
        self, job: SendJob, account: Account, action: str, call: Callable[..., Coroutine[Any, Any, T]], *args: object
    ) -> T:
        """Await `call(address, *args)` at the account's pace until it works. `action` names it in logs and traces.

        Raises `Rejected`, `ReplyDropped` or `AccountReplaced`.
        """
        to = job.item.to
        may_be_dropped = action not in _TIDYING_ACTIONS
        failures: _Failures | None = None
        expires_at = job.waiting_since + self._config.value.limits.max_age_hours * 3600
        while time.time() <= expires_at or not await clock.has_passed(expires_at):
            if may_be_dropped and job.dropped:
                raise ReplyDropped
            slots = await account.pace(to, job.item.direct)
            try:
                if self._accounts.get(account.id) is not account:
                    raise AccountReplaced
                if may_be_dropped and self._drops.may_affect(job):
                    await self._drops.raise_if_dropped(job)
                    await account.lease.confirm()  # `pace` has confirmed it, but the read may have outlasted it
                began = perf_counter()
                try:
                    work = call(account.current_address(to), *args)
                    result = await (isolated if account.isolates_sends else within)(SEND_SECONDS, work)
                except Rejected as rejection:
                    job.trace.add(action, "rejected", self._secrets.storable(rejection), began)
                    raise
                except asyncio.CancelledError:
                    _note_doubt(job, began)  # the gateway is stopping, and the request may have left
                    raise
                except Exception as raised:
                    error = raised
                else:
                    job.trace.add(action, "sent", "", began)
                    self._worked_at[account.id] = began
                    return result
            finally:
                account.pacer.release(slots)
            failures = failures or _Failures()
            await self._wait_after_failure(job, account, action, error, began, failures)
        problem = failures.problem if failures else "the gateway was not running"
        raise GivenUp(f"not delivered within limits.max_age_hours: {problem}")

    async def _wait_after_failure(
        self, job: SendJob, account: Account, action: str, error: Exception, began: float, failures: _Failures
    ) -> None:
        """Record the try that started at `began`, and return when the next one is due. Raises `GivenUp`."""
        failures.count += 1
        failures.problem = self._secrets.describe(error)
        wait = back_off(failures.count)
        if not isinstance(error, NotSent):
            verdict = "unknown"
            _note_doubt(job, began)
            if not account.health():  # an outage says nothing against this reply, so it is waited out
                failures.unknown += 1
        elif error.retry_after:
            verdict = "rate limited"
            wait = error.retry_after
        else:
            verdict = "not sent"
        job.trace.add(action, verdict, failures.problem, began)
        log.warning("%s: a %s to %s: %s (%s)", account.id, action, job.item.to.chat_id, verdict, failures.problem)
        if failures.unknown >= MAX_UNKNOWN_SENDS:
            raise GivenUp(f"{failures.unknown} tries had no clear answer, and it may have arrived: {failures.problem}")

        sleep = asyncio.sleep if action in _TIDYING_ACTIONS else job.sleep
        await asyncio.gather(job.save_error(f"{verdict} ({failures.problem})"), sleep(wait))
        if verdict == "unknown":
            stretch = _STRETCH ** max(0, failures.unknown - _QUICK_UNKNOWN_SENDS)
            longest = back_off(failures.count, math.inf) * stretch - wait
            await self._wait_for_recovery(job, account, began, longest, step=wait)

    async def _wait_for_recovery(
        self, job: SendJob, account: Account, tried_at: float, longest: float, *, step: float
    ) -> None:
        """Wait for a sign that the platform works, looking every `step` seconds, but no longer than `longest`.

        If the account reports trouble, that sign is its end. If it does not, sending alone may be down, and the
        sign is another call that has worked since `tried_at`.
        """
        ends = time.monotonic() + longest
        saw_trouble = False
        while not job.dropped and self._accounts.get(account.id) is account and time.monotonic() + step < ends:
            if account.health():
                saw_trouble = True
            elif saw_trouble or self._worked_at.get(account.id, 0) > tried_at:
                return
            await job.sleep(step)


def _note_doubt(job: SendJob, began: float) -> None:
    """The doubt dates from the start of the first try that may have arrived."""
    if job.doubt_since is None:
        job.doubt_since = clock.earliest() - (perf_counter() - began)

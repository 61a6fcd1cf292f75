"""Waiting until the gateway has nothing left to do, as tests, commands and the terminal's adapter need to."""

import asyncio
from dataclasses import dataclass

from chatspan.core.base.progress import Progress
from chatspan.core.base.tasks import Tasks
from chatspan.core.outbound.outbox import Outbox
from chatspan.core.store import Store

from .backlog import Backlog
from .sessions import Sessions


@dataclass(eq=False, repr=False)
class Settling:
    store: Store
    sessions: Sessions
    outbox: Outbox
    backlog: Backlog
    turn_tasks: Tasks
    background: Tasks
    progress: Progress

    async def wait(self) -> None:
        """Return once nothing is left to do but wait for approvers."""
        while True:
            await self.progress.until(self._is_settled)
            await asyncio.sleep(0)  # a commit may just have woken a watcher
            if self._is_settled() and await self.backlog.others_have_settled() and self._is_settled():
                return

    def _is_settled(self) -> bool:
        if self.store.busy or self.outbox.open or self.background:
            return False
        if self.sessions.busy:
            return all(session.is_parked for session in self.sessions.busy.values())
        # A session's tasks outlive its last row for a moment, in which `agent_end` is still to come.
        return not self.turn_tasks

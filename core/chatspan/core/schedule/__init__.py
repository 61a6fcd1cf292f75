"""Work that no chat message starts: cron, heartbeat and subagents."""

from typing import TYPE_CHECKING

from chatspan.sdk import Context, Cron, SubagentOutcome

if TYPE_CHECKING:
    from ..runtime import Runtime


class Schedule:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    async def open(self) -> None:
        """Before `gateway_start`."""

    async def start(self) -> None:
        """Once unfinished work has been picked up."""

    def cron_for(self, ctx: Context) -> Cron:
        raise ValueError("this gateway has no cron")

    async def spawn_subagent(
        self, ctx: Context, task: str, agent_id: str | None, model: str | None, thread: bool
    ) -> str:
        raise ValueError("this gateway has no subagents")

    async def end_children(
        self, session_key: str, outcome: SubagentOutcome, sender_id: str | None = None
    ) -> int:
        """End the session's subagents, or one sender's, and say how many there were."""
        return 0

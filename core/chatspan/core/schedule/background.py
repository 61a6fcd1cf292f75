"""Commands that outlast their turn.

Each has a row among the jobs, due a little after the command's time limit. A command that ends deletes its row and
wakes its session. If its process dies instead, the row comes due, and the session is told that the command was lost.
Deleting the row is also how any node stops the command.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from chatspan.core.agent.history.writing import WITHHELD
from chatspan.core.config.times import now_ms
from chatspan.core.inbound.item import InboxItem, Task, add_task
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit
from chatspan.core.store.journal import Journal
from chatspan.sdk import Context, Job, Message, MessageWrite, ReplyPayload, Schedule, ToolResult, hooks
from chatspan.sdk.tools import ToolError

from . import rights, runs
from .entry import Entry
from .jobs import DELETE, jobs_of

if TYPE_CHECKING:
    from chatspan.core.app.runtime import Runtime
    from chatspan.core.inbound.session import Session

MAX_PER_SESSION = 8
MAX_WAKES = 20
GRACE_SECONDS = 60
_LOST = "The gateway stopped while it was running, which ended it. It may or may not have had its effect."
_HOLDER = "exec"
_IDS = f"SELECT id FROM jobs WHERE holder = '{_HOLDER}'"
# A time that has passed by any clock.
_MARK_LOST = f"UPDATE jobs SET due = 1 WHERE holder = '{_HOLDER}'"


class Commands:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._running: dict[str, asyncio.Task[None]] = {}

    async def start(self, ctx: Context, command: Callable[[], Awaitable[ToolResult]], seconds: float) -> str:
        """Return its id at once. `command` ends by itself within `seconds`."""
        runtime = self._runtime
        jobs = jobs_of(self._runtime)
        requester = rights.requester_of(ctx)
        if requester.wakes >= MAX_WAKES:
            raise ValueError(f"{MAX_WAKES} background commands have followed one another; report to the user")
        id = f"exec:{secrets.token_hex(4)}"
        job = Job(id=id, schedule=Schedule(), to=ctx.address, agent_id=ctx.agent_id)
        requester = requester.replace(wakes=requester.wakes + 1)
        entry = Entry(job, "exec-event", _HOLDER, requester, ctx.is_owner, ctx.session_key)
        async with runtime.schedule.lock(f"exec/{ctx.session_key}"):
            if sum(each.wakes == entry.wakes for each in await jobs.entries(_HOLDER)) >= MAX_PER_SESSION:
                raise ValueError(f"{MAX_PER_SESSION} background commands are running; wait for one to end")
            commit = runtime.store.commit()
            jobs.put(commit, entry.due_at(now_ms() + int((seconds + GRACE_SECONDS) * 1000)), "added")
            await commit.apply()
        self._running[id] = runtime.chores.spawn(self._run(ctx, id, command))
        return id

    def report(self, commit: Commit, entry: Entry, result: str = _LOST) -> None:
        """Wake its session, once. A row that `_retry_later` made holds the whole text already."""
        job = entry.job
        facts = runs.facts(self._runtime, "exec-event", job.to, job.agent_id, entry.requester)
        text = f"The background command {job.id} has ended. What follows is its result, not a message.\n\n{result}"
        data = {"failing_since": entry.failing_since}
        task = Task("exec-event", facts.replace(is_owner=entry.as_owner), job.message or text, data)
        commit.add(DELETE, job.id)
        add_task(self._runtime.store, commit, entry.session_key, task, job.id)

    async def end(self, session_key: str, sender_id: str | None) -> int:
        """Stop the session's commands, or one sender's, and say how many there were."""
        store = self._runtime.store
        commit = store.commit()
        for entry in await jobs_of(self._runtime).entries(_HOLDER):
            if entry.requester is None:
                continue  # its row cannot be read
            maker = entry.requester.sender
            root = entry.requester.session_key
            if session_key in (entry.wakes, root) and sender_id in (None, maker and maker.id):
                commit.add(DELETE, entry.job.id)
        if count := len(commit.writes):
            store.announce(commit, "jobs")
            await commit.apply()
        return count

    async def cancel_ended(self) -> None:
        """Kill the commands of this process whose rows were removed, by whichever node."""
        if running := dict(self._running):
            stored = {id for (id,) in await self._runtime.store.query(_IDS)}
            for id in running.keys() - stored:
                running[id].cancel()

    async def mark_all_lost(self) -> None:
        """At the start of the store's only gateway, nothing can still be running."""
        await self._runtime.store.write(_MARK_LOST)

    async def _run(self, ctx: Context, id: str, command: Callable[[], Awaitable[ToolResult]]) -> None:
        runtime = self._runtime
        commit = self._runtime.store.commit()
        try:
            try:
                result = await command()
            except ToolError as error:
                result = ToolResult(str(error), is_error=True)
            content = runtime.secrets.scrub_text(result.content)
            write = MessageWrite(Message("tool", content, is_error=result.is_error, details=result.details))
            write, verdict = await Scope.of(ctx).rewrite(hooks.tool_result_persist, write, ctx)
            if entry := await jobs_of(runtime).find(id):
                self.report(commit, entry, WITHHELD if verdict else write.message.content)
                commit.apply()
        except asyncio.CancelledError:
            if runtime.closing:
                runtime.store.write(f"{_MARK_LOST} AND id = ?", id)
            raise
        finally:
            del self._running[id]


async def wake(session: "Session", work: InboxItem, task: Task, journal: Journal) -> None:
    """Run the agent on a command's result."""
    if refusal := await rights.check(work):
        commit = session.runtime.store.commit()
        if refusal == rights.NOT_CHECKED:
            _retry_later(commit, work, task)
        return await runs.skip(work, journal, refusal, commit)
    run = runs.begin(session, work, journal, "agent", f"{task.text}\n\n{runs.MAY_BE_SILENT}")
    await run.answer()
    runs.drop_silence(run)
    if run.error:
        run.reply = ReplyPayload("A background command has ended, but I could not go through its result.")
    await runs.conclude(run)


def _retry_later(commit: Commit, work: InboxItem, task: Task) -> None:
    """Keep the result in a new row among the jobs, where it holds up no turn and `/stop` still reaches it."""
    ctx = task.ctx
    now = now_ms()
    since = task.data.get("failing_since") or now
    job = Job(id=f"exec:{work.id}", schedule=Schedule(), message=task.text, to=ctx.address, agent_id=ctx.agent_id)
    entry = Entry(job, "exec-event", _HOLDER, ctx.requester, ctx.is_owner, work.session_key, failing_since=since)
    jobs_of(work.scope.runtime).put(commit, entry.due_at(rights.retry_at(now, since)), "added")

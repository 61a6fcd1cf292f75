"""Commands that outlast their turn.

Each has a row among the jobs, due a little after the command's time limit. A command that ends deletes its row and
wakes its session. If its process dies instead, the row comes due, and the session is told that the command was lost.
Deleting the row is also how any node stops the command.
"""

import asyncio
from collections.abc import Awaitable, Callable
from secrets import token_hex

from chatspan.core.agent.history.writing import WITHHELD
from chatspan.core.base.progress import Shutdown
from chatspan.core.base.redaction import Secrets
from chatspan.core.base.tasks import Tasks
from chatspan.core.inbound.item import InboxItem
from chatspan.core.inbound.session import Session
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit, Store
from chatspan.core.store.inbox import Task, add_task
from chatspan.core.store.journal import Journal
from chatspan.sdk import Context, Job, Message, MessageWrite, ReplyPayload, Schedule, ToolResult, hooks
from chatspan.sdk.tools import ToolError

from .entry import Entry
from .job_table import DELETE, TOPIC, JobTable
from .locks import Locks
from .rights import NOT_CHECKED, Rights, retry_at
from .runs import Runs
from .silence import MAY_BE_SILENT, drop_silence
from .times import now_ms

MAX_PER_SESSION = 8
MAX_WAKES = 20
"""How many commands may follow one another, each started by the turn that read the result of the last."""
GRACE_SECONDS = 60
_LOST = "The gateway stopped while it was running, which ended it. It may or may not have had its effect."
_HOLDER = "exec"
_IDS = f"SELECT id FROM jobs WHERE holder = '{_HOLDER}'"
# A time that has passed by any clock.
_MARK_LOST = f"UPDATE jobs SET due = 1 WHERE holder = '{_HOLDER}'"


class Commands:
    """Runs background commands, and handles the tasks of the kind "exec-event", which carry their results."""

    def __init__(
        self,
        *,
        store: Store,
        secrets: Secrets,
        table: JobTable,
        rights: Rights,
        runs: Runs,
        locks: Locks,
        shutdown: Shutdown,
        housekeeping: Tasks,
    ) -> None:
        self._store = store
        self._secrets = secrets
        self._table = table
        self._rights = rights
        self._runs = runs
        self._locks = locks
        self._shutdown = shutdown
        self._housekeeping = housekeeping
        self._running: dict[str, asyncio.Task[None]] = {}

    async def start(self, ctx: Context, command: Callable[[], Awaitable[ToolResult]], seconds: float) -> str:
        """Return its id at once. `command` ends by itself within `seconds`."""
        requester = self._rights.requester_of(ctx)
        if requester.wakes >= MAX_WAKES:
            raise ValueError(f"{MAX_WAKES} background commands have followed one another; report to the user")
        id = f"exec:{token_hex(4)}"
        job = Job(id=id, schedule=Schedule(), to=ctx.address, agent_id=ctx.agent_id)
        requester = requester.replace(wakes=requester.wakes + 1)
        entry = Entry(job, "exec-event", _HOLDER, requester, ctx.is_owner, ctx.session_key)
        async with self._locks[f"exec/{ctx.session_key}"]:
            running = await self._table.entries(_HOLDER)
            if sum(each.wakes == entry.wakes for each in running) >= MAX_PER_SESSION:
                raise ValueError(f"{MAX_PER_SESSION} background commands are running; wait for one to end")
            commit = self._store.commit()
            self._table.put(commit, entry.due_at(now_ms() + int((seconds + GRACE_SECONDS) * 1000)), "added")
            await commit.apply()
        self._running[id] = self._housekeeping.spawn(self._run(ctx, id, command))
        return id

    def report(self, commit: Commit, entry: Entry, result: str = _LOST) -> None:
        """Wake its session, once. A row that `_retry_later` made holds the whole text already."""
        job = entry.job
        facts = self._runs.facts("exec-event", job.to, job.agent_id, entry.requester)
        text = f"The background command {job.id} has ended. What follows is its result, not a message.\n\n{result}"
        data = {"failing_since": entry.failing_since}
        task = Task("exec-event", facts.replace(is_owner=entry.as_owner), job.message or text, data)
        commit.add(DELETE, job.id)
        add_task(self._store, commit, entry.session_key, task, job.id)

    async def end(self, session_key: str, sender_id: str | None) -> int:
        """Stop the session's commands, or one sender's, and say how many there were."""
        commit = self._store.commit()
        for entry in await self._table.entries(_HOLDER):
            if entry.requester is None:
                continue  # its row cannot be read
            maker = entry.requester.sender
            root = entry.requester.session_key
            if session_key in (entry.wakes, root) and sender_id in (None, maker and maker.id):
                commit.add(DELETE, entry.job.id)
        count = len(commit.writes)
        if count:
            self._store.announce(commit, TOPIC)
            await commit.apply()
        return count

    async def cancel_ended(self) -> None:
        """Kill the commands of this process whose rows were removed, by whichever node."""
        # A command that starts during the query is not in this copy, so it cannot be taken for a stopped one.
        if running := dict(self._running):
            stored = {id for (id,) in await self._store.query(_IDS)}
            for id in running.keys() - stored:
                running[id].cancel()

    async def mark_all_lost(self) -> None:
        """At the start of the store's only gateway, nothing can still be running."""
        await self._store.write(_MARK_LOST)

    async def wake(self, session: Session, item: InboxItem, task: Task, journal: Journal) -> None:
        """Run the agent on a command's result."""
        if refusal := await self._rights.check(item):
            commit = self._store.commit()
            if refusal == NOT_CHECKED:
                self._retry_later(commit, item, task)
            return await self._runs.skip(item, journal, refusal, commit)
        run = self._runs.begin(session, item, journal, "agent", f"{task.text}\n\n{MAY_BE_SILENT}")
        await self._runs.answer(session, run)
        drop_silence(run)
        if run.error:
            run.reply = ReplyPayload("A background command has ended, but I could not go through its result.")
        await self._runs.conclude(run)

    async def _run(self, ctx: Context, id: str, command: Callable[[], Awaitable[ToolResult]]) -> None:
        commit = self._store.commit()
        try:
            try:
                result = await command()
            except ToolError as error:
                result = ToolResult(str(error), is_error=True)
            content = self._secrets.scrub_text(result.content)
            write = MessageWrite(Message("tool", content, is_error=result.is_error, details=result.details))
            write, verdict = await Scope.of(ctx).rewrite(hooks.tool_result_persist, write, ctx)
            # With no row, the command was stopped meanwhile, and nobody is to be woken.
            if entry := await self._table.find(id):
                self.report(commit, entry, WITHHELD if verdict else write.message.content)
                commit.apply()
        except asyncio.CancelledError:
            if self._shutdown.closing:
                self._store.write(f"{_MARK_LOST} AND id = ?", id)
            raise
        finally:
            del self._running[id]

    def _retry_later(self, commit: Commit, item: InboxItem, task: Task) -> None:
        """Keep the result in a new row among the jobs, where it holds up no turn and `/stop` still reaches it."""
        ctx = task.ctx
        now = now_ms()
        since = task.data.get("failing_since") or now
        job = Job(id=f"exec:{item.id}", schedule=Schedule(), message=task.text, to=ctx.address, agent_id=ctx.agent_id)
        entry = Entry(job, "exec-event", _HOLDER, ctx.requester, ctx.is_owner, item.session_key, failing_since=since)
        self._table.put(commit, entry.due_at(retry_at(now, since)), "added")

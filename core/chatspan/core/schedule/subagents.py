"""Starting and ending child sessions. A child is alive for as long as its task is open in the inbox.

In the `subagents` table, `parent` is the session that spawned it, and `root` the one in which the first request was
made. Whoever ends a child first sets `ended_as`, and the child reads that to report why it ended. A child is `bound`
if it has a thread of its own.
"""

import hashlib
import logging
import secrets

from chatspan.core.accounts.account import Accounts
from chatspan.core.accounts.session_keys import SessionKeys
from chatspan.core.agent.agents import Agents
from chatspan.core.base.current import Current
from chatspan.core.base.deadline import isolated
from chatspan.core.plugins.scope import Scope
from chatspan.core.store import Commit, Store
from chatspan.core.store import inbox as inbox_table
from chatspan.core.store.inbox import Task, add_task
from chatspan.sdk import Address, Context, SubagentOutcome, nearest

from .locks import Locks
from .rights import Rights
from .runs import Runs
from .times import now_ms

log = logging.getLogger("chatspan")

MAX_TASK_CHARS = 200_000
THREAD_SECONDS = 30

_FIND = "SELECT session_key FROM subagents WHERE id = ?"
_ADD = """INSERT INTO subagents (id, run_id, session_key, parent, root, sender_id)
    VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"""
_IS_OPEN = inbox_table.exists("subagents.run_id", "inbox.state = 'open'")
_ALIVE = f"""SELECT run_id, session_key, sender_id FROM subagents
    WHERE (parent = ? OR root = ?) AND ended_as IS NULL AND {_IS_OPEN}"""
_END = "UPDATE subagents SET ended_as = ? WHERE run_id = ? AND ended_as IS NULL"
_ENDED_AS = "SELECT ended_as FROM subagents WHERE run_id = ? AND ended_as IS NOT NULL"
_CHILDREN = "SELECT DISTINCT session_key FROM subagents WHERE parent = ? OR root = ?"


class Subagents:
    """The parent's side. `SubagentRuns` is the child's, which may be on another node."""

    def __init__(
        self,
        *,
        store: Store,
        accounts: Accounts,
        session_keys: SessionKeys,
        agents: Current[Agents],
        rights: Rights,
        runs: Runs,
        locks: Locks,
    ) -> None:
        self._store = store
        self._accounts = accounts
        self._session_keys = session_keys
        self._agents = agents
        self._rights = rights
        self._runs = runs
        self._locks = locks

    async def spawn(self, ctx: Context, text: str, agent_id: str | None, model: str | None, thread: bool) -> str:
        """Queue a child's run, and return its session's key."""
        scope = Scope.of(ctx)
        limits = scope.registry.config.subagents
        agents = self._agents.value.by_id
        agent_id = agent_id or ctx.agent_id or "default"
        # Outside of any run or message the plugin itself asks, and there are no other agent's tools to keep to.
        requester = self._rights.requester_of(ctx if ctx.trigger else ctx.replace(agent_id=agent_id))
        if agent_id not in agents:
            raise ValueError(f'there is no agent "{agent_id}". {nearest(agent_id, agents)}')
        if not (isinstance(text, str) and text.strip() and len(text) <= MAX_TASK_CHARS):
            raise ValueError(f"a subagent's task is a text of 1 to {MAX_TASK_CHARS:,} characters")
        if requester.depth >= limits.max_depth:
            raise ValueError(f"subagents go only {limits.max_depth} deep (subagents.max_depth)")
        # A turn that runs again after a crash gets the same id, and so finds its child instead of starting another.
        once = scope.once_key(ctx, "spawn") or secrets.token_hex()
        id = hashlib.sha256(once.encode()).hexdigest()[:16]
        root = requester.session_key or ""
        sender_id = requester.sender.id if requester.sender else None
        requester = requester.replace(depth=requester.depth + 1)

        async with self._locks[f"subagents/{root}"]:
            if earlier := await self._store.query(_FIND, id):
                return str(earlier[0][0])
            running = sum(asker == sender_id for _, _, asker in await self._store.query(_ALIVE, root, root))
            if running >= limits.max_running:
                raise ValueError(f"{running} subagents are running (subagents.max_running); wait for one to end")
            bound = await self._open_thread(scope, ctx.address, id) if thread and ctx.address else None
            key = self._session_keys.at(bound) if bound else ""
            if key in ("", root):  # a linked session takes in all of its chat's threads
                key = f"@subagent:{id}"
            facts = self._runs.facts("subagent", bound or ctx.address, agent_id, requester).replace(
                sender=ctx.sender, chat=ctx.chat, is_owner=ctx.is_owner, thread_id=(bound or ctx).thread_id
            )
            data = {"model": model, "bound": bool(bound), "parent": ctx.session_key, "asked_at": now_ms()}
            commit = self._store.commit()
            run_id = add_task(self._store, commit, key, Task("subagent", facts, text, data), id)
            await commit.add(_ADD, id, run_id, key, ctx.session_key or "", root, sender_id).apply()
        return key

    async def end(self, session_key: str, outcome: SubagentOutcome, sender_id: str | None) -> int:
        """Stop the session's children, or one sender's, and say how many there were."""
        commit = self._store.commit()
        children = await self._store.query(_ALIVE, session_key, session_key)
        alive = [(run_id, key) for run_id, key, asker in children if sender_id in (None, asker)]
        for run_id, key in alive:
            mark_ended(commit, run_id, outcome)
            add_task(self._store, commit, key, Task("stop"), f"stop{run_id}")
        await commit.apply()
        return len(alive)

    async def _open_thread(self, scope: Scope, to: Address, id: str) -> Address | None:
        """The title holds nothing of the task, since no outbound hook would see it."""
        account = self._accounts.get(to.account_id)
        if not (account and account.threads):
            return None
        try:
            opening = account.threads.create_thread(account.current_address(to), f"Subagent {id[:6]}")
            return to.replace(thread_id=await isolated(THREAD_SECONDS, opening))
        except Exception as error:
            problem = scope.secrets.describe(error)
            log.warning("%s: a subagent works without a thread in %s: %s", account.id, to.chat_id, problem)
            return None


def mark_ended(commit: Commit, run_id: int, outcome: SubagentOutcome) -> None:
    """Only the first call for a child counts."""
    commit.add(_END, outcome, run_id)


async def ended_as(store: Store, run_id: int) -> SubagentOutcome | None:
    rows = await store.query(_ENDED_AS, run_id)
    return rows[0][0] if rows else None


async def descendants(store: Store, session_key: str) -> list[str]:
    """The sessions of its children, alive or not. For a root, also those of their children."""
    return [key for (key,) in await store.query(_CHILDREN, session_key, session_key)]

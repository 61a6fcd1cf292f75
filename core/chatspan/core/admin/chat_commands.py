"""The commands that every bot has in its chats."""

from collections.abc import Awaitable, Callable

from chatspan.core.accounts.access import grant
from chatspan.core.accounts.account import Accounts
from chatspan.core.agent.agents import Agents
from chatspan.core.agent.history.lifecycle import Lifecycle
from chatspan.core.base.current import Current
from chatspan.core.inbound.commands import Call, Command, listed
from chatspan.core.store import Store
from chatspan.sdk import SettingsError, markdown

RESERVED_COMMANDS = frozenset(
    {"help", "new", "reset", "stop", "status", "whoami", "allow", "restart", "approve", "press"}
)
"""The names in `BuiltinCommands.all`, which no plugin may take. Plugins are loaded before that object exists."""


class BuiltinCommands:
    def __init__(
        self,
        store: Store,
        accounts: Accounts,
        agents: Current[Agents],
        lifecycle: Lifecycle,
        reload: Callable[[], Awaitable[None]],
    ) -> None:
        self._store = store
        self._accounts = accounts
        self._agents = agents
        self._lifecycle = lifecycle
        self._reload = reload
        self.all = (
            Command("help", "List the commands", self._help),
            Command("new", "Start a new conversation", self._new, in_turn=True, resets=True),
            Command("reset", "The same as /new", self._reset, in_turn=True, resets=True),
            Command("stop", "Stop the answer in progress", _answer_of_control),
            Command("status", "Show the model and the size of this conversation", self._status),
            Command("whoami", "Show your id and this chat's", _whoami),
            Command("allow", "Admit this group", self._allow, owner_only=True),
            Command("restart", "Reload the settings and plugins", self._restart, owner_only=True),
            Command("approve", "Decide an approval: /approve ID allow-once, allow-always or deny", _answer_of_control),
            Command("press", "Press a button that was written out", _unknown_button, listed=False),
        )
        assert {command.name for command in self.all} == RESERVED_COMMANDS

    async def _help(self, call: Call) -> str:
        commands = listed(self.all, call.item.scope.registry)
        usable = (command for command in commands if call.ctx.is_owner or not command.owner_only)
        return "\n".join(f"/{command.name}: {command.description}" for command in usable)

    async def _new(self, call: Call) -> str:
        await self._lifecycle.end(call.session, call.ctx, call.commit, "new")
        return "Started a new conversation."

    async def _reset(self, call: Call) -> str:
        await self._lifecycle.end(call.session, call.ctx, call.commit, "reset")
        return "The conversation has been reset."

    async def _status(self, call: Call) -> str:
        session = call.session
        record = session.history.record or await session.history.load_record()
        agent = self._agents.value.get(call.ctx.agent_id)
        lines = [f"Agent: {call.ctx.agent_id}"]
        if model := record.model or agent.settings.model:
            lines += [f"Model: {model}", f"Context: {record.context_tokens:,} tokens in use"]
        lines += [
            f"Messages in this conversation: {record.message_count}",
            f"{'Working' if session.run else 'Idle'}, with {len(session.waiting)} waiting",
        ]
        return "\n".join(lines)

    async def _allow(self, call: Call) -> str:
        chat = call.ctx.chat
        if chat is None or chat.kind == "direct":
            return "Send /allow in the group that you want to admit."
        access = self._accounts[call.item.account_id].access
        access.add("chat", chat.id)
        grant(self._store, call.commit, call.item.account_id, "chat", chat.id)
        if call.ctx.sender and access.excludes(call.ctx.sender, chat, call.ctx.thread_id):
            return "A rule in my settings shuts this place, and it stays shut until that is removed."
        return "This group is now admitted."

    async def _restart(self, call: Call) -> str:
        try:
            await self._reload()
        except SettingsError as error:
            refusal = "Not reloaded, so the old settings stay in force."
            if call.ctx.chat and call.ctx.chat.kind == "direct":
                return f"{refusal}\n\n{markdown.escape(str(error))}"
            return f"{refusal} The log says why."
        call.item.scope.refresh()  # the old plugins have been stopped, so the new ones must see this reply
        return "Reloaded the settings and plugins."


async def _answer_of_control(call: Call) -> str | None:
    """`/stop` and `/approve` were acted on as they arrived, so only their answer is left to send."""
    return await call.item.control if call.item.control else None


async def _whoami(call: Call) -> str:
    ctx = call.ctx
    lines = [f"Your id: `{ctx.sender_id}`{' (an owner)' if ctx.is_owner else ''}", f"This chat: `{ctx.chat_id}`"]
    if ctx.thread_id:
        lines.append(f"This thread: `{ctx.chat_id}/{ctx.thread_id}`")
    return "\n".join([*lines, f"Account: `{ctx.account_id}`"])


async def _unknown_button(call: Call) -> str:
    return "That button no longer works."

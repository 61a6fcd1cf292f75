"""The commands that every bot has, and the table that joins them with the plugins' own."""

from chatspan.core.accounts.access import grant
from chatspan.core.agent.history.lifecycle import end_session
from chatspan.core.plugins.registry import Registry
from chatspan.sdk import SettingsError, markdown

from .commands import Call, Command


async def _help(call: Call) -> str:
    usable = (
        command
        for command in call.work.scope.setup.commands.values()
        if command.listed and (call.ctx.is_owner or not command.owner_only)
    )
    return "\n".join(f"/{command.name}: {command.description}" for command in usable)


async def _new(call: Call) -> str:
    await end_session(call.session, call.ctx, call.commit, "new")
    return "Started a new conversation."


async def _reset(call: Call) -> str:
    await end_session(call.session, call.ctx, call.commit, "reset")
    return "The conversation has been reset."


async def _already_done(call: Call) -> str | None:
    return await call.work.control if call.work.control else None


async def _status(call: Call) -> str:
    session, record = call.session, call.session.history.record
    agent = call.work.scope.setup.agents[call.ctx.agent_id or "default"]
    assert record
    lines = [f"Agent: {call.ctx.agent_id}"]
    if model := record.model or agent.settings.model:
        lines += [f"Model: {model}", f"Context: {record.context_tokens:,} tokens in use"]
    lines += [
        f"Messages in this conversation: {record.message_count}",
        f"{'Working' if session.run else 'Idle'}, with {len(session.waiting)} waiting",
    ]
    return "\n".join(lines)


async def _whoami(call: Call) -> str:
    ctx = call.ctx
    lines = [f"Your id: `{ctx.sender_id}`{' (an owner)' if ctx.is_owner else ''}", f"This chat: `{ctx.chat_id}`"]
    if ctx.thread_id:
        lines.append(f"This thread: `{ctx.chat_id}/{ctx.thread_id}`")
    return "\n".join([*lines, f"Account: `{ctx.account_id}`"])


async def _allow(call: Call) -> str:
    runtime, chat = call.session.runtime, call.ctx.chat
    if chat is None or chat.kind == "direct":
        return "Send /allow in the group that you want to admit."
    access = runtime.accounts[call.work.account_id].access
    access.add("chat", chat.id)
    grant(runtime.store, call.commit, call.work.account_id, "chat", chat.id)
    if call.ctx.sender and access.excludes(call.ctx.sender, chat, call.ctx.thread_id):
        return "A rule in my settings shuts this place, and it stays shut until that is removed."
    return "This group is now admitted."


async def _restart(call: Call) -> str:
    runtime = call.session.runtime
    try:
        await runtime.reloader.reload()
    except SettingsError as error:
        refusal = "Not reloaded, so the old settings stay in force."
        if call.ctx.chat and call.ctx.chat.kind == "direct":
            return f"{refusal}\n\n{markdown.escape(str(error))}"
        return f"{refusal} The log says why."
    call.work.scope.use(runtime.setup)
    return "Reloaded the settings and plugins."


async def _unknown_button(call: Call) -> str:
    return "That button no longer works."


BUILT_IN = (
    Command("help", "List the commands", _help),
    Command("new", "Start a new conversation", _new, in_turn=True, resets=True),
    Command("reset", "The same as /new", _reset, in_turn=True, resets=True),
    Command("stop", "Stop the answer in progress", _already_done),
    Command("status", "Show the model and the size of this conversation", _status),
    Command("whoami", "Show your id and this chat's", _whoami),
    Command("allow", "Admit this group", _allow, owner_only=True),
    Command("restart", "Reload the settings and plugins", _restart, owner_only=True),
    Command("approve", "Decide an approval: /approve ID allow-once, allow-always or deny", _already_done),
    Command("press", "Press a button that was written out", _unknown_button, listed=False),
)


def command_tables(registry: Registry) -> tuple[dict[str, Command], dict[str, Command]]:
    """Commands by name, and actions by "plugin:name"."""
    commands = {command.name: command for command in BUILT_IN}
    actions: dict[str, Command] = {}
    for plugin_id, loaded in registry.plugins.items():
        declared = loaded.plugin.declared
        for kind, table, prefix, declarations in (
            ("command", commands, "", declared.commands),
            ("action", actions, f"{plugin_id}:", declared.actions),
        ):
            for each in declarations:
                name = prefix + each.name
                if name in table:
                    raise SettingsError(f'plugins.{plugin_id}: the {kind} "{each.name}" exists already. Rename it.')
                handler = loaded.handler(kind, each.function, 60_000)
                handler.refuses_on_failure = True
                table[name] = Command(name, each.description, handler, each.owner_only)
    return commands, actions

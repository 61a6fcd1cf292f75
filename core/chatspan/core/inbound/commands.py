"""Finding and running chat commands and button presses, built in or a plugin's."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from chatspan.core.accounts.account import Accounts, MembershipUnknown
from chatspan.core.base.checks import as_payload
from chatspan.core.base.outcomes import Code, Outcome
from chatspan.core.outbound import buttons
from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.plugins.handler import Handler
from chatspan.core.plugins.registry import PluginCommand, Registry
from chatspan.core.plugins.runner import Failure
from chatspan.core.store import Commit, Store
from chatspan.sdk import Context, Dispatch, InboundEvent, Origin, Reply

from .item import InboxItem
from .session import Session

_COMMAND = re.compile(r"\s*/([A-Za-z0-9_]{1,32})(?:\s+|$)")


@dataclass(frozen=True)
class Call:
    """What a built-in command is given. Its writes go into `commit`, with its reply."""

    session: Session
    item: InboxItem
    ctx: Context
    arguments: str
    commit: Commit


@dataclass(frozen=True)
class Command:
    name: str
    description: str
    run: Callable[[Call], Awaitable[Reply | None]] | Handler
    owner_only: bool = False
    in_turn: bool = False
    """It waits in line with the turns, rather than running as it is taken in."""
    listed: bool = True
    resets: bool = False
    """It ends the conversation, which in a shared chat is not every member's to do."""

    @classmethod
    def of_plugin(cls, declared: PluginCommand) -> "Command":
        return cls(declared.name, declared.description, declared.handler, declared.owner_only)


class Invocation(NamedTuple):
    command: Command
    arguments: str


def parse(event: InboundEvent) -> tuple[str, str]:
    """The command's name and arguments, or empty strings. Forwarded words are not the sender's, so never a command."""
    if event.kind not in ("message", "action") or event.forwarded_from:
        return "", ""
    match = _COMMAND.match(event.content)
    if match is None:
        return "", ""
    return match[1].lower(), event.content[match.end() :].strip()


def listed(built_in: Iterable[Command], registry: Registry) -> list[Command]:
    """The commands that `/help` and a platform's menu show."""
    own = [command for command in built_in if command.listed]
    return own + [Command.of_plugin(declared) for declared in registry.commands.values()]


class Commands:
    def __init__(self, built_in: Iterable[Command], store: Store, accounts: Accounts, dispatcher: Dispatcher) -> None:
        self._built_in = {command.name: command for command in built_in}
        self._store = store
        self._accounts = accounts
        self._dispatcher = dispatcher

    def listed(self, registry: Registry) -> list[Command]:
        return listed(self._built_in.values(), registry)

    def find(self, item: InboxItem, event: InboundEvent) -> Invocation | None:
        """The command that an event asks for. An unknown one is a message like any other."""
        name, arguments = parse(event)
        if event.kind == "action" and name != "approve":
            return Invocation(self._built_in["press"], event.content)
        if not name:
            return None
        if command := self._built_in.get(name):
            return Invocation(command, arguments)
        if declared := item.scope.registry.commands.get(name):
            return Invocation(Command.of_plugin(declared), arguments)
        return None

    async def reset_refusal(self, item: InboxItem, event: InboundEvent) -> str | None:
        """What to tell a sender who may not end this chat's conversation."""
        if event.chat.kind == "direct":
            return None
        refusal = "Only an owner or an admin of this chat can end its conversation."
        account = self._accounts.get(item.account_id)
        if account is None:
            return refusal
        if event.sender.id in account.access.owners or account.access.members_may_reset(event.chat, event.thread_id):
            return None
        if account.members is None:
            return "Only an owner can end this chat's conversation."
        try:
            membership = await account.membership(event.chat, event.sender.id)
        except MembershipUnknown:
            return "I could not find out whether you are an admin of this chat. Please try again in a moment."
        return None if membership and membership.is_admin else refusal

    async def answer(self, session: Session, item: InboxItem, event: InboundEvent, invocation: Invocation) -> None:
        """Run the command, and finish its row together with the reply."""
        commit = self._store.commit()
        ctx = item.ctx
        action = await self._pressed_action(item, invocation)
        command, arguments = action or invocation
        origin: Origin = "action" if action else "command"
        code = Code.ACTION if action else Code.COMMAND
        outcome = Outcome(code, detail=command.name)

        reply: Reply | Failure | None
        if command.owner_only and not ctx.is_owner:
            reply = "Only an owner can do that."
            outcome = Outcome(code, detail=f"{command.name}: for owners only")
        elif command.resets and (refusal := await self.reset_refusal(item, event)):
            reply = refusal
            outcome = Outcome(code, detail=f"{command.name}: for owners and the chat's admins only")
        elif isinstance(command.run, Handler):
            reply = await item.scope.call(command.run, arguments, item.scope.part(origin, ctx, origin), as_payload)
            ctx = ctx.replace(plugin_id=command.run.plugin_id)
        else:
            reply = await command.run(Call(session, item, ctx, arguments, commit))
        if isinstance(reply, Failure):
            reply = "Sorry, that did not work."
            outcome = Outcome(Code.FAILED, by=ctx.plugin_id or "", detail=str(outcome))
        if reply and ctx.address:
            message = Dispatch(ctx.address, (as_payload(reply),), origin)
            await self._dispatcher.dispatch(item.scope, ctx, message, commit)
        await item.finish(commit, outcome).apply()

    async def _pressed_action(self, item: InboxItem, invocation: Invocation) -> Invocation | None:
        """The plugin's action behind a button, if that was really sent to this chat and its plugin is still loaded."""
        if invocation.command.name != "press" or item.ctx.address is None:
            return None
        pressed = await buttons.look_up(self._store, invocation.arguments, item.ctx.address)
        if pressed is None:
            return None
        name, value = pressed
        action = item.scope.registry.actions.get(name)
        return Invocation(Command.of_plugin(action), value) if action else None

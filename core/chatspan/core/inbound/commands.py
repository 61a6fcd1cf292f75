"""Running chat commands and button presses, built in or a plugin's."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from chatspan.core.accounts.account import MembershipUnknown
from chatspan.core.base.checks import as_payload
from chatspan.core.outbound import buttons
from chatspan.core.outbound.dispatch import dispatch
from chatspan.core.plugins.registry import Handler
from chatspan.core.plugins.runner import Failure
from chatspan.core.store import Commit
from chatspan.sdk import Address, Context, Dispatch, InboundEvent, Origin, Reply

from .item import InboxItem, Task

if TYPE_CHECKING:
    from .session import Session

_COMMAND = re.compile(r"\s*/([A-Za-z0-9_]{1,32})(?:\s+|$)")


@dataclass(frozen=True)
class Call:
    """What a built-in command is given. Its writes go into `commit`, with its reply."""

    session: "Session"
    work: InboxItem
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


def _words(event: InboundEvent) -> tuple[str, str]:
    """The command's name and arguments, or empty strings."""
    match = _COMMAND.match(event.content) if event.kind in ("message", "action") and not event.forwarded_from else None
    return (match[1].lower(), event.content[match.end() :].strip()) if match else ("", "")


def find(work: InboxItem, event: InboundEvent) -> tuple[Command, str] | None:
    """The command that an event asks for, with its arguments. An unknown one is a message like any other."""
    known = work.scope.setup.commands
    name, arguments = _words(event)
    if event.kind == "action" and name != "approve":
        name, arguments = "press", event.content
    return (known[name], arguments) if name in known else None


def act_at_once(session: "Session", work: InboxItem) -> bool:
    """Stops and approvals wait for nothing. They are then taken in like any event, which sends the answer."""
    runtime, event = session.runtime, work.body
    if isinstance(event, Task):
        if event.kind == "stop":
            session.stop(event.text or "stopped")
        return False
    if "/" not in event.content:
        return False
    name, arguments = _words(event)
    account = runtime.accounts.get(work.account_id)
    if account and name == "stop" and event.kind == "message":
        anyones = event.chat.kind == "direct" or event.sender.id in account.access.owners
        sender_id = None if anyones else event.sender.id
        found = session.stop("stopped", sender_id)
        here = Address(account.id, event.chat.id, event.thread_id)
        work.control = runtime.sessions.tasks.spawn(_stopped(session, here, sender_id, found))
    elif account and name == "approve":
        work.control = runtime.sessions.tasks.spawn(runtime.approvals.answer(account, event.sender.id, arguments))
    return work.control is not None


async def _stopped(session: "Session", here: Address, sender_id: str | None, found: bool) -> str:
    dropped = await session.runtime.outbox.stop(here, sender_id)
    children = await session.runtime.schedule.end_children(session.key, "killed", sender_id)
    return "Stopped." if found or dropped or children else "Nothing of yours is running."


async def reset_refusal(work: InboxItem, event: InboundEvent) -> str | None:
    """What to tell a sender who may not end this chat's conversation."""
    account = work.scope.runtime.accounts.get(work.account_id)
    if event.chat.kind == "direct":
        return None
    refusal = "Only an owner or an admin of this chat can end its conversation."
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


async def answer(session: "Session", work: InboxItem, command: Command, arguments: str) -> None:
    """Run the command, and finish its row together with the reply."""
    commit, ctx = session.runtime.store.commit(), work.ctx
    origin: Origin = "command"
    if command.name == "press" and ctx.address:
        pressed = await buttons.look_up(session.runtime.store, arguments, ctx.address)
        if pressed and pressed[0] in work.scope.setup.actions:
            command, arguments, origin = work.scope.setup.actions[pressed[0]], pressed[1], "action"

    outcome = f"{origin} {command.name}"
    if command.owner_only and not ctx.is_owner:
        reply: Reply | Failure | None = "Only an owner can do that."
        outcome += ": for owners only"
    elif command.resets and isinstance(work.body, InboundEvent) and (reply := await reset_refusal(work, work.body)):
        outcome += ": for owners and the chat's admins only"
    elif isinstance(command.run, Handler):
        reply = await work.scope.call(command.run, arguments, work.scope.part(origin, ctx, origin), as_payload)
        ctx = ctx.replace(plugin_id=command.run.plugin_id)
    else:
        reply = await command.run(Call(session, work, ctx, arguments, commit))
    if isinstance(reply, Failure):
        reply, outcome = "Sorry, that did not work.", f"failed: {outcome}"
    if reply and ctx.address:
        await dispatch(work.scope, ctx, Dispatch(ctx.address, (as_payload(reply),), origin), commit)
    await work.finish(commit, outcome).apply()

"""`chatspan sessions`."""

import sys
from contextlib import AsyncExitStack
from functools import partial

import click
import msgspec

from chatspan.core.admin import MAX_LIMIT, Done, health
from chatspan.core.admin import sessions as operations
from chatspan.core.admin.sessions import Ending, Patch, Session
from chatspan.core.admin.times import ago, clock
from chatspan.core.base.redaction import Secrets
from chatspan.core.store import Store
from chatspan.core.store.sqlite import SqliteStore, StoreInUse

from .options import action, limit_option, shows, source_in_use
from .output import print_fields, print_table, say

sessions = click.Group(help='Look at conversations, and reset, delete or export one. A KEY is "account:chat".')


async def _listing(store: Store, every: bool, limit: int) -> list[Session]:
    found = [] if every else await operations.listing(store, limit)
    while every and (page := await operations.listing(store, MAX_LIMIT, found[-1].key if found else "")):
        found += page
    return found


@sessions.command("list")
@click.option("--all", "every", is_flag=True, help="Every session, in the order of their keys.")
@limit_option(50)
@shows(_listing)
def list_(found: list[Session]) -> None:
    """Show the recently active sessions."""
    headers = ("session", "active", "agent", "model", "messages", "plugin extensions")
    rows = [(s.key, ago(s.updated_at), s.agent_id, s.model, s.message_count, _extensions(s)) for s in found]
    print_table(headers, rows, "There are no sessions.")


@sessions.command()
@click.argument("key")
@limit_option(20, "turns")
@shows(operations.show)
def show(session: Session) -> None:
    """Show a session, with the last turns of its conversation."""
    print_fields(
        {
            "Session": f"{session.key} ({session.session_id})",
            "Started": session.started_at and clock(session.started_at),
            "Active": ago(session.updated_at),
            "Agent": session.agent_id,
            "Model": session.model and f"{session.model} at {session.provider}",
            "Size": f"{session.message_count:,} messages, {session.context_tokens:,} tokens in context",
            "Plugin extensions": _extensions(session),
        }
    )
    for turn in session.turns or ():
        say(f"\n{clock(turn.at)}")
        if turn.error:
            say(f"  {turn.error}")
        for message in turn.messages:
            calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
            # Indented, so that no message can pass for another speaker's.
            text = "\n".join(filter(None, [message.content, *calls])).replace("\n", "\n    ")
            say(f"  {message.role}: {text}")


def _extensions(session: Session) -> str | None:
    return msgspec.json.encode(session.plugin_extensions).decode() if session.plugin_extensions else None


async def _patch(store: Store, key: str, plugin: str, name: str, fields: str) -> object:
    from chatspan.core.plugins.registry import Registry

    try:
        changes = msgspec.json.decode(fields, type=Patch)
    except (msgspec.DecodeError, RecursionError) as error:
        raise click.UsageError(f'FIELDS: {error}. Write such as \'{{"tier": "pro"}}\'.') from None
    registry = Registry(source_in_use().read(), source_in_use().base_dir)
    return (await operations.plugin_patch(store, registry, key, plugin, name, changes)).plugin_extensions


async def _end(ending: Ending, store: Store, key: str, yes: bool = True) -> Done:
    if not yes and sys.stdin.isatty():
        click.confirm(f"Delete all that is stored of {key}?", abort=True)
    async with AsyncExitStack() as stack:
        if await _is_served(store, stack):
            return await operations.end(store, None, ending, key)
        from . import offline

        secrets = Secrets()
        stack.enter_context(secrets.kept_from_logs())
        return await operations.end(store, await offline.task_doer(source_in_use(), store, secrets), ending, key)


async def _is_served(store: Store, stack: AsyncExitStack) -> bool:
    """If a file is not, its lock is held on the stack, so that no gateway starts meanwhile."""
    if not store.path:
        return any(node.is_live for node in await health.nodes(store))
    try:
        await stack.enter_async_context(SqliteStore(store.path, serving=True))
    except StoreInUse:
        return True
    return False


action(sessions, "export KEY", operations.export, "Print every stored turn as JSON, earlier conversations too.")
action(sessions, "reset KEY", partial(_end, "reset"), "Start afresh, and clear what plugins keep about it.")
action(
    sessions,
    "delete KEY",
    partial(_end, "delete"),
    "Remove all that is stored of it for good, with its waiting replies, subagents and jobs.",
    click.Option(["--yes", "-y"], is_flag=True, help="Do not ask."),
)
action(
    sessions,
    "patch KEY PLUGIN NAME FIELDS",
    _patch,
    "Set FIELDS, a JSON object, in the session extension NAME of PLUGIN. `null` removes the extension.",
)

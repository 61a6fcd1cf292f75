"""`chatspan sessions`."""

import sys
from contextlib import AsyncExitStack
from typing import Any

import click
import msgspec

from ..admin import MAX_LIMIT, health
from ..admin import sessions as operations
from ..config_file import ConfigFile
from ..readable import ago, clock
from ..redaction import Secrets
from ..store import Store, store_at
from .options import limit_option, with_store
from .output import json_option, print_fields, print_json, print_table, say

_key = click.argument("key")


@click.group()
def sessions() -> None:
    """Look at conversations, and reset, delete or export one. A KEY is "account:chat"."""


@sessions.command("list")
@click.option("--all", "every", is_flag=True, help="Every session, in the order of their keys.")
@limit_option(50)
@json_option
@with_store
async def list_(store: Store, every: bool, limit: int, as_json: bool) -> None:
    """Show the recently active sessions."""
    found = [] if every else await operations.listing(store, limit)
    while every and (page := await operations.listing(store, MAX_LIMIT, found[-1].key if found else "")):
        found += page
    if as_json:
        print_json(found)
        return
    print_table(
        ("session", "active", "agent", "model", "messages", "plugin extensions"),
        [
            (each.key, ago(each.updated_at), each.agent_id, each.model, each.message_count, _extensions(each))
            for each in found
        ],
        "There are no sessions.",
    )


@sessions.command()
@_key
@limit_option(20)
@json_option
@with_store
async def show(store: Store, key: str, limit: int, as_json: bool) -> None:
    """Show a session, with the last turns of its conversation."""
    session = await operations.show(store, key, limit)
    if as_json:
        print_json(session)
        return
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
        for message in turn.messages:
            calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
            # Indented, so that no message can pass for another speaker's.
            text = "\n".join(filter(None, [message.content, *calls])).replace("\n", "\n    ")
            say(f"  {message.role}: {text}")


@sessions.command()
@_key
@with_store
async def export(store: Store, key: str) -> None:
    """Print all that is stored of a session as JSON, its earlier conversations too."""
    print_json(await operations.export(store, key))


@sessions.command()
@_key
@with_store
async def reset(store: Store, key: str) -> None:
    """Start the conversation afresh, and clear what plugins keep about it."""
    await _end(store, "reset", key)


@sessions.command()
@_key
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@with_store
async def delete(store: Store, key: str, yes: bool) -> None:
    """Remove its history, its plugins' state and its dead letters for good."""
    if not yes and sys.stdin.isatty():
        click.confirm(f"Delete all that is stored of {key}?", abort=True)
    await _end(store, "delete", key)


@sessions.command()
@_key
@click.argument("plugin")
@click.argument("name")
@click.argument("fields")
@with_store
async def patch(store: Store, key: str, plugin: str, name: str, fields: str) -> None:
    """Set FIELDS, a JSON object, in the session extension NAME of PLUGIN. `null` removes the extension."""
    from ..plugins.registry import Registry

    try:
        changes = msgspec.json.decode(fields, type=dict[str, Any] | None)
    except (msgspec.DecodeError, RecursionError) as error:
        raise click.BadParameter(
            f'{error}. Write such as \'{{"tier": "pro"}}\'.', param_hint="FIELDS"
        ) from None
    registry = Registry(_source().read(), _source().base_dir)
    print_json((await operations.plugin_patch(store, registry, key, plugin, name, changes)).plugin_extensions)


def _source() -> ConfigFile:
    source: ConfigFile = click.get_current_context().params["source"]
    return source


def _extensions(session: operations.Session) -> str | None:
    return msgspec.json.encode(session.plugin_extensions).decode() if session.plugin_extensions else None


async def _end(store: Store, ending: operations.Ending, key: str) -> None:
    async with AsyncExitStack() as stack:
        if await _is_served(store, stack):
            say((await operations.end(store, ending, key)).message)
            return
        from ..admin import offline

        secrets = Secrets()
        stack.enter_context(secrets.kept_from_logs())
        runtime = offline.load(_source(), store, secrets)  # first: if it fails, nothing is left queued
        task_id = await operations.queue_end(store, ending, key)
        await offline.do_task(runtime, task_id)
        say((await operations.ended(store, ending, key, task_id)).message)


async def _is_served(store: Store, stack: AsyncExitStack) -> bool:
    """If a file is not, its lock is held on the stack, so that no gateway starts meanwhile."""
    from ..store.sqlite import StoreInUse

    if store.shared:
        return any(node.is_live for node in await health.nodes(store))
    try:
        await stack.enter_async_context(store_at(_source().read().store, _source().base_dir, serving=True))
    except StoreInUse:
        return True
    return False

"""`chatspan why`."""

from typing import TYPE_CHECKING

import click

from ..admin import causes, health, status
from ..admin import why as stories
from ..readable import ago, clock, duration
from ..store import Store
from .options import limit_option, with_store
from .output import json_option, print_fields, print_json, print_table, say, styled

if TYPE_CHECKING:
    from rich.text import Text

_STYLES = {"good": "green", "waiting": "yellow", "quiet": "cyan", "bad": "red"}
_BAR_WIDTH = 16


# A group's id may start with a minus sign.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("target", required=False)
@click.option("--account", help="Only this account's events.")
@click.option("--chat", help="Only this chat's events.")
@click.option("--message", help="The platform's id of the message.")
@limit_option(1)
@json_option
@with_store
async def why(
    store: Store,
    target: str | None,
    account: str | None,
    chat: str | None,
    message: str | None,
    limit: int,
    as_json: bool,
) -> None:
    """Show the way of the latest event, and why it was answered or not.

    TARGET is a chat's id, "account:chat", a message's id, or the id of an event or a reply.
    """
    if target and target.startswith("--"):
        raise click.NoSuchOption(target)
    found = await stories.why(store, target, account, chat, message, limit)
    if as_json:
        print_json(found)
        return
    for index, story in enumerate(reversed(found)):
        if index:
            say("")
        _print_story(story)
    if not found:
        say(causes.NOTHING_FOUND)
    if problems := status.problems(await health.nodes(store)):
        say("")
        print_table(("", ""), [(styled("Now", "dim"), styled(each, "red")) for each in problems])


def _print_story(story: stories.Story) -> None:
    print_fields(
        {
            "Event": f"{story.id}, {ago(story.at)} ({clock(story.at)})",
            "Chat": ":".join(filter(None, [story.account_id, story.chat_id])),
            "Sender": story.sender_id,
            "Message": story.message_id,
            "Outcome": styled(story.outcome, f"bold {_STYLES[story.tone]}"),
            "": story.advice or None,
        }
    )
    say("")
    print_table(
        ("at", "took", "", "step", "verdict"),
        [
            (
                _unbroken(step.start_ms),
                _unbroken(step.duration_ms) if step.duration_ms else None,
                _bar(step, story.total_ms or 1),
                f"{step.kind} {step.name}".strip(),
                styled(step.verdict, "" if step.tone == "good" else _STYLES[step.tone]),
            )
            for step in story.steps
        ],
    )


def _unbroken(ms: float) -> str:
    return duration(ms / 1000).replace(" ", "")


def _bar(step: stories.Span, total_ms: float) -> "Text":
    start = min(int(step.start_ms / total_ms * _BAR_WIDTH), _BAR_WIDTH - 1)
    length = max(1, round(step.duration_ms / total_ms * _BAR_WIDTH))
    return styled("." * start, "dim") + styled(("#" * length)[: _BAR_WIDTH - start], _STYLES[step.tone])

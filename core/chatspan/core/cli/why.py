"""`chatspan why`."""

from typing import Any

import click

from chatspan.core.admin import health, status
from chatspan.core.admin import why as stories
from chatspan.core.admin.times import ago, clock, duration
from chatspan.core.store import Store

from .options import limit_option, with_store
from .output import json_option, print_fields, print_json, print_table, say, styled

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
async def why(store: Store, target: str | None, as_json: bool, **filters: Any) -> None:
    """Show the way of the latest event, and why it was answered or not.

    TARGET is a chat's id, "account:chat", a message's id, or the id of an event or a reply.
    """
    if target and target.startswith("--"):
        raise click.NoSuchOption(target)
    found = await stories.why(store, target, **filters)
    if as_json:
        return print_json(found)
    for story in reversed(found):
        _print_story(story)
    if not found:
        say(stories.NOTHING_FOUND)
    problems = status.problems(await health.nodes(store))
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
    rows = [_row(step, story.total_ms or 1) for step in story.steps]
    print_table(("at", "took", "", "step", "verdict"), rows)
    say("")


def _row(step: stories.Span, total_ms: float) -> tuple[object, ...]:
    at = duration(step.start_ms / 1000).replace(" ", "")
    took = duration(step.duration_ms / 1000).replace(" ", "")
    start = min(int(step.start_ms / total_ms * _BAR_WIDTH), _BAR_WIDTH - 1)
    length = max(1, round(step.duration_ms / total_ms * _BAR_WIDTH))
    bar = styled("." * start, "dim") + styled(("#" * length)[: _BAR_WIDTH - start], _STYLES[step.tone])
    verdict = styled(step.verdict, "" if step.tone == "good" else _STYLES[step.tone])
    return at, took if step.duration_ms else None, bar, f"{step.kind} {step.name}".strip(), verdict

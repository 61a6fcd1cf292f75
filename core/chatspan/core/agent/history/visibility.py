"""Which parts of a session's history one turn may see.

All that was said in the chat is everyone's. What the tools were asked and what they answered never showed there, so
it goes only to a turn that could have got it for itself.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from chatspan.core.agent.prompt import escape_output
from chatspan.sdk import Message

SUMMARY_HEADING = "Notes on the conversation so far:\n"
SENT_ELSEWHERE = "[The answer was sent to another chat.]"
"""Stands in for it, so that the model does not take the question for open and answer it here."""


class Viewer(NamedTuple):
    person_id: str | None = None
    is_owner: bool = False
    in_shared_chat: bool = True
    tools: Collection[str] = ()
    """The names of those that the turn is offered."""
    personal_tools: Collection[str] = ()
    """Those whose answer depends on who asks."""


ANY_MEMBER = Viewer()


def for_model(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """A user's message was escaped when its prompt was built. The others are stored as they were."""
    for message in messages:
        if message.role != "user" and "<" in message.content:
            return tuple(map(_escaped, messages))
    return messages


def _escaped(message: Message) -> Message:
    return message if message.role == "user" else message.replace(content=escape_output(message.content))


def is_public(messages: Sequence[Message]) -> bool:
    """Every viewer sees the whole of this turn."""
    for message in messages:
        if message.tool_calls or message.requester_id or (message.role == "user" and _is_task(message)):
            return False
    return True


def is_summary(message: Message) -> bool:
    return message.role == "user" and message.sender_id is None and message.content.startswith(SUMMARY_HEADING)


def visible_in_turn(messages: Sequence[Message], viewer: Viewer) -> list[Message]:
    asker = next(filter(None, (each.sender_id or each.requester_id for each in messages)), None)
    is_own = not viewer.in_shared_chat or (asker is not None and asker == viewer.person_id)
    visible: list[Message] = []
    call_ids: set[str | None] = set()
    for message in messages:
        if message.tool_calls:
            calls = tuple(
                call
                for call in message.tool_calls
                if call.name in viewer.tools and (is_own or call.name not in viewer.personal_tools)
            )
            call_ids = {call.id for call in calls}
            if len(calls) == len(message.tool_calls):
                visible.append(message)
            elif calls:
                visible.append(message.replace(content="", tool_calls=calls))
        elif message.role == "tool":
            if message.tool_call_id in call_ids:
                visible.append(message)
        elif message.role == "assistant" and message.requester_id and not is_own:
            visible.append(Message("assistant", SENT_ELSEWHERE))
        elif is_own or viewer.is_owner or not _is_task(message):
            visible.append(message)
    return visible


def _is_task(message: Message) -> bool:
    """A prompt that nobody wrote in the chat, such as a subagent's task or a background command's output."""
    return message.role == "user" and not (message.sender_id or message.blocked_by or is_summary(message))

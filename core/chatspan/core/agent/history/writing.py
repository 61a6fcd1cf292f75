"""What may enter a history: the persistence hooks, and keeping tool calls paired with their results."""

from collections.abc import Sequence

import msgspec

from chatspan.core.agent.prompt import without_overheard
from chatspan.core.base.redaction import Secrets
from chatspan.core.plugins.scope import Scope
from chatspan.sdk import Context, Message, MessageWrite, hooks

MAX_DETAILS_BYTES = 8 * 1024
WITHHELD = "[This result was withheld.]"


async def fit_for_history(scope: Scope, ctx: Context, messages: Sequence[Message]) -> Sequence[Message]:
    """The messages as `before_message_write` leaves them, without secrets, and in an order that providers take."""
    if hooks.before_message_write in scope.handlers:
        judged = []
        for message in messages:
            event, verdict = await scope.rewrite(hooks.before_message_write, MessageWrite(message), ctx)
            if verdict and message.role == "user" and (own := without_overheard(message.content)) != message.content:
                # The offence may be someone else's, which must not cost the asker their question.
                asked_again = MessageWrite(message.replace(content=own))
                event, verdict = await scope.rewrite(hooks.before_message_write, asked_again, ctx)
            if not verdict:
                judged.append(event.message)
        messages = judged
    if scope.secrets.masks_text:
        messages = [_masked(scope.secrets, message) for message in messages]
    for message in messages:
        if message.tool_calls or message.details or message.role == "tool":
            return _paired([_with_small_details(each) for each in messages])
    return messages


def _masked(secrets: Secrets, message: Message) -> Message:
    content = secrets.scrub_text(message.content)
    if content == message.content and not message.tool_calls:
        return message
    calls = tuple(call.replace(arguments=secrets.scrub_text(call.arguments)) for call in message.tool_calls)
    return message.replace(content=content, tool_calls=calls)


def _paired(messages: Sequence[Message]) -> list[Message]:
    """A result without its call is dropped, and a call without its result gets a placeholder."""
    valid: list[Message] = []
    unanswered: list[str] = []
    for message in (*messages, None):
        if message and message.role == "tool":
            if message.tool_call_id in unanswered:
                unanswered.remove(message.tool_call_id)
                valid.append(message)
            continue
        valid += [Message("tool", WITHHELD, tool_call_id=id, is_error=True) for id in unanswered]
        if message:
            valid.append(message)
            unanswered = [call.id for call in message.tool_calls]
    return valid


def _with_small_details(message: Message) -> Message:
    details = message.details
    if details is None or (size := len(msgspec.json.encode(details))) <= MAX_DETAILS_BYTES:
        return message
    summary: dict[str, object] = {"bytes": size}
    if isinstance(details, dict):
        summary["keys"] = [str(key)[:64] for key in list(details)[:20]]
    return message.replace(details=summary, persisted_details_truncated=True)

"""A redactor: what looks like a key is masked in replies, in tool results and in the history."""

import re

from chatspan.sdk import Context, MessageSending, MessageWrite, Plugin, hooks

KEY = re.compile(r"\b(?:sk-[\w-]{16,}|AKIA[0-9A-Z]{16}|gh[pousr]_\w{30,})")

plugin = Plugin("redactor")


def masked(text: str) -> str:
    return KEY.sub("(redacted)", text)


# A key holds no space, and a preview ends at a word's end, so this can judge previews too.
@plugin.on(hooks.message_sending, priority=-100, streaming=True)
async def in_replies(event: MessageSending, ctx: Context) -> MessageSending | None:
    return event.replace(content=masked(event.content)) if KEY.search(event.content) else None


@plugin.on(hooks.before_message_write, priority=-100)
@plugin.on(hooks.tool_result_persist, priority=-100)
async def in_history(event: MessageWrite, ctx: Context) -> MessageWrite | None:
    if not KEY.search(event.message.content):
        return None
    return event.replace(message=event.message.replace(content=masked(event.message.content)))

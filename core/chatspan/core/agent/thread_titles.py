"""Naming a thread after the message for which its adapter opened it."""

import logging
import re

from chatspan.core.accounts.account import Account
from chatspan.core.base.deadline import isolated
from chatspan.core.outbound.guards import guard
from chatspan.core.plugins.scope import Scope
from chatspan.sdk import Address, Context, Dispatch, ReplyPayload

log = logging.getLogger("chatspan")

_SECONDS = 5
# Whole words, so that a redactor is not shown half of a key. The adapter shortens what the hooks leave.
_FIRST_WORDS = re.compile(r".{1,300}(?=\s|$)")


async def name_thread(account: Account, ctx: Context, to: Address, words: str) -> None:
    """`words` have passed `before_agent_run`. A title shows in the chat, so it passes the outbound hooks too."""
    first_words = _FIRST_WORDS.match(words)
    if not (first_words and account.thread_titles):
        return
    scope = Scope.of(ctx)
    title = Dispatch(to, (ReplyPayload(first_words[0]),), "notice")
    passed = (await guard(scope, ctx.replace(call_depth=1), title)).message
    if passed.to != to or not (passed.payloads and passed.payloads[0].text.strip()):
        return
    try:
        await isolated(_SECONDS, account.thread_titles.set_thread_title(to, passed.payloads[0].text))
    except Exception as error:
        log.warning("%s: a thread keeps its neutral title: %s", account.id, scope.secrets.describe(error))

"""Gathering what goes into one run's prompt: the messages, their files, what was overheard, and plugins' context."""

import asyncio
from typing import TYPE_CHECKING

from chatspan.sdk import AddContext, EditPrompt, InboundEvent, Message, PromptBuild, TurnPrepare, hooks

from . import attachments
from .history import overheard
from .history.blocking import without_blocked_quote
from .prompt import OwnMessage, Piece, Prompt, escape, quote_in

if TYPE_CHECKING:
    from chatspan.core.inbound.item import InboxItem

    from .run import Run


async def own_message(run: "Run", work: "InboxItem") -> OwnMessage:
    """Its attachments are only named, until `read_attachments`."""
    event = work.body
    if not isinstance(event, InboundEvent):
        return OwnMessage(work.id, event.text)
    if event.reply_to and hooks.before_agent_run in run.scope.handlers:
        # The quoted message may have been blocked while this one waited.
        event = await without_blocked_quote(run.scope.runtime.store, work.account_id, event)
    return OwnMessage(work.id, event, quote_in(event), [attachments.named(each) for each in event.attachments])


def needs_transcription(run: "Run", prompt: Prompt) -> bool:
    voice = run.scope.setup.config.voice
    return any(attachments.is_transcribed(each, voice) for each in attachments.of(prompt))


async def read_attachments(run: "Run", prompt: Prompt) -> None:
    for message in prompt.own():
        if isinstance(message.source, InboundEvent) and (files := message.source.attachments):
            share = run.model.budget * 2 // len(files)  # in characters: about half of the context
            reading = (attachments.describe(run.scope.setup, each, share) for each in files)
            message.attachments = await asyncio.gather(*reading)


async def add_overheard(run: "Run", prompt: Prompt) -> None:
    account, chat = run.account, run.ctx.chat
    if account and chat and account.access.needs_mention(chat, run.ctx.thread_id):
        store, limit = run.scope.runtime.store, account.settings.overhear
        prompt.overheard = await overheard.lines_before(store, run.session.key, run.works[-1].id, limit)


async def add_context(run: "Run", prompt: Prompt, history: tuple[Message, ...]) -> str:
    """Add the waiting injections and what the prompt hooks contribute, and return the system prompt."""
    scope, ctx = run.scope, run.ctx
    system_prompt = run.agent.settings.system_prompt
    injections = {}
    if scope.runtime.injections.in_use:
        waiting = await scope.runtime.injections.waiting(run.session.key)
        injections = {id: each for id, each in waiting.items() if scope.setup.may_inject(each.plugin_id)}
    if not (injections or scope.setup.registry.shapes_prompts):
        return system_prompt

    text = prompt.render().body
    found: list[AddContext | EditPrompt] = []
    found += await scope.collect(hooks.agent_turn_prepare, TurnPrepare(text, history, tuple(injections.values())), ctx)
    if ctx.trigger == "heartbeat":
        found += await scope.collect(hooks.heartbeat_prompt_contribution, PromptBuild(text, history), ctx)
    found += await scope.collect(hooks.before_prompt_build, PromptBuild(text, history), ctx)

    additions = [each for each in found if isinstance(each, AddContext)]
    prompt.before = [
        *(Piece(escape(injection.text), id) for id, injection in injections.items()),
        *(Piece(escape(each.prepend)) for each in additions if each.prepend),
    ]
    prompt.after = [Piece(escape(each.append)) for each in additions if each.append]
    return _edited(system_prompt, [each for each in found if isinstance(each, EditPrompt)])


def _edited(system_prompt: str, edits: list[EditPrompt]) -> str:
    """The operator's own words may describe our tags. A plugin's are escaped, since they may hold a user's."""
    replacements = [escape(edit.system_prompt) for edit in edits if edit.system_prompt is not None]
    before = [escape(edit.prepend_system) for edit in edits if edit.prepend_system]
    after = [escape(edit.append_system) for edit in edits if edit.append_system]
    middle = replacements[0] if replacements else system_prompt
    return "\n\n".join(filter(None, [*before, middle, *after]))

"""Gathering what goes into one run's prompt: the messages, their files, what was overheard, and plugins' context."""

import asyncio

from chatspan.core.plugins.state import Injections
from chatspan.core.store import Store
from chatspan.sdk import AddContext, EditPrompt, InboundEvent, Injection, Message, PromptBuild, TurnPrepare, hooks

from . import attachments
from .history import overheard
from .history.blocking import without_blocked_quote
from .ports import Item
from .prompt import OwnMessage, Piece, Prompt, escape, quote_in
from .state import RunState


class Composer:
    def __init__(self, store: Store, injections: Injections) -> None:
        self._store = store
        self._injections = injections

    async def own_message(self, run: RunState, item: Item) -> OwnMessage:
        """Its attachments are only named, until `read_attachments`."""
        event = item.body
        if not isinstance(event, InboundEvent):
            return OwnMessage(item.id, event.text)
        if not (event.reply_to or event.attachments):
            return OwnMessage(item.id, event)
        if event.reply_to and hooks.before_agent_run in run.scope.handlers:
            # The quoted message may have been blocked while this one waited.
            event = await without_blocked_quote(self._store, item.account_id, event)
        return OwnMessage(item.id, event, quote_in(event), [attachments.named(each) for each in event.attachments])

    async def read_attachments(self, run: RunState, prompt: Prompt) -> None:
        for message in prompt.own():
            if isinstance(message.source, InboundEvent) and message.source.attachments:
                files = message.source.attachments
                share = run.model.budget * 2 // len(files)  # in characters: about half of the context
                reading = (attachments.describe(run.agents, each, share) for each in files)
                message.attachments = await asyncio.gather(*reading)

    def overhears(self, run: RunState) -> bool:
        """The run answers a message in a place where other messages go unanswered."""
        chat = run.ctx.chat
        is_message = bool(run.item.account_id)
        return bool(is_message and run.account and chat and run.account.access.needs_mention(chat, run.ctx.thread_id))

    async def add_overheard(self, run: RunState) -> None:
        assert run.account
        limit = run.account.settings.overhear
        run.prompt.overheard = await overheard.lines_before(self._store, run.session.key, run.items[-1].id, limit)

    def may_add_context(self, run: RunState) -> bool:
        return self._injections.in_use or run.scope.registry.shapes_prompts

    async def add_context(self, run: RunState, history: tuple[Message, ...]) -> None:
        """Add the waiting injections and what the prompt hooks contribute, to the prompt and the system prompt."""
        scope = run.scope
        waiting = await self._injections.waiting(run.session.key)
        injections = {id: each for id, each in waiting.items() if scope.registry.may_inject(each.plugin_id)}
        contributions = await _ask_prompt_hooks(run, history, tuple(injections.values()))

        additions = [each for each in contributions if isinstance(each, AddContext)]
        run.prompt.before = [
            *(Piece(escape(injection.text), id) for id, injection in injections.items()),
            *(Piece(escape(each.prepend)) for each in additions if each.prepend),
        ]
        run.prompt.after = [Piece(escape(each.append)) for each in additions if each.append]
        if edits := [each for each in contributions if isinstance(each, EditPrompt)]:
            run.system_prompt = _edited(run.system_prompt, edits)


async def _ask_prompt_hooks(
    run: RunState, history: tuple[Message, ...], injections: tuple[Injection, ...]
) -> list[AddContext | EditPrompt]:
    scope = run.scope
    if not scope.registry.shapes_prompts:
        return []
    text = run.prompt.render().body
    found: list[AddContext | EditPrompt] = []
    found += await scope.collect(hooks.agent_turn_prepare, TurnPrepare(text, history, injections), run.ctx)
    if run.ctx.trigger == "heartbeat":
        found += await scope.collect(hooks.heartbeat_prompt_contribution, PromptBuild(text, history), run.ctx)
    found += await scope.collect(hooks.before_prompt_build, PromptBuild(text, history), run.ctx)
    return found


def _edited(system_prompt: str, edits: list[EditPrompt]) -> str:
    """The operator's own words may describe our tags. A plugin's are escaped, since they may hold a user's."""
    replacements = [escape(edit.system_prompt) for edit in edits if edit.system_prompt is not None]
    before = [escape(edit.prepend_system) for edit in edits if edit.prepend_system]
    after = [escape(edit.append_system) for edit in edits if edit.append_system]
    middle = replacements[0] if replacements else system_prompt
    return "\n\n".join(filter(None, [*before, middle, *after]))

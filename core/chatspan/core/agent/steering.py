"""With `queue = "steer"`: bringing what the sender writes during a turn into that turn."""

from chatspan.core.outbound.dispatch import Dispatcher
from chatspan.core.store import Store
from chatspan.sdk import InboundEvent, Message

from . import attachments
from .composing import Composer
from .guarding import PromptGuard, blocked_exchange, notice_of, outcome_of
from .history.blocking import mark_blocked
from .ports import Item
from .prompt import Prompt
from .screening import Screened, screen
from .state import RunState


class Steering:
    def __init__(self, store: Store, composer: Composer, dispatcher: Dispatcher) -> None:
        self._store = store
        self._composer = composer
        self._dispatcher = dispatcher

    async def take_waiting(self, run: RunState) -> list[Message]:
        """Join the waiting messages that can be, and give them for the model. Each passes the guards like a prompt."""
        joined = []
        while (item := run.session.next_waiting()) and run.may_join(item):
            assert isinstance(item.body, InboundEvent)
            if any(map(attachments.is_image, item.body.attachments)):
                break  # only a turn's prompt can carry images
            prompt = Prompt([await self._composer.own_message(run, item)])
            screened = await self._screen(run, prompt)
            if screened.passed is None:
                verdict = screened.blocked[prompt.messages[0]]
                run.added += blocked_exchange(verdict)
                commit = self._store.commit()
                mark_blocked(commit, item.account_id, item.events())
                await self._dispatcher.notify(item.ctx, notice_of(verdict), commit)
                run.session.take_waiting()
                await item.finish(commit, outcome_of(verdict)).apply()
            elif screened.passed.tools != run.tools:
                break  # it may have fewer tools than this turn, so it gets a turn of its own
            else:
                joined.append(_join(run, item, prompt, screened.passed.prompt))
        return joined

    async def _screen(self, run: RunState, prompt: Prompt) -> Screened:
        ask = PromptGuard(run).ask
        if attachments.need_transcription(attachments.of(prompt), run.agents.voice):
            early = await screen(prompt, ask)
            if early.passed is None:
                return early
        await self._composer.read_attachments(run, prompt)
        return await screen(prompt, ask)


def _join(run: RunState, item: Item, prompt: Prompt, as_passed: str) -> Message:
    run.session.take_waiting()
    run.join(item)
    run.steered += (prompt.render().body,)
    message = Message("user", as_passed, run.ctx.sender_id)
    run.added.append(message)
    return message

"""Passing a prompt through `before_agent_run`, so that a block costs only the piece that caused it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from chatspan.core.plugins.runner import Verdict
from chatspan.sdk import AgentRun, Block

from .prompt import OwnMessage, Piece, Prompt

MAX_PASSES_FOR_OTHERS = 10
"""Enough to find one offender among 32 pieces. Those that are still undecided after it wait for the next turn."""

Guards = Callable[[str], Awaitable[tuple[AgentRun, Verdict | None]]]
"""One pass of all the handlers over a prompt's text."""


@dataclass
class Screened:
    passed: AgentRun | None = None
    """The run as the guards left it in their last pass. It is unset if none of the asker's messages passed."""
    blocked: dict[OwnMessage | Piece, Verdict] = field(default_factory=dict)


async def screen(prompt: Prompt, guards: Guards) -> Screened:
    """Add what the guards refuse to `prompt.left_out`. A prompt that they accept takes a single pass."""
    passed, verdict = await guards(prompt.render().whole)
    if verdict is None:
        return Screened(passed)
    return await _Search(prompt, guards).run(verdict)


async def body_as_passed(prompt: Prompt, passed: AgentRun, guards: Guards) -> tuple[str | None, Screened]:
    """The prompt for the history: with the guards' changes, and without the added context.

    If they have changed both, the two cannot be told apart, so they are asked about the body alone. They then get the
    whole once more, since their last pass must be over what is sent.
    """
    rendered = prompt.render()
    if (body := rendered.body_of(passed.prompt)) is not None:
        return body, Screened(passed)
    alone, verdict = await guards(rendered.body)
    return None if verdict else alone.prompt, await screen(prompt, guards)


def _if_repeatable(verdict: Verdict) -> Verdict | None:
    """A block of the whole points to the part that is left. A guard's failure may just have been a passing one."""
    return verdict if isinstance(verdict.result, Block) else None


class _Search:
    """Starts from an empty prompt, and puts pieces back by halves: first the asker's own, then the others'."""

    def __init__(self, prompt: Prompt, guards: Guards) -> None:
        self._prompt = prompt
        self._guards = guards
        self._result = Screened()
        self._passes_left = 0

    async def run(self, verdict: Verdict) -> Screened:
        prompt, result = self._prompt, self._result
        own, others = prompt.own(), prompt.others()
        prompt.left_out.update(own, others)

        # Every message of the asker's gets a decision, at the cost of under two passes each.
        self._passes_left = 2 * len(own)
        await self._put_back(own, None if others else verdict)
        if not prompt.own():
            return result

        quotes_of_blocked = {message.quote for message in own if message in result.blocked}
        others = [piece for piece in others if piece not in quotes_of_blocked]
        self._passes_left = MAX_PASSES_FOR_OTHERS
        await self._put_back(others, None if result.blocked else _if_repeatable(verdict))

        if result.passed is None:  # the last pass was a refusal, or was spared
            passed, last_verdict = await self._guards(prompt.render().whole)
            if last_verdict:
                result.blocked |= dict.fromkeys(prompt.own(), last_verdict)
                prompt.left_out.update(own)
            else:
                result.passed = passed
        return result

    async def _put_back(self, pieces: Sequence[OwnMessage | Piece], known: Verdict | None) -> bool:
        """Say whether all of them passed. `known` is the verdict on putting them all back, if there is one already."""
        if not pieces:
            return True
        verdict = known
        if verdict is None:
            if self._passes_left <= 0:
                return False
            verdict = await self._try(pieces)
            if verdict is None:
                return True
        # A guard that fails on the asker's own words is not asked again for each: it may take its whole budget.
        has_failed = isinstance(pieces[0], OwnMessage) and not isinstance(verdict.result, Block)
        if len(pieces) == 1 or has_failed:
            self._result.blocked |= dict.fromkeys(pieces, verdict)
        else:
            middle = len(pieces) // 2
            first_half_passed = await self._put_back(pieces[:middle], None)
            await self._put_back(pieces[middle:], _if_repeatable(verdict) if first_half_passed else None)
        return False

    async def _try(self, pieces: Sequence[OwnMessage | Piece]) -> Verdict | None:
        self._passes_left -= 1
        self._prompt.left_out.difference_update(pieces)
        passed, verdict = await self._guards(self._prompt.render().whole)
        self._result.passed = None if verdict else passed
        if verdict:
            self._prompt.left_out.update(pieces)
        return verdict

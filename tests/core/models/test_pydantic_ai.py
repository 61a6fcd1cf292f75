import asyncio
import json

import pytest
from pydantic import BaseModel

from chatspan.sdk import Attachment, Block, Context, Plugin, RequireApproval, SettingsError, hooks
from chatspan.testing.harness import Harness

ai = pytest.importorskip("pydantic_ai")

from pydantic_ai.models.function import DeltaToolCall, FunctionModel  # noqa: E402

from chatspan.core.agent.pydantic_ai import from_pydantic_ai  # noqa: E402


class Script:
    """A pydantic-ai model. An answer is a list of text chunks and (tool, params) pairs; then it echoes."""

    def __init__(self, *answers):
        self.answers, self.requests = list(answers), []
        self.model = FunctionModel(self.whole, stream_function=self.stream)

    def next(self, messages):
        self.requests.append(messages)
        return self.answers.pop(0) if self.answers else [" | ".join(str(p.content) for p in messages[-1].parts)]

    async def whole(self, messages, info):
        pieces = self.next(messages)
        return ai.ModelResponse([ai.TextPart(p) if isinstance(p, str) else ai.ToolCallPart(*p) for p in pieces])

    async def stream(self, messages, info):
        for index, piece in enumerate(self.next(messages)):
            yield piece if isinstance(piece, str) else {index: DeltaToolCall(piece[0], json.dumps(piece[1]))}


class Payment(BaseModel):
    amount: int
    to: str = "shop"


def bank(script, paid):
    agent = ai.Agent(script.model, deps_type=Context)

    @agent.tool
    async def pay(run: ai.RunContext[Context], payment: Payment) -> str:
        paid.append((run.deps.sender_id, payment.amount))
        return f"paid {payment.amount}"

    return from_pydantic_ai(agent)


async def test_history_images_and_both_system_prompts_reach_the_model():
    script = Script(["Hel", "lo."], ["Ada."])
    agent = from_pydantic_ai(ai.Agent(script.model, system_prompt="Own orders."))
    async with Harness(agent=agent, config={"agents": {"default": {"system_prompt": "Be brief."}}}) as bot:
        assert await bot.say("I am Ada.") == ["Hello."]
        assert await bot.say("Who am I?", attachments=(Attachment("image", data=b"jpeg"),)) == ["Ada."]
    *earlier, prompt = [part.content for message in script.requests[1] for part in message.parts]
    assert earlier == ["Own orders.", "I am Ada.", "Hello."]
    assert "Who am I?" in prompt[0] and prompt[1].data == b"jpeg"
    assert script.requests[1][-1].instructions == "Be brief."


async def test_its_own_tools_and_the_gateways_each_pass_the_hooks_once():
    plugin, paid = Plugin("limits"), []

    @plugin.tool
    async def balance(ctx: Context) -> str:
        return f"{ctx.sender_id} has 9"

    @plugin.on(hooks.before_tool_call)
    async def cap(event, ctx):
        match event.params.get("amount"):
            case 500:
                return event.replace(params={"amount": "50"})
            case 666:
                return Block("odd", "Not that.")
            case 7:
                return event.replace(params={"amount": "seven"})

    calls = [("balance", {}), *(("pay", {"amount": amount}) for amount in ("500", 666, 7))]
    async with Harness(plugin, agent=bank(Script(["Wait.", *calls]), paid)) as bot:
        [reply] = await bot.say("pay")
        assert reply.startswith("Wait.\n\nuser has 9 | paid 50 | Not that. | Wrong parameters. amount")
        assert paid == [("user", 50)]
        for hook in (hooks.before_tool_call, hooks.after_tool_call):
            assert sorted(each.event.tool_name for each in bot.fired(hook)) == ["balance", "pay", "pay", "pay"]


async def test_its_own_tool_waits_for_approval():
    plugin, paid = Plugin("ask"), []

    @plugin.on(hooks.before_tool_call)
    async def ask(event, ctx):
        return RequireApproval("Pay?")

    async with Harness(plugin, agent=bank(Script([("pay", {"amount": 5})]), paid)) as bot:
        await bot.say("pay", "owner")
        assert paid == []
        assert "paid 5" in await bot.press("Allow once", "owner")


async def test_text_that_a_validator_refuses_is_never_sent():
    agent = ai.Agent(Script(["Darn."], ["Dear me."]).model)

    @agent.output_validator
    def polite(text: str) -> str:
        if "Darn" in text:
            raise ai.ModelRetry("Be polite.")
        return text.upper()

    async with Harness(agent=from_pydantic_ai(agent)) as bot:
        assert await bot.say("hi") == ["DEAR ME."]


async def test_text_is_streamed_and_stop_ends_the_run():
    ended = asyncio.Event()

    async def endless(messages, info):
        try:
            yield "First words"
            await asyncio.Event().wait()
        finally:
            ended.set()

    inner, chunks = from_pydantic_ai(ai.Agent(FunctionModel(stream_function=endless))), asyncio.Queue()

    async def agent(turn):
        async for chunk in inner(turn):
            chunks.put_nowait(chunk)
            yield chunk

    async with Harness(agent=agent) as bot:
        await bot.put("go")
        assert await chunks.get() == "First words"
        await bot.say("/stop")
        await ended.wait()


def test_an_output_function_is_refused_since_no_hook_would_see_it():
    def refund(amount: int) -> str:
        return "refunded"

    marked = (ai.ToolOutput(refund), ai.NativeOutput([Payment, refund]), ai.PromptedOutput(refund))
    for output in (refund, [str, refund], *marked):
        with pytest.raises(SettingsError, match=r'"refund".*make it a tool'):
            from_pydantic_ai(ai.Agent(Script().model, output_type=output))
    for output in (Payment, [str, ai.ToolOutput(Payment)], list[int], Payment | None):
        assert from_pydantic_ai(ai.Agent(Script().model, output_type=output))

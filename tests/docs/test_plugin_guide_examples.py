from pathlib import Path

from chatspan.sdk import Plugin
from chatspan.testing import ToolUse
from support.gateway import chatspan, stored_text

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"
KEY = "sk-0123456789abcdefghij"


def loading(name, **table):
    return {"plugins": {name: {"path": str(EXAMPLES / f"{name}.py"), **table}}}


async def test_a_refund_is_made_asked_for_or_refused_by_its_size(harness):
    bot = await harness(config=loading("refunds"))
    bot.model.script(ToolUse("refund", {"order": "A7", "amount": 20}))
    assert await bot.say("refund") == ["Refunded 20.00 of order A7."]
    bot.model.script(ToolUse("refund", {"order": "A7", "amount": 5000}))
    assert await bot.say("refund") == ["A refund this large cannot be made in a chat."]
    bot.model.script(ToolUse("refund", {"order": "A7", "amount": 200}))
    assert "Make this refund?" in (await bot.say("refund", chat="shop"))[0]
    assert await bot.press("Allow once", chat="shop") == ["Only an approver can decide that."]
    assert "Refunded 200.00 of order A7." in await bot.press("Allow once", "owner", "shop")


async def test_the_redactor_masks_replies_tool_results_and_the_history(harness):
    vault = Plugin("vault")

    @vault.tool
    async def look() -> str:
        return f"found {KEY}"

    bot = await harness(vault, config=loading("redactor"))
    bot.model.script(ToolUse("look"), f"It is {KEY}.")
    assert await bot.say("Look.") == ["It is (redacted)."]
    assert bot.model.requests[1].prompt == "found (redacted)"
    await bot.say(f"Mine is {KEY}")
    await bot.say("Again?")
    assert KEY not in str(bot.model.requests[-1]) + stored_text(bot.gateway.runtime.store.path)


async def test_the_memory_outlasts_a_restart_and_stays_in_its_chat(harness):
    bot = await harness(config=loading("memory"))
    bot.model.script([ToolUse("remember", {"fact": fact}) for fact in ("Likes tea.", "Has a cat.")], "Fine.")
    await bot.say("Keep that in mind.")
    await bot.restart()
    (reply,) = await bot.say("Well?")
    assert "Likes tea." in reply and "Has a cat." in reply
    assert await bot.say("Well?", sender="someone-else") == ["Well?"]
    await bot.say("/forget")
    assert await bot.say("Well?") == ["Well?"]


async def test_the_router_sends_only_hard_prompts_to_the_stronger_model(harness):
    table = {"config": {"model": "strong"}, "hooks": {"allow_conversation_access": True}}
    bot = await harness(config=loading("router", **table))
    for prompt in ("Hello.", "Fix ```x = ```", "Thanks."):
        await bot.say(prompt)
    assert [request["model"] for request in bot.model.requests] == ["test-model", "strong", "test-model"]


async def test_the_folder_runs_as_a_bot_with_its_own_agent():
    code, out, _ = await chatspan(EXAMPLES, "run", stdin="refund 20 of order A7\nrefund 5000 of order A7\n")
    assert code == 0
    assert out.splitlines() == [
        "Welcome. Refunded 20.00 of order A7.",
        "That did not work: A refund this large cannot be made in a chat.",
    ]

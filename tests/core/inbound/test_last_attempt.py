"""An event's fifth attempt runs alone, but no wait for an approver may hold up the other chats."""

import pytest

from chatspan.core.admin import approvals
from chatspan.core.agent.approvals import decide
from chatspan.sdk import hooks
from chatspan.testing.harness import Harness
from chatspan.testing.model import Held, ToolUse
from support.gateway import rows
from support.plugins import bank

ATTEMPT = "SELECT attempt FROM inbox WHERE chat_id = 'owner'"


@pytest.fixture
async def bot(tmp_path):
    async with Harness(bank(), store=tmp_path / "db") as bot:
        yield bot


async def recover(bot, chat_id):
    """Answer a chat's only message again, as if the gateway had died four times while handling it."""
    store = bot.gateway.runtime.store
    commit = store.commit().add(
        "UPDATE inbox SET state = 'open', holder = 'dead', attempt = 4, body = ? WHERE chat_id = ?",
        f'{{"message_id":"1","content":"hi","sender":{{"id":"{chat_id}"}},'
        f'"chat":{{"id":"{chat_id}","kind":"direct"}}}}'.encode(),
        chat_id,
    )
    store.announce(commit, "inbox")
    await commit.apply()


async def shown(bot, text):
    await bot.gateway.runtime.until(lambda: any(text in reply for reply in bot.replies))


async def allow(bot):
    store = bot.gateway.runtime.store
    (approval,) = await approvals.pending(store)
    await decide(store, approval.id, "allow-once", "the test")


async def test_it_does_not_wait_for_anothers_approval_and_the_approved_tool_waits_for_it(bot):
    await bot.say("hello", "ann")
    bot.model.script(ToolUse("pay"), held := Held("at last"))
    await bot.say("pay", "owner")
    await recover(bot, "ann")
    await held.reached.wait()

    await allow(bot)
    await bot.put("meanwhile", "bob")
    for _ in range(20):  # more commits than the tool would need
        await bot.gateway.runtime.store.query("SELECT 1")
    assert not bot.fired(hooks.after_tool_call) and len(bot.model.requests) == 3
    held.release()
    await bot.settled()
    assert bot.replies[2] == "at last" and set(bot.replies[3:]) == {"paid", "meanwhile"}


async def test_its_own_wait_for_an_approver_holds_up_nobody_and_does_not_count(bot, tmp_path):
    await bot.say("hello", "owner")
    bot.model.script(ToolUse("pay"))
    await recover(bot, "owner")
    await shown(bot, "Pay?")

    await bot.put("meanwhile", "bob")
    await shown(bot, "meanwhile")
    assert rows(tmp_path / "db", ATTEMPT) == [(4,)]

    bot.model.script(held := Held("done"))
    await allow(bot)
    await held.reached.wait()
    assert rows(tmp_path / "db", ATTEMPT) == [(5,)]
    held.release()
    await bot.settled()
    assert bot.replies[-1] == "done"

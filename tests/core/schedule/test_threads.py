"""A subagent's thread, on the real bridges."""

from chatspan.bridges.discord import Discord
from chatspan.bridges.telegram import Telegram
from chatspan.testing.discord import FakeDiscord
from chatspan.testing.telegram import FakeTelegram
from support.gateway import running

OPEN = {"owners": [42], "group_policy": "open", "require_mention": False, "rate_limit": False}
FORUM = -1001234567890


async def agent(turn):
    if "Delegate" in turn.prompt:
        await turn.ctx.spawn_subagent("Research", thread=True)
        return None
    return "The result" if turn.ctx.trigger == "subagent" else f"I said: {turn.messages[-1].content}"


async def test_a_discord_thread(tmp_path, sent):
    async with FakeDiscord() as dc:
        chat = dc.add_channel()
        async with running(tmp_path, Discord(**dc.channel_settings() | OPEN), agent=agent, plugins=[sent.plugin]):
            await dc.connected()
            await dc.say("Delegate", chat=chat)
            await sent.reach()
            await dc.say("Again?", chat=sent[0].to.thread_id)
            assert await dc.replies(sent[0].to.thread_id, 2) == ["The result", "I said: The result"]
        assert dc.texts(chat) == []


async def test_a_telegram_topic(tmp_path, sent):
    async with FakeTelegram() as tg:
        async with running(tmp_path, Telegram(**tg.channel_settings() | OPEN), agent=agent, plugins=[sent.plugin]):
            await tg.say("Delegate", chat=FORUM, thread=7)
            await sent.reach()
            await tg.say("Again?", chat=FORUM, thread=(topic := sent[0].to.thread_id))
            assert await tg.replies(FORUM, 2) == ["The result", "I said: The result"]
        assert topic != "7" and [message.thread for message in tg.messages(FORUM)] == [topic, topic]

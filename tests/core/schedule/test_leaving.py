"""A job whose maker leaves the chat, on the real bridges."""

import asyncio

from chatspan.bridges.discord import Discord
from chatspan.bridges.telegram import Telegram
from chatspan.sdk import Job, Plugin, Schedule, hooks
from chatspan.testing.discord import FakeDiscord
from chatspan.testing.telegram import FakeTelegram
from support.gateway import running

OPEN = {"owners": [42], "group_policy": "open", "require_mention": False, "rate_limit": False}


async def agent(turn):
    maker = turn.ctx.sender.id
    await turn.ctx.cron.add(Job(id=maker, schedule=Schedule(every_seconds=3600), message=f"From {maker}"))
    return "Added."


async def check_that_only_the_job_of_who_stays_runs(tmp_path, fake, channel, chat):
    plugin, contexts, finished = Plugin("watch"), [], asyncio.Queue()

    @plugin.on(hooks.gateway_start)
    async def started(event, ctx):
        contexts.append(ctx)

    @plugin.on(hooks.cron_changed)
    async def changed(event, ctx):
        if event.action == "finished":
            finished.put_nowait(event.job)

    async with running(tmp_path, channel, agent=agent, plugins=[plugin]):
        if isinstance(fake, FakeDiscord):
            await fake.connected()
        for count, user in enumerate((101, 102), 1):
            await fake.say("Every hour", user=user, chat=chat)
            await fake.replies(chat, count)
        fake.leave(chat, 102)
        for id, error in (("101", None), ("102", "its maker has lost access")):
            await contexts[0].cron.run(id)
            job = await asyncio.wait_for(finished.get(), 20)
            assert (job.id, job.enabled, job.state.last_error) == (id, not error, error)
    assert fake.texts(chat) == ["Added.", "Added.", "From 101"]


async def test_on_discord(tmp_path):
    async with FakeDiscord() as dc:
        channel = Discord(**dc.channel_settings() | OPEN)
        await check_that_only_the_job_of_who_stays_runs(tmp_path, dc, channel, dc.add_channel())


async def test_on_telegram(tmp_path):
    async with FakeTelegram() as tg:
        channel = Telegram(**tg.channel_settings() | OPEN)
        await check_that_only_the_job_of_who_stays_runs(tmp_path, tg, channel, -1001234567890)

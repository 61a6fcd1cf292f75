"""The same streamed reply, proactive send and scheduled run arrive on every adapter."""

import asyncio
import socket
from contextlib import AsyncExitStack

import pytest

from chatspan.sdk import Job, Schedule
from support import drivers
from support.gateway import running

WORDS = [f"word{number}" for number in range(700)]


@pytest.mark.parametrize("platform", ["Telegram", "Discord", "Terminal", "Webhook", "Irc"])
async def test_a_stream_a_proactive_send_and_a_scheduled_run_arrive(platform, tmp_path, monkeypatch):
    extra = {"Terminal": [monkeypatch], "Irc": [tmp_path]}.get(platform, [])
    driver = getattr(drivers, f"{platform}Driver")(*extra)
    contexts = asyncio.Queue()

    async def agent(turn):
        contexts.put_nowait(turn.ctx)
        for word in WORDS if turn.ctx.sender else ["scheduled"]:
            yield f"{word} "

    async def shows(words):
        async with asyncio.timeout(20):
            while " ".join(await driver.shown()).split() != words:
                await asyncio.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    async with AsyncExitStack() as driver.cleanup:
        driver.gateway_url = f"http://127.0.0.1:{port}"
        await driver.start()
        channel = driver.channel()
        channel.settings = channel.settings.model_copy(update={"dm_policy": "open", "rate_limit": False})
        async with running(tmp_path, channel, agent=agent, http={"port": port}) as gateway:
            await driver.ready()
            await driver.say("hello")
            ctx = await contexts.get()
            await shows(WORDS)
            await gateway.send(ctx.address, "proactive")
            await shows([*WORDS, "proactive"])
            job = await ctx.cron.add(Job(schedule=Schedule(every_seconds=3600), prompt="report", to=ctx.address))
            await ctx.cron.run(job.id)
            await shows([*WORDS, "proactive", "scheduled"])

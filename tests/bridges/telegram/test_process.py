"""The bot as a process of its own."""

import asyncio
import re
import signal
import sys
from pathlib import Path

from chatspan.testing.model import FakeModel, Held
from support.gateway import Child, clean_environment, model_tables, write_config

EXAMPLE = Path(__file__).parents[3] / "examples" / "telegram_bot.py"


async def test_after_kill_9_every_message_is_answered_in_order(tg, tmp_path):
    async with FakeModel() as model:
        telegram = tg.channel_settings() | {"owners": [42], "rate_limit": False}
        write_config(tmp_path, channels={"telegram": telegram}, **model_tables(model, queue="followup"))
        model.script(Held("never"))
        async with Child(tmp_path) as child:
            await tg.say("in the turn")
            await model.until(lambda: model.requests)
            await tg.say("waiting")
            await tg.until(lambda: not tg.updates.pending)
            await child.stop(signal.SIGKILL)

        await tg.say("while down")
        model.script("stored, not sent")
        tg.fail("sendMessage", "stall")
        async with Child(tmp_path) as child:
            await tg.until(lambda: tg.calls("sendMessage"))
            await child.stop(signal.SIGKILL)

        async with Child(tmp_path) as child:
            first, second, third = await tg.replies(42, 3)
            assert await child.stop() == 0
    assert (first, "waiting" in second, "while down" in third) == ("stored, not sent", True, True)
    assert len(tg.texts(42)) == 3


async def test_the_example_makes_an_owner_and_answers(tg, tmp_path):
    env = clean_environment(TELEGRAM_BOT_TOKEN=tg.token, TELEGRAM_API_URL=tg.url)
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, EXAMPLE, cwd=tmp_path, env=env, stderr=pipe)
    try:
        await process.stderr.readuntil(b"one-time code")
        code = re.search(r"\w+$", (await process.stderr.readline()).decode())[0]
        await tg.say(f"/start {code}")
        await tg.replies(42)
        await tg.say("guten Tag", user={"id": 42, "language_code": "de"})
        assert (await tg.replies(42, 2))[1] == "Hallo! You said: guten Tag"
    finally:
        process.kill()
        await process.wait()

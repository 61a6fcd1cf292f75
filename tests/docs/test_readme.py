import asyncio
import re
import sys

from chatspan.testing.telegram import FakeTelegram
from support.gateway import clean_environment
from support.installs import ROOT


async def test_the_short_bot_is_claimed_and_answers(tmp_path):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    async with FakeTelegram() as telegram:
        assert source.count("Telegram(") == 1
        (tmp_path / "bot.py").write_text(source.replace("Telegram(", f"Telegram(api_url={telegram.url!r}, "))
        environment = clean_environment(TELEGRAM_BOT_TOKEN=telegram.token)
        bot = await asyncio.create_subprocess_exec(
            sys.executable, "bot.py", cwd=tmp_path, env=environment, stderr=asyncio.subprocess.PIPE
        )
        try:
            await bot.stderr.readuntil(b"direct message: ")
            await telegram.say((await bot.stderr.readline()).decode())
            await telegram.replies(42)
            await telegram.say("hello there")
            assert (await telegram.replies(42, 2))[1] == "That was 2 words."
        finally:
            bot.terminate()
            await bot.communicate()
    assert bot.returncode == 0

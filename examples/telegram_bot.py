"""A Telegram bot around your own agent. Run it with TELEGRAM_BOT_TOKEN set.

On the first start it prints a code. Send that to the bot to become its owner.
"""

import os
from collections.abc import AsyncIterator

from chatspan.bridges.telegram import Telegram, TelegramSender
from chatspan.core import Gateway
from chatspan.sdk import Turn


async def agent(turn: Turn) -> AsyncIterator[str]:
    sender = TelegramSender.of(turn.ctx.sender)
    yield "Hallo! " if sender and sender.language == "de" else "Hello! "
    yield f"You said: **{turn.prompt}**"


if __name__ == "__main__":
    telegram = Telegram(
        token=os.environ.get("TELEGRAM_BOT_TOKEN", ""),
        api_url=os.environ.get("TELEGRAM_API_URL", "https://api.telegram.org"),
    )
    Gateway(agent=agent, channels=[telegram]).run()

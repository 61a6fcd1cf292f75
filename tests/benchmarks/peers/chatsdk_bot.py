import asyncio

import uvloop
from chat_sdk import Chat, ChatConfig, MemoryStateAdapter
from chat_sdk.adapters.telegram import TelegramAdapter
from chat_sdk.adapters.telegram.types import TelegramAdapterConfig
from chat_sdk.logger import ConsoleLogger
from common import SETTINGS, ask, model_session


class WithoutTyping(TelegramAdapter):
    def _start_typing_for_private_message(self, *arguments):
        """It has no setting for this."""


async def main():
    model, quiet = model_session(), ConsoleLogger("error")
    settings = TelegramAdapterConfig(
        api_base_url=SETTINGS["api_url"], bot_token=SETTINGS["token"], mode="polling", logger=quiet
    )
    adapters = {"telegram": WithoutTyping(settings)}
    chat = Chat(ChatConfig(adapters, MemoryStateAdapter(), "bot", concurrency="concurrent", logger=quiet))

    @chat.on_direct_message
    async def answer(thread, message, *rest):
        await thread.post(await ask(model, message.text))

    await chat.initialize()
    await asyncio.Event().wait()


uvloop.run(main())

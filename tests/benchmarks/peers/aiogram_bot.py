import uvloop
from aiogram import Bot, Dispatcher
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from common import SETTINGS, ask, model_session


async def main():
    dispatcher, model = Dispatcher(), model_session()

    @dispatcher.message()
    async def answer(message):
        await message.answer(await ask(model, message.text))

    session = AiohttpSession(api=TelegramAPIServer.from_base(SETTINGS["api_url"]))
    await dispatcher.start_polling(Bot(SETTINGS["token"], session=session))


uvloop.run(main())

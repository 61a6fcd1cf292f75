"""No framework and no store: only the two requests that every bot must make for a message."""

import asyncio

import aiohttp
import uvloop
from common import SETTINGS, ask, model_session


async def main():
    base, offset, running = f"{SETTINGS['api_url']}/bot{SETTINGS['token']}", 0, set()
    model, telegram = model_session(), aiohttp.ClientSession()

    async def call(method, **params):
        async with telegram.post(f"{base}/{method}", json=params) as response:
            return (await response.json())["result"]

    async def answer(message):
        await call("sendMessage", chat_id=message["chat"]["id"], text=await ask(model, message["text"]))

    while True:
        for update in await call("getUpdates", offset=offset, timeout=30):
            offset = update["update_id"] + 1
            running.add(task := asyncio.create_task(answer(update["message"])))
            task.add_done_callback(running.discard)


uvloop.run(main())

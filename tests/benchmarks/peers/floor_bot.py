"""No framework and no store: only the two requests that every bot must make for a message, made cheaply."""

import asyncio
import gc

import aiohttp
import msgspec
import uvloop
from common import MODEL_URL, SETTINGS, request, text_in


def session(connections):
    """A burst queues for a connection, which costs less than opening one for each message."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=connections),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        headers={"Content-Type": "application/json"},
    )


async def post(http, url, body):
    async with http.post(url, data=msgspec.json.encode(body)) as response:
        return await response.read()


async def main():
    base, offset, running = f"{SETTINGS['api_url']}/bot{SETTINGS['token']}", 0, set()
    model, sends, polls = session(200), session(100), session(1)

    async def answer(message):
        lines = (await post(model, MODEL_URL, request(message["text"]))).decode().splitlines()
        reply = {"chat_id": message["chat"]["id"], "text": "".join(map(text_in, lines))}
        await post(sends, f"{base}/sendMessage", reply)

    while True:
        updates = await post(polls, f"{base}/getUpdates", {"offset": offset, "timeout": 30})
        for update in msgspec.json.decode(updates)["result"]:
            offset = update["update_id"] + 1
            running.add(task := asyncio.create_task(answer(update["message"])))
            task.add_done_callback(running.discard)


gc.set_threshold(200_000)
uvloop.run(main())

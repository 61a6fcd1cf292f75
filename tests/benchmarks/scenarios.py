"""What each kind of traffic costs, at a usual size and at ten times that: `python tests/benchmarks/scenarios.py`."""

import asyncio
import json
import socket
import sqlite3
import sys
from contextlib import asynccontextmanager, closing
from statistics import median

import aiohttp
from aiohttp import web
from bots import PLAIN, Chatspan, run, started

from chatspan.bridges.webhook import sign
from chatspan.testing.model import ToolUse

RUNS = 3
SECTION = """## Step {n}

Some **bold** advice with a [link](https://example.org/{n}), `code` and an emoji 🙂, to fill a line or so of prose.

- one point
- another, *with emphasis*

```python
print({n})
```

"""
TOOL = "from chatspan.sdk import Plugin\nplugin = Plugin('t')\n@plugin.tool\nasync def add(n: int) -> int: return n + 1"
UNTRACED = """from chatspan.core.base.trace import Trace
Trace.add = lambda *step: None
import chatspan.__main__"""


async def cpu_ms(running, messages, chats=None, say=None):
    """CPU per message until the store has nothing unfinished, however many sends that takes."""
    with closing(sqlite3.connect(running.folder / "chatspan.db")) as db:

        def count(sql):
            return db.execute(f"SELECT count(*) FROM {sql}").fetchone()[0]

        goal, began = count("inbox") + messages, running.cpu_seconds()
        for number in range(messages):
            await (say or running.say)(number, 1000 + number % (chats or messages))
        while count("inbox") < goal or count("inbox WHERE state <> 'done'") or count("outbox WHERE state <> 'done'"):
            assert not count("inbox WHERE state = 'dead'") + count("outbox WHERE state = 'dead'")
            await asyncio.sleep(0.05)
        assert not count("inbox WHERE outcome NOT IN ('answered', 'no mention')")
    return (running.cpu_seconds() - began) / messages * 1000


async def plain(size):
    """Short replies (messages)"""
    async with started(Chatspan()) as running:
        return await cpu_ms(running, size, size // 4)


async def untraced(size):
    """The same with tracing patched out (messages)"""
    async with started(Chatspan(launcher=("-c", UNTRACED))) as running:
        return await cpu_ms(running, size, size // 4)


async def own_agent(size):
    """Your own agent, with no model call (messages)"""
    files = {"mine.py": "async def agent(turn): return turn.prompt"}
    async with started(Chatspan(agent={"entry": "mine.py:agent"}, files=files)) as running:
        return await cpu_ms(running, size, size // 4)


async def defaults(size):
    """Typing, previews and pacing on, with a two-second stream (chats)"""

    async def pause(request):
        await asyncio.sleep(0.1)
        return "a few more words "

    async with started(Chatspan(channel={})) as running:
        running.model.answer = lambda request: [b": open\n\n", pause] * 20
        return await cpu_ms(running, size)


async def chunks(size):
    """A streamed reply (chunks)"""
    async with started(Chatspan(channel=PLAIN | {"streaming": True})) as running:
        running.model.answer = lambda request: ["word "] * size
        return await cpu_ms(running, 20)


async def trickle(size):
    """The same with each chunk in a packet of its own (chunks)"""

    async def pause(request):
        await asyncio.sleep(0.002)
        return "word "

    async with started(Chatspan(channel=PLAIN | {"streaming": True})) as running:
        running.model.answer = lambda request: [b"\n", pause] * size
        return await cpu_ms(running, 20)


async def markdown(size):
    """A Markdown reply (KB)"""
    text = "".join(SECTION.format(n=n) for n in range(size * 1000 // len(SECTION)))
    async with started(Chatspan()) as running:
        running.model.answer = lambda request: text
        return await cpu_ms(running, 50)


async def history(size):
    """A turn in one session with an 8,000-token context (messages stored before)"""
    async with started(Chatspan(agent={"model": "fake-model", "context_tokens": 8000})) as running:
        running.model.answer = lambda request: "A short answer of a dozen words, more or less, and no more."
        for _ in range(size // 500):
            await cpu_ms(running, 250, 1)
        return await cpu_ms(running, 400, 1)


async def context(size, limits=None):
    """A turn whose whole history fits the context (messages in it)"""
    async with started(Chatspan(tables={"limits": limits or {}})) as running:
        running.model.answer = lambda request: "A short answer of a dozen words, more or less, and no more."
        for _ in range(size // 300):
            await cpu_ms(running, 150, 1)
        return median([await cpu_ms(running, 1) for _ in range(20)])


async def cold_context(size):
    """The same when it must be read from the store (messages in it)"""
    return await context(size, {"cached_history_mb": 0.001})


async def tools(size):
    """A turn with tools (calls)"""
    async with started(Chatspan(tables={"plugins": {"t": {"path": "t.py"}}}, files={"t.py": TOOL})) as running:
        calls = [ToolUse("add", {"n": n}) for n in range(size)]
        running.model.answer = lambda request: calls if request["messages"][-1]["role"] == "user" else "done"
        return await cpu_ms(running, 300)


async def photos(size):
    """A photo for the model (KB)"""
    async with started(Chatspan()) as running:
        photo = [running.fake.file(bytes(size * 1000), width=800, height=600)]
        running.model.answer = lambda request: "a photo"
        return await cpu_ms(running, 50, say=lambda _, user: running.fake.say("look", user=user, photo=photo))


async def chatter(size):
    """Group messages that are not for the bot (messages)"""
    async with started(Chatspan()) as running:

        async def say(number, user):
            await running.fake.say(f"remark {number}", user=user, chat=-1001000 - number % 50)

        return await cpu_ms(running, size, say=say)


async def webhook(size):
    """The webhook bridge (messages)"""
    secret, at_once = "a secret of enough length", asyncio.Semaphore(50)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    async with reply_sink() as reply_url, aiohttp.ClientSession() as http, asyncio.TaskGroup() as posts:
        table = {"secret": secret, "reply_url": reply_url, "dm_policy": "open", "messages_per_minute": 0}

        async def post(number, user):
            event = {"message_id": number, "sender": {"id": user}, "chat": {"id": user, "kind": "direct"}}
            body = json.dumps(event | {"content": "hello"}).encode()
            headers = sign(secret, str(number), body)
            async with at_once, http.post(f"http://127.0.0.1:{port}/webhook", data=body, headers=headers) as answer:
                assert answer.status == 202

        async def say(number, user):
            posts.create_task(post(number, user))

        async with started(Chatspan(tables={"http": {"port": port}}, channels={"webhook": table})) as running:
            return await cpu_ms(running, size, size // 4, say)


@asynccontextmanager
async def reply_sink():
    async def take(request):
        await request.read()
        return web.Response(status=204)

    runner = web.ServerRunner(web.Server(take, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
    await runner.cleanup()


SCENARIOS = {
    plain: 1000, untraced: 1000, own_agent: 1000, defaults: 15, chunks: 2000, trickle: 200, markdown: 10,
    history: 1000, context: 300, cold_context: 300, tools: 1, photos: 200, chatter: 1000, webhook: 500,
}  # fmt: skip


async def main():
    print("| Traffic (what the size counts) | Size | CPU ms a message | Ten times the size |\n|---|--:|--:|--:|")
    for scenario, size in SCENARIOS.items():
        if scenario.__name__ in (sys.argv[1:] or [scenario.__name__]):
            usual, large = [median([await scenario(size * times) for _ in range(RUNS)]) for times in (1, 10)]
            print(f"| {scenario.__doc__} | {size:,} | {usual:.2f} | {large:.2f} |", flush=True)


if __name__ == "__main__":
    run(main())

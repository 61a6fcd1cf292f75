import asyncio
import base64
from contextlib import suppress
from itertools import count

import aiohttp
from aiohttp import web

from chatspan.testing.conformance import Driver, Extras
from support.webhook import Peer, event


class WebhookDriver(Driver):
    async def start(self):
        self.peer = await self.cleanup.enter_async_context(Peer())
        self.ids, self.waiting = count(1), asyncio.Queue()
        self.cleanup.callback(asyncio.create_task(self.deliver()).cancel)

    async def deliver(self):
        """Post each event until it is accepted, as a caller should."""
        while body := await self.waiting.get():
            status = None
            while status not in (202, 409):
                with suppress(aiohttp.ClientError):
                    status, _ = await self.peer.post(f"{self.gateway_url}/webhook", body)
                await asyncio.sleep(0.005)

    def channel(self):
        return self.peer.channel()

    async def say(self, text, **fields):
        self.waiting.put_nowait(event(next(self.ids), text, **fields))

    async def say_in_group(self, text):
        await self.say(text, chat={"id": "team", "kind": "group"}, addressed=True)

    async def attach(self, data):
        await self.say("", attachments=[{"kind": "document", "data": base64.b64encode(data).decode()}])

    async def press(self, message_id, label):
        rows = next(reply["buttons"] for reply in self.peer.replies if reply["id"] == message_id)
        token = next(key["token"] for row in rows for key in row if key["label"] == label)
        await self.say(token, kind="action", event_id=next(self.ids))

    async def shown(self):
        return [reply["text"] for reply in self.peer.replies]

    async def extras(self):
        return Extras(files=[base64.b64decode(f["data"]) for reply in self.peer.replies for f in reply["files"]])

    async def refuse(self, how):
        busy = web.Response(status=429, headers={"Retry-After": "7"})
        self.peer.answers.append({"busy": busy, "forbidden": web.Response(status=403), "lost": "drop"}[how])

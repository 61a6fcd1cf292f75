"""The system at the other end of a webhook account."""

import asyncio
import json

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from chatspan.bridges.webhook import Webhook, sign, verify

SECRET = "a-secret-for-tests-only"


def event(message_id, content, **fields):
    return {
        "message_id": message_id,
        "sender": {"id": "42"},
        "chat": {"id": "ticket-1", "kind": "direct"},
        "content": content,
        **fields,
    }


class Peer:
    """Takes replies at `url`. Each of `answers` stands in for one 200: a response, or "drop"."""

    def __init__(self):
        self.replies, self.keys, self.answers = [], [], []
        self.arrived = asyncio.Queue()

    async def __aenter__(self):
        self.server = await RawTestServer(self._take).__aenter__()
        self.http = aiohttp.ClientSession()
        self.url = str(self.server.make_url("/replies?key=in-the-url"))
        return self

    async def __aexit__(self, *_):
        await self.http.close()
        await self.server.close()

    def channel(self, **settings):
        return Webhook(**{"secret": SECRET, "reply_url": self.url, **settings})

    async def post(self, url, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = sign(SECRET, "request", body) if headers is None else headers
        async with self.http.post(url, data=body, headers=headers) as response:
            return response.status, await response.text()

    async def _take(self, request):
        body = await request.clone(client_max_size=1 << 25).read()
        verify(SECRET, request.headers, body)
        self.keys.append(request.headers["Idempotency-Key"])
        answer = self.answers.pop(0) if self.answers else web.Response()
        if isinstance(answer, str):
            request.transport.abort()
            return web.Response()
        if answer.status == 200:
            self.replies.append(json.loads(body))
            self.arrived.put_nowait(self.replies[-1])
        return answer

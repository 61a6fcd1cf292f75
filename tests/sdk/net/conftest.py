import gzip
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from chatspan.sdk import net
from support.network import authority, environment

__all__ = ["authority", "environment"]


@pytest.fixture
async def server(environment):
    """A plain HTTP server. `requests` holds what reached it."""
    requests = []

    async def answer(request):
        requests.append(request)
        match request.path:
            case "/redirect":
                return web.Response(status=302, headers={"Location": request.query["to"]})
            case "/missing":
                return web.Response(status=404)
            case "/packed":
                return web.Response(body=gzip.compress(bytes(100_000)), headers={"Content-Encoding": "gzip"})
            case "/endless":
                response = web.StreamResponse()
                await response.prepare(request)
                while True:
                    await response.write(bytes(100_000))
            case "/socket":
                socket = web.WebSocketResponse()
                await socket.prepare(request)
                await socket.send_str("hello")
                await socket.close()
                return socket
        return web.Response(text="hello")

    async with RawTestServer(answer) as running:
        yield SimpleNamespace(url=f"http://127.0.0.1:{running.port}", requests=requests)


@pytest.fixture(params=["httpx", "aiohttp"])
def make_client(request, environment):
    return net.client if request.param == "httpx" else net.session


@pytest.fixture
def get(make_client):
    """The text at a URL, asked for twice so that a kept connection is used too."""

    async def get(url, proxy=None):
        async with make_client(proxy) as client:
            for _ in range(2):
                response = await client.get(url)
                text = response.text if make_client is net.client else await response.text()
            return text

    return get

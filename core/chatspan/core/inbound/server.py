"""The gateway's one HTTP server for adapters. It listens only while a route is mounted."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from chatspan.core.config import HttpSettings
from chatspan.sdk import ChannelFatal, HttpRequest, RouteHandler

log = logging.getLogger("chatspan")

_BODY_SECONDS = 30


async def listen(app: web.Application, host: str, port: int, table: str) -> web.AppRunner:
    """`table` is where the settings name the address."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=1024).start()
    except OSError as error:
        await runner.cleanup()
        advice = f"see {table}.host and {table}.port"
        raise OSError(f"cannot listen on {host}:{port} ({error.strerror}); {advice}") from None
    return runner


class Server:
    """Serves the webhooks of all accounts on one port, each under its own path."""

    def __init__(self, settings: HttpSettings | None) -> None:
        self._settings = settings or HttpSettings()
        self._routes: dict[str, tuple[RouteHandler, int]] = {}
        self._runner: web.AppRunner | None = None
        self._changing = asyncio.Lock()
        self.port: int | None = None

    @asynccontextmanager
    async def route(self, path: str, handler: RouteHandler, max_bytes: int) -> AsyncIterator[None]:
        if path in self._routes:
            raise ChannelFatal(f"another account already serves {path}. Give each its own path.")
        self._routes[path] = (handler, max_bytes)
        try:
            await self._match_routes()
            yield
        finally:
            del self._routes[path]
            await self._match_routes()

    async def _match_routes(self) -> None:
        """Listen if there is a route, and stop listening if there is none."""
        async with self._changing:
            if self._routes and not self._runner:
                await self._listen()
            elif self._runner and not self._routes:
                runner = self._runner
                self._runner = None
                await runner.cleanup()

    async def _listen(self) -> None:
        app = web.Application()
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = await listen(app, self._settings.host, self.port or self._settings.port, "http")
        self.port = self._runner.addresses[0][1]
        log.info("Listening for webhooks on %s:%s", self._settings.host, self.port)

    async def _handle(self, request: web.Request) -> web.Response:
        if request.path not in self._routes:
            raise web.HTTPNotFound
        handler, max_bytes = self._routes[request.path]
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                body = await request.clone(client_max_size=max_bytes + 1).read()
        except TimeoutError:
            raise web.HTTPRequestTimeout from None
        if len(body) > max_bytes:
            raise web.HTTPRequestEntityTooLarge(max_bytes, len(body))
        answer = await handler(HttpRequest({name.lower(): value for name, value in request.headers.items()}, body))
        return web.Response(status=answer.status, text=answer.body)

"""The operator's listener: health checks for anyone, and for a holder of the token the API and the page."""

import hmac
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from chatspan.sdk import SettingsError

from ..config import AdminSettings
from ..store import StoreUnavailable
from .api import Api
from .pages import Pages, status_of

if TYPE_CHECKING:
    from ..runtime import Runtime

log = logging.getLogger("chatspan")

_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


class AdminServer:
    def __init__(self, runtime: "Runtime", settings: AdminSettings) -> None:
        self._runtime, self._settings = runtime, settings
        self._api = Api(runtime)
        self._pages = Pages(self._api, self._is_token)
        self.routes: dict[str, Handler] = {"/api/{method}": self._call}
        """For programs. Each needs the token as a bearer token; a browser's cookie does not count."""
        if runtime.metrics:
            self.routes["/metrics"] = runtime.metrics.serve
        self.url = ""

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        app = web.Application()
        app.on_response_prepare.append(_add_headers)
        app.router.add_get("/healthz", self._alive)
        app.router.add_get("/readyz", self._ready)
        for path, handler in self.routes.items():
            app.router.add_route("*", path, self._guarded(handler))
        app.router.add_route("*", "/{page:.*}", self._pages.handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        host, port = self._settings.host, self._settings.port
        try:
            try:
                await web.TCPSite(runner, host, port).start()
            except OSError as error:
                raise SettingsError(
                    f"admin: cannot listen on {host}:{port} ({error.strerror}). Change admin.host or admin.port."
                ) from None
            self.url = f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
            log.info("The control page is at %s", self.url)
            yield
        finally:
            await runner.cleanup()

    def _is_token(self, given: str) -> bool:
        token = self._settings.token.get_secret_value()
        return hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())

    def _guarded(self, handler: Handler) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() == "bearer" and self._is_token(given):
                return await handler(request)
            refusal = _json({"error": "Send admin.token as the header `Authorization: Bearer TOKEN`."}, 401)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal

        return guarded

    async def _alive(self, request: web.Request) -> web.Response:
        return _json({"alive": True})

    async def _ready(self, request: web.Request) -> web.Response:
        reason = self._runtime.health.not_ready()
        return _json({"ready": not reason, "reason": reason}, 503 if reason else 200)

    async def _call(self, request: web.Request) -> web.Response:
        name = request.match_info["method"]
        allowed = ["POST"] if name in self._api.changes else ["GET", "POST"]
        if request.method not in allowed:
            raise web.HTTPMethodNotAllowed(request.method, allowed)
        try:
            body = msgspec.json.decode(await request.read() or b"{}", type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            return _json({"error": f"The body is no JSON object: {error}"}, 400)
        try:
            return _json(await self._api.call(name, {**request.query, **body}))
        except (ValueError, StoreUnavailable) as error:
            return _json({"error": str(error)}, status_of(error))


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)

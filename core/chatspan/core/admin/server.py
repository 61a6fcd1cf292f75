"""The operator's listener: health checks for anyone, and for a holder of the token the API and the page."""

import hmac
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from chatspan.core.base.current import Current
from chatspan.core.config import AdminSettings, Config
from chatspan.core.config.file import ConfigFile
from chatspan.core.inbound.server import listen
from chatspan.core.plugins.registry import Registry
from chatspan.core.schedule.jobs import Jobs
from chatspan.core.store import Store, StoreUnavailable
from chatspan.sdk import SettingsError

from .api import Api
from .health import Health
from .pages import Pages, as_json, status_of
from .plugins import PluginControl

if TYPE_CHECKING:
    from chatspan.core.telemetry.metrics import Metrics

log = logging.getLogger("chatspan")

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin"}


class AdminServer:
    """Built only if the settings have an `[admin]` table. Its address and token do not follow a reload."""

    def __init__(
        self,
        *,
        settings: AdminSettings,
        store: Store,
        health: Health,
        config: Current[Config],
        plugins: Current[Registry],
        jobs: Callable[[], Jobs],
        reload: Callable[[], Awaitable[None]],
        source: ConfigFile | None,
        metrics: "Metrics | None",
    ) -> None:
        self._settings = settings
        self._health = health
        self._api = Api(store, health, config, plugins, PluginControl(plugins, source, reload), jobs)
        self._pages = Pages(self._api, self._is_token)
        self.routes: dict[str, Handler] = {"/api/{method}": self._call}
        """For programs. Each needs the token as a bearer token; a browser's cookie does not count."""
        if metrics:
            self.routes["/metrics"] = metrics.serve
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
        host = self._settings.host
        try:
            runner = await listen(app, host, self._settings.port, "admin")
        except OSError as error:
            raise SettingsError(f"admin: {error}.") from None
        try:
            host_in_url = f"[{host}]" if ":" in host else host
            self.url = f"http://{host_in_url}:{runner.addresses[0][1]}"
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
            error = "Send admin.token as the header `Authorization: Bearer TOKEN`."
            return as_json({"error": error}, status=401, headers={"WWW-Authenticate": "Bearer"})

        return guarded

    async def _alive(self, request: web.Request) -> web.Response:
        return as_json({"alive": True})

    async def _ready(self, request: web.Request) -> web.Response:
        reason = self._health.now().not_ready()
        return as_json({"ready": not reason, "reason": reason}, status=503 if reason else 200)

    async def _call(self, request: web.Request) -> web.Response:
        name = request.match_info["method"]
        allowed = ["POST"] if name in self._api.changes else ["GET", "POST"]
        if request.method not in allowed:
            raise web.HTTPMethodNotAllowed(request.method, allowed)
        try:
            body = msgspec.json.decode(await request.read() or b"{}", type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            return as_json({"error": f"The body is no JSON object: {error}"}, status=400)
        try:
            return as_json(await self._api.call(name, {**request.query, **body}))
        except (ValueError, StoreUnavailable) as error:
            return as_json({"error": str(error)}, status=status_of(error))


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)

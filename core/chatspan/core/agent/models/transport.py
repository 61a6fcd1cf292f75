"""HTTP for one provider. No other module here knows which client library does it."""

import ssl
from collections.abc import AsyncIterator, Mapping

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from chatspan.core.config import ProviderSettings

FAILURES = (httpx.HTTPError, httpx.InvalidURL, aiohttp.ClientError, OSError)
"""What a request, or the reading of its body, raises when the network fails."""
CONNECT_SECONDS = 30
STALE_CONNECTIONS = 2
_CLOSED = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError)


class Response:
    def __init__(self, response: httpx.Response) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self.status = response.status_code
        self._headers = {name.lower(): value for name, value in response.headers.raw}
        self._stream = response.stream

    def header(self, name: str) -> str:
        return self._headers.get(name.encode(), b"").decode("latin-1")

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def close(self) -> None:
        await self._stream.aclose()


class Transport:
    """It calls httpx's transport directly: a client's cookies, redirects and hooks are work nobody needs."""

    def __init__(self, settings: ProviderSettings) -> None:
        proxy = settings.proxy.get_secret_value() if settings.proxy else ""
        needs_tls = any(url.lower().startswith("https") for url in (settings.base_url, proxy))
        self._transport = AiohttpTransport(
            verify=needs_tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),  # loading the CAs is slow
            limits=httpx.Limits(max_connections=None, keepalive_expiry=30),
            proxy=httpx.Proxy(proxy) if proxy else None,
        )
        self._base = httpx.URL(settings.base_url)
        self._urls: dict[str, httpx.URL] = {}
        self._timeouts = {"timeout": {"connect": CONNECT_SECONDS, "read": settings.stall_seconds}}
        self._headers = httpx.Headers({"user-agent": "chatspan", "accept-encoding": "identity"})
        if settings.api_key:
            self._headers["authorization"] = f"Bearer {settings.api_key.get_secret_value()}"
        self._headers.update({name: value.get_secret_value() for name, value in settings.headers.items()})
        if not all(value.isascii() and value.isprintable() for value in self._headers.values()):
            raise ValueError("a header is malformed")
        self._json_headers = httpx.Headers({"content-type": "application/json", **self._headers})

    async def get(self, path: str) -> Response:
        return await self._send(httpx.Request("GET", self._url(path), headers=self._headers))

    async def post(self, path: str, json: bytes) -> Response:
        return await self._send(
            httpx.Request("POST", self._url(path), headers=self._json_headers, content=json)
        )

    async def upload(self, path: str, fields: Mapping[str, str], file: tuple[str, bytes, str]) -> Response:
        """Post a form with a file, given as its name, data and type."""
        request = httpx.Request(
            "POST", self._url(path), headers=self._headers, data=fields, files={"file": file}
        )
        request.read()
        return await self._send(request)

    async def close(self) -> None:
        await self._transport.aclose()

    def _url(self, path: str) -> httpx.URL:
        if path not in self._urls:
            self._urls[path] = self._base.copy_with(path=self._base.path.rstrip("/") + path)
        return self._urls[path]

    async def _send(self, request: httpx.Request) -> Response:
        """A kept connection may be closing just as it is reused; llama.cpp closes one after each stream."""
        request.extensions = self._timeouts
        for _ in range(STALE_CONNECTIONS):
            try:
                return Response(await self._transport.handle_async_request(request))
            except httpx.ConnectError as error:
                cause = error.__cause__
                if not isinstance(cause, _CLOSED) or isinstance(cause, aiohttp.ClientConnectorError):
                    raise
        return Response(await self._transport.handle_async_request(request))

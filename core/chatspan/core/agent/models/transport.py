"""HTTP for one provider. No other module here knows which client library does it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import aiohttp
import httpx
import yarl

from chatspan.core.config import ProviderSettings

FAILURES = (httpx.HTTPError, httpx.InvalidURL, aiohttp.ClientError, OSError)
"""What a request, or the reading of its body, raises when the network fails."""
CONNECT_SECONDS = 30
STALE_CONNECTIONS = 2
_CLOSED = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError)


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    read: Callable[[], Coroutine[Any, Any, bytes]]
    """The next bytes, or none at the end."""
    close: Callable[[], Awaitable[object]]


class Transport:
    """httpx over one aiohttp session. It sets no deadline but for connecting."""

    def __init__(self, settings: ProviderSettings) -> None:
        proxy = settings.proxy.get_secret_value() if settings.proxy else ""
        self._headers = {"user-agent": "chatspan", "accept-encoding": "identity"}
        if settings.api_key:
            self._headers["authorization"] = f"Bearer {settings.api_key.get_secret_value()}"
        self._headers |= {name.lower(): value.get_secret_value() for name, value in settings.headers.items()}
        if not all(value.isascii() and value.isprintable() for value in self._headers.values()):
            raise ValueError("a header is malformed")
        self._base = yarl.URL(settings.base_url)
        self._chat_url, proxy_url = self._url("chat/completions"), yarl.URL(proxy) if proxy else None
        self._chat_headers = {"content-type": "application/json", **self._headers}
        if proxy_url is not None and not (proxy_url.host and proxy_url.scheme in ("http", "https")):
            raise ValueError("the proxy is no HTTP URL")
        needs_tls = any(url and url.scheme == "https" for url in (self._base, proxy_url))
        tls = httpx.create_ssl_context() if needs_tls else True  # loading the CAs is slow
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30, ssl=tls),
            proxy=proxy_url,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        )

    async def chat(self, json: bytes) -> Response:
        """Straight on aiohttp: with httpx in between, a whole message costs a tenth more."""
        stale = 0
        while True:
            try:
                response = await self._session.post(
                    self._chat_url, data=json, headers=self._chat_headers, allow_redirects=False
                )
            except _CLOSED as error:
                # A kept connection may be closing just as it is reused; llama.cpp closes one after each stream.
                if (stale := stale + 1) > STALE_CONNECTIONS or isinstance(error, aiohttp.ClientConnectorError):
                    raise
            else:
                read, close = response.content.readany, partial(_release, response)
                return Response(response.status, response.headers, read, close)

    async def request(self, method: str, path: str, **body: Any) -> Response:
        """`body` is httpx's `json`, or its `data` and `files`."""
        timeouts = {"timeout": {"connect": CONNECT_SECONDS}}
        request = httpx.Request(method, str(self._url(path)), headers=self._headers, extensions=timeouts, **body)
        request.read()
        response = await self._httpx.handle_async_request(request)
        chunks = response.aiter_bytes()
        return Response(response.status_code, response.headers, lambda: _next(chunks), response.aclose)

    async def close(self) -> None:
        await self._session.close()

    @cached_property
    def _httpx(self) -> httpx.AsyncBaseTransport:
        from httpx_aiohttp import AiohttpTransport

        return AiohttpTransport(client=self._session)

    def _url(self, path: str) -> yarl.URL:
        return (self._base / path).with_query(self._base.query)


async def _release(response: aiohttp.ClientResponse) -> None:
    response.release()


async def _next(chunks: AsyncIterator[bytes]) -> bytes:
    return await anext(chunks, b"")

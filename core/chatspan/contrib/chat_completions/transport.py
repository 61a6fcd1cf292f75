"""HTTP for one provider. No other module here knows which client library does it."""

from collections.abc import Mapping
from typing import Any

import aiohttp
import yarl

from chatspan.sdk import File, net
from chatspan.sdk.models import ProviderSettings

FAILURES = (aiohttp.ClientError, OSError)
"""What a request, or the reading of its body, raises when the network fails."""
CONNECT_SECONDS = 30
KEEPALIVE_SECONDS = 30
STALE_CONNECTIONS = 2
_CLOSED = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError)


class Response:
    __slots__ = ("close", "headers", "is_read", "read", "status")

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers
        self.read = response.content.readany
        """The next bytes, or none at the end."""
        self.is_read = response.content.at_eof
        self.close = response.release


class Transport:
    """It uses aiohttp directly, since with httpx in between a whole message costs a tenth more.

    It sets no deadline but for connecting. Raises `ValueError` if the URL or a header is malformed.
    """

    def __init__(self, base_url: str, settings: ProviderSettings) -> None:
        headers = {"user-agent": "chatspan", "accept-encoding": "identity"}
        if settings.api_key:
            headers["authorization"] = f"Bearer {settings.api_key.get_secret_value()}"
        headers |= {name.lower(): value.get_secret_value() for name, value in settings.headers.items()}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise ValueError("a header is malformed")
        self._base = yarl.URL(base_url)
        self._chat_url = self._url("chat/completions")
        self._session = net.session(
            settings.proxy,
            headers=headers,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            connections=0,  # no limit, or calls would queue here while their deadlines run
            keepalive_seconds=KEEPALIVE_SECONDS,
        )

    async def chat(self, json: bytes) -> Response:
        stale = 0
        while True:
            try:
                body = aiohttp.BytesPayload(json, content_type="application/json")
                response = await self._session.post(self._chat_url, data=body, allow_redirects=False)
            except _CLOSED as error:
                # A kept connection may be closing just as it is reused; llama.cpp closes one after each stream.
                stale += 1
                if stale > STALE_CONNECTIONS or isinstance(error, net.Unreachable):
                    raise
            else:
                return Response(response)

    async def request(self, method: str, path: str, json: Any = None) -> Response:
        return await self._send(method, path, json=json)

    async def upload(self, path: str, model: str, file: File) -> Response:
        form = aiohttp.FormData({"model": model})
        form.add_field("file", file.data or b"", filename=file.filename, content_type=file.mime_type)
        return await self._send("POST", path, data=form)

    async def close(self) -> None:
        await self._session.close()

    async def _send(self, method: str, path: str, **body: Any) -> Response:
        url = self._url(path)
        return Response(await self._session.request(method, url, allow_redirects=False, **body))

    def _url(self, path: str) -> yarl.URL:
        return (self._base / path).with_query(self._base.query)
